"""Bringing every part of an optimizer to its steady state."""

from profiler_suite.protocol import PartFacts, WarmUp
from profiler_suite.worker.stepper import Stepper
from profiler_suite.worker.watch import watch_parts

STEPS_TO_FIRST_REFRESH = 2


def warm_up(stepper: Stepper) -> WarmUp:
    step_ms, warnings, known = [stepper.step().ms], list[str](), stepper.job.schedules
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
    facts = [PartFacts(part.name, part.share, part.remedy_settings(stepper.device)) for part in stepper.parts]
    return WarmUp(step_ms, warnings, facts)
