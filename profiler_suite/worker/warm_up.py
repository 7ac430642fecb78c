"""Bringing every part of an optimizer to its steady state."""

from collections import Counter

from profiler_suite import text
from profiler_suite.measure.protocol import WarmUp
from profiler_suite.worker.period_watch import watch_parts
from profiler_suite.worker.stepper import Stepper

STEPS_TO_FIRST_REFRESH = 2


def warm_up(stepper: Stepper) -> WarmUp:
    step_ms = [stepper.step().ms]
    warnings = list[str]()
    known = stepper.job.schedules
    for part in stepper.parts:
        part.skip_to_refresh(STEPS_TO_FIRST_REFRESH - 1)
    if not any(part.needs_watching for part in stepper.parts):
        step_ms += [stepper.step().ms for _ in range(STEPS_TO_FIRST_REFRESH)]
    elif known is not None and all(schedule.regular for schedule in known):
        watched = [one for one in known if stepper.parts[one.part].needs_watching]
        step_ms += [stepper.step().ms for _ in range(max(one.steady_from + one.period for one in watched))]
        for position, part in enumerate(stepper.parts):
            part.schedules = [one for one in known if one.part == position]
    else:
        watched_ms, warnings = watch_parts(stepper)
        step_ms += watched_ms
    stepper.check_parameters()
    return WarmUp(step_ms, warnings + _coverage(stepper), [part.facts(stepper.device) for part in stepper.parts])


def _coverage(stepper: Stepper) -> list[str]:
    """A target chooses its own tensors, and may miss some or take some twice."""
    if any(part.tensors is None for part in stepper.parts):
        return []
    owners = Counter(name for part in stepper.parts for name in part.tensors or ())
    missed = [text.code(name) for name in stepper.workload.named if not owners[name]]
    repeated = [text.code(name) for name, count in owners.items() if count > 1]
    problems = ((missed, "no optimizer steps"), (repeated, "more than one optimizer steps"))
    return [f"{problem} {text.listed(names)}; check the target" for names, problem in problems if names]
