"""Following a training loop iteration by iteration: each is timed, profiled in the window, or traced for its lines."""

import copy
import gc
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from profiler_suite.analysis.events.closures import with_passes_first
from profiler_suite.analysis.findings.guards import MemoryReading
from profiler_suite.analysis.timing.iterations import Activity
from profiler_suite.analysis.timing.run_refreshes import Search
from profiler_suite.commands.run.activities import Activities, is_in_backward
from profiler_suite.commands.run.busy import LoopWaits
from profiler_suite.commands.run.fast_path import FastPath
from profiler_suite.commands.run.optimizer_wrappers import Optimizers, parameters_of
from profiler_suite.commands.run.rank_pauses import RankPauses, is_distributed
from profiler_suite.commands.run.step_probes import OptimizerSteps, Probe
from profiler_suite.commands.run.stopwatch import (
    EndedIteration,
    IterationTotals,
    Stopwatch,
    TimedIterations,
    stopwatch_for,
)
from profiler_suite.commands.run.window import ProfilePauser, Window, end_open_scopes, without_native_warnings
from profiler_suite.errors import InputError
from profiler_suite.preconditioners.scope import Scope
from profiler_suite.results import store
from profiler_suite.results.common import DISTURBED_SHARE
from profiler_suite.trace.reader import read_trace
from profiler_suite.trace.scopes import SET_UP, optimizer_steps, own_work_scope, scope_of
from profiler_suite.trace.tree import Trace
from profiler_suite.worker.instruments.compiler import compiled_graphs, never_compiled
from profiler_suite.worker.instruments.device import gpus_in_use
from profiler_suite.worker.instruments.profiler import is_profiling
from profiler_suite.worker.instruments.state_counter import fingerprint, storages
from profiler_suite.worker.instruments.subclass import subclass_of
from profiler_suite.worker.instruments.torch_internals import SAFE_PROFILING, missing, timing_warnings

STEPS_PER_STATE_SAMPLE = 25  # later, three times as many as there have been
# Timing every part costs about 0.4 ms an iteration, so most short ones are coarse, once enough have been detailed.
SHORT_ITERATION_S = 0.05
DETAILED_AT_FIRST = 50
DETAILED_EVERY = 13
SKIP = 5
SKIP_ON_CUDA = 20  # the loop is timed before its window there
MIN_STEPS_BEFORE_PROFILER = 10
MIN_CALM_ITERATIONS = 10
MIN_CALM_SHARE = 0.2
REVISION_GROWTH = 1.2
FREE_SEARCHES = 3  # for a kind of step that the window lacks
SEARCH_SHARE = 0.02  # of the run's time, for further ones
LONG_ITERATION = "the profile paused until the step of a long iteration, so the trace lacks some of its other work"
OWN_PROFILER = "the script runs a profiler of its own, so ours stood aside"


@dataclass(frozen=True)
class Plan:
    """What was asked of `run` or `watch`."""

    skip: int | None  # None: as suits the device
    steps: int
    top_k: int
    rank: int | None
    folder: Path  # a temporary one, for the trace
    uninterrupted: Callable[[], AbstractContextManager[None]]  # by a signal, which is handled afterwards
    started_in: Path

    @property
    def trace(self) -> Path:
        """The trace's path inside a run folder."""
        return Path(store.CHROME, ("steps" if self.rank is None else f"rank{self.rank}") + store.TRACE_SUFFIX)


class Recorder:
    """The record of a training loop, and the decisions on how each of its iterations is measured."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.totals = IterationTotals()
        self.optimizers = Optimizers()
        self.activities = Activities(Stopwatch(self.totals))
        self.window = Window(plan.folder / plan.trace, plan.steps)
        self.steps_by_scope: dict[str, OptimizerSteps] = {}
        self.steps = 0
        self.device = torch.device("cpu")
        self.on_cuda = False
        self.weights_changed = self.weights_are_finite = True
        self.state_samples: list[MemoryReading] = []
        self.held_bytes: int | None = None  # of parameters and state, at the last sample
        self.warnings: list[str] = []
        self.probe: Probe | None = None  # while it is open
        self.steps_at_work: OptimizerSteps | None = None  # whose step or other work began last
        self.find_own_work: Callable[[bool], None] = lambda with_hooks: None
        self.waits = LoopWaits(plan.rank)
        self.rank_pauses = RankPauses()
        self._spanned: OptimizerSteps | None = None  # its probe is open for a whole iteration
        self._quiet = ExitStack()
        self._sought: tuple[OptimizerSteps, Search] | None = None  # for which the window was reopened
        self._searches = 0
        self._began_s = time.perf_counter()
        self._searching_s = 0.0
        self._next_revision = 0
        self._was_probed = False
        self.fast_path: FastPath | None = None
        self._devices: set[torch.device] = set()
        self._may_profile = True
        self._has_paused = self._has_compiled_loop = False
        self._iterations_due = 0
        self._pauser = ProfilePauser()
        self._may_be_coarse = True
        self._detailed_iterations = 0
        self._chosen_at = (0, 0.0)
        self._is_timed = False  # the first iteration has no known beginning
        self._graphs = compiled_graphs()
        self._next_state_sample = 1
        self._weights_before: list[float] | None = None
        self._unprofiled: IterationTotals | None = None  # as it was before the first profile
        if cause := missing(SAFE_PROFILING):
            self._may_profile = False
            self.window.end(f"{cause}, so a profile might crash the script")

    @property
    def profiler_slows_later_work(self) -> bool:
        """Whether a profile slows all later work. CUPTI stays attached, and slows every launch."""
        return self.on_cuda

    @property
    def times_before_window(self) -> IterationTotals | None:
        """The totals before the profile, where that lingers and they are enough, with any rare refresh from later."""
        early = copy.deepcopy(self._unprofiled)
        if early is None or sum(group.count for group in early.steady()[0]) < MIN_STEPS_BEFORE_PROFILER:
            return None
        timing, later = self.undisturbed(early), self.undisturbed(self.totals)
        for steps in self.steps_by_scope.values():
            steps.add_rare_turns(timing, later)
        return early if all(steps.is_whole_in(timing) for steps in self.steps_by_scope.values()) else None

    @property
    def skip(self) -> int:
        """The number of iterations before the window."""
        if self.plan.skip is not None:
            return self.plan.skip
        return SKIP_ON_CUDA if self.profiler_slows_later_work else SKIP

    def undisturbed(self, totals: IterationTotals) -> TimedIterations:
        """Return the iterations without those that other work on the machine disturbed, if enough remain."""
        is_enough = totals.calm.count >= max(MIN_CALM_ITERATIONS, MIN_CALM_SHARE * totals.count)
        is_disturbed = self.waits.timed_share > DISTURBED_SHARE and not self.waits.is_jobs_own
        return totals.calm if is_disturbed and is_enough else totals

    @property
    def reported_totals(self) -> TimedIterations:
        return self.undisturbed(self.times_before_window or self.totals)

    @property
    def may_change_profile(self) -> bool:
        return not self.window.is_over or self._spanned is not None

    @property
    def is_profiling(self) -> bool:
        return self.window.is_recording or self.probe is not None

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)

    def add_optimizer(self, optimizer: Any) -> None:
        if optimizer in self.optimizers:
            return
        if not self.steps_by_scope:
            self.warnings += timing_warnings()
        self.optimizers.add(optimizer)
        if scope_of(optimizer) not in self.steps_by_scope:
            self.steps_by_scope[scope_of(optimizer)] = OptimizerSteps(optimizer, self.plan.started_in)
            self.find_own_work(False)
            self.window.subclass = self.window.subclass or subclass_of(optimizer)
        if not (devices := {param.device for param in parameters_of([optimizer])}) <= self._devices:
            self._devices |= devices
            self.device = min(self._devices, key=lambda device: (device.type == "cpu", str(device)))
            self.on_cuda = self.device.type == "cuda"
            self.activities.stopwatch.flush(wait=True)
            self.activities.stopwatch = stopwatch_for(self._devices, self.totals)
            self._is_timed = False

    def steps_of(self, optimizer: Any) -> OptimizerSteps:
        return self.steps_by_scope[scope_of(optimizer)]

    def before_activity(self, activity: Activity) -> None:
        """Open, pause or resume the window, as the activity that is about to begin requires."""
        # A profile resumes only where nothing else is under way, and so no scope of an earlier one is open.
        if self.steps < self.skip or not self.activities.is_idle or is_in_backward():
            return
        if self._spanned:
            if self.probe and self.probe.profiles and self._pauser.pause_before(activity):
                self._spanned.fits_in_a_profile = False
                self._close_probe(keep=False)
        elif self.window.is_recording:
            if self._pauser.pause_before(activity):
                if self._pauser.waits_for_step:
                    self.warn(LONG_ITERATION)
                self.pause_window()
        elif self._pauser.resume_before(activity):
            self._record()

    def begin_step(self, optimizer: Any, needs_scope: bool, is_compiled: bool) -> None:
        self.fast_path = None
        if self.may_change_profile:
            self.before_activity(Activity.OPTIMIZER)
            if self._weights_before is None and self.window.is_recording:
                self._weights_before = self._fingerprint()
        scope = scope_of(optimizer)
        is_nested = not self.activities.is_idle or is_in_backward()
        self._may_be_coarse &= not is_nested  # what is around such a step tells when it begins, or its iteration ends
        steps = self.steps_at_work = self.steps_by_scope[scope]
        steps.is_compiled = is_compiled
        if self.window.is_over and not (self.probe or steps.other_work):
            self._open_probe(steps, may_profile=not is_nested)
        self.activities.begin_step(scope, needs_scope)
        if not (self.steps or is_compiled or self.is_profiling):
            steps.first_calls.start()

    def end_step(self, optimizer: Any, is_empty: bool) -> None:
        """End a step. An empty one, which only accumulated gradients, counts as the rest."""
        self.activities.end(Activity.REST if is_empty else None)
        if not self.steps:
            self.steps_of(optimizer).first_calls.stop()
        if not self._spanned:
            self._close_probe(keep=not is_empty)
        if not is_empty:
            self.count_step(optimizer)

    def begin_work(self, optimizer: Any, function: str) -> None:
        """Begin an optimizer's hook, or another of its methods than `step`."""
        if self.may_change_profile:
            self.before_activity(Activity.OPTIMIZER)
        steps = self.steps_at_work = self.steps_of(optimizer)
        if (scope := own_work_scope(optimizer, function)) not in steps.other_work:
            is_in_forward = self.activities.current is Activity.FORWARD
            steps.other_work[scope] = "backward" if is_in_backward() else "forward" if is_in_forward else None
        self.activities.begin_step(scope, needs_scope=True)

    def end_work(self, optimizer: Any, has_stepped: bool) -> None:
        self.activities.end()
        if has_stepped:
            self._may_be_coarse &= self.activities.is_idle and not is_in_backward()
            self.count_step(optimizer)
        elif self._iterations_due:
            self.end_iteration_if_due()

    def _open_probe(self, steps: OptimizerSteps, may_profile: bool) -> None:
        self.probe = steps.probe_for_turn(self.on_cuda, may_profile and self._may_profile)
        if self.probe:
            self._is_timed = False
            self._was_probed = True
            self.rank_pauses.announce(range(self.steps + 1, self.steps + 3))
            self.activities.lap()
            with self.plan.uninterrupted():
                self.probe.open()
                self._quiet.enter_context(without_native_warnings())
            self.activities.has_scopes = self.probe.profiles
            self.activities.lap(Activity.OURS)

    def _close_probe(self, keep: bool) -> None:
        if probe := self.probe:
            self._has_paused |= probe.profiles
            self.activities.close_scopes()
            with self.plan.uninterrupted():
                if self._spanned and probe.profiles:
                    end_open_scopes()
                self._quiet.close()
                probe.close(keep)
        self.probe = self._spanned = None

    def _span_next_iteration(self) -> None:
        """Open the probe of an optimizer that also works outside its step, where no profile could start or stop."""
        for steps in self.steps_by_scope.values():
            if steps.other_work and not self.probe:
                self._open_probe(steps, may_profile=self.activities.is_idle)
                self._spanned = steps if self.probe else None
                self._pauser = ProfilePauser()

    @never_compiled
    def end_fast_step(self, fast_path: FastPath) -> None:
        self.steps += 1
        fast_path.end_step(self.steps, self._has_compiled())
        if self.waits.is_due():
            self.activities.stopwatch.note_wait(self.waits.lap(is_timed=True))
            self.activities.stopwatch.note(Activity.OURS)
        if self.steps >= fast_path.last_step:
            self.fast_path = None

    def _has_compiled(self) -> bool:
        """Return whether torch.compile has made a graph since the last call."""
        earlier = self._graphs
        self._graphs = compiled_graphs()
        return self._graphs > earlier

    def count_step(self, optimizer: Any) -> None:
        self.fast_path = None
        self.steps_of(optimizer).calls_in_turn += 1
        self._iterations_due += self.optimizers.note_step(optimizer)
        self.end_iteration_if_due()

    def end_iteration_if_due(self) -> None:
        """End the iteration, if its last step is over, and choose how to measure the next."""
        if not self._iterations_due or is_in_backward() or (not self.activities.is_idle and self._ends_later()):
            return
        if self.window.is_open and self._pauser.waits_for_step and not self.window.is_recording:
            self.close_window("the profile cannot resume for a step inside a pass or a compiled function")
        is_single = self._iterations_due == 1
        is_profiled = self.window.is_recording
        is_first = not self.steps
        self.steps += self._iterations_due
        self._iterations_due = 0
        if not self.window.is_over:
            self._pauser = ProfilePauser()
        self._end_timing(is_single, is_profiled)
        if is_first or (self.steps >= self._next_state_sample and not is_profiled):
            self.find_own_work(True)
        if is_first:
            self.waits.note_rivals()
        if is_profiled:
            self._end_profiled_iteration()
        elif self.steps >= self._next_state_sample:
            self.sample_state()
            if is_first:
                _collect_garbage()
        if self.steps >= self.skip and not (self.window.is_open or self.window.is_over):
            self._record()
        elif self.window.is_over:
            self._search_if_due()
        # Another rank may take longer over its trace, and the next iteration would wait for it.
        self._is_timed = not self._is_recorded() and not (self._has_paused and is_distributed())
        if self._has_paused or is_first:
            self.waits.lap(is_timed=False)
        self._has_paused = False
        if self.window.is_over:
            self._span_next_iteration()
        self._choose_detail()
        self.activities.stopwatch.lap(Activity.OURS)

    def _end_timing(self, is_single: bool, is_profiled: bool) -> None:
        """Give the stopwatch and each optimizer's probes the end of an iteration."""
        stopwatch = self.activities.stopwatch
        is_in_window = is_profiled and not self.window.is_reopened
        has_compiled = self._has_compiled()
        if self._spanned:
            self._close_probe(keep=bool(self._spanned.calls_in_turn))
        is_timed = self._is_timed and is_single and stopwatch.is_accurate and not self._is_recorded()
        if self.rank_pauses.has_delayed(self.steps, time.perf_counter() - self._chosen_at[1], is_in_window):
            is_timed = False
        is_observed = is_profiled or self._was_probed
        is_due = is_observed or has_compiled or self.waits.is_due()
        is_disturbed = is_due and self.waits.lap(is_timed and not has_compiled, is_in_window)
        self._was_probed = False
        turns = {
            scope: steps.end_turn(is_in_window, is_disturbed and not self.on_cuda)
            for scope, steps in self.steps_by_scope.items()
            if steps.calls_in_turn
        }
        stopwatch.end(EndedIteration(self.steps, turns, is_timed, has_compiled, self.activities.is_coarse, is_observed))
        if is_due:
            stopwatch.note_wait(is_disturbed)
        self._detailed_iterations += is_timed and not self.activities.is_coarse

    def _end_profiled_iteration(self) -> None:
        must_pause = self.window.end_iteration(self.steps + 1)
        is_found = False
        if self._sought:
            steps, search = self._sought
            self.activities.stopwatch.flush(wait=True)
            ms = self.totals.observed_ms[steps.scope].get(steps.turns)
            is_found = ms is not None and steps.refreshes.is_sought(search, ms)
        if must_pause or is_found:
            self.pause_window(is_found)

    def revise_refreshes(self) -> None:
        for steps in self.steps_by_scope.values():
            steps.revise(self.undisturbed(self.totals), self.totals)

    def _search_if_due(self) -> None:
        """Reopen the window where a refresh that it lacks is expected; or a plain step, if it holds only refreshes."""
        if self.steps >= self._next_revision:
            self._next_revision = max(self.steps + DETAILED_EVERY, round(REVISION_GROWTH * self.steps))
            self.activities.stopwatch.flush(wait=False)
            self.revise_refreshes()
        for steps in self.steps_by_scope.values():
            if search := steps.refreshes.search_by(steps.turns + 1, self._has_time_to_search()):
                steps.refreshes.forget_searches(until=steps.turns + 1)
                if steps.turns + 1 in search.turns and self._may_reopen():
                    self._reopen_window(steps, search)
                    return

    def _has_time_to_search(self) -> bool:
        allowed_s = SEARCH_SHARE * (time.perf_counter() - self._began_s)
        return self._searches < FREE_SEARCHES or self._searching_s < allowed_s

    def _may_reopen(self) -> bool:
        self._may_profile = self._may_profile and not is_profiling()
        return self._may_profile and not self.window.why_short

    def _reopen_window(self, steps: OptimizerSteps, search: Search) -> None:
        iterations = math.ceil((search.turns.stop - 1 - steps.turns) * self.steps / steps.turns)
        self._searches += 1
        self._searching_s -= time.perf_counter()
        self._sought = steps, search
        self.rank_pauses.announce(range(self.steps + 1, self.steps + iterations + 2))
        self.window.reopen(iterations)
        self._record()

    def _is_recorded(self) -> bool:
        return self.window.is_recording or getattr(torch.autograd.profiler, "_is_profiler_enabled", False)

    def _ends_later(self) -> bool:
        """Return whether the step was in a backward pass or a compiled call, whose return ends the iteration."""
        if self.activities.is_in(Activity.BACKWARD):
            return True
        is_compiled = self.activities.is_in(Activity.COMPILED)
        self._has_compiled_loop |= is_compiled and self._iterations_due > 1
        return is_compiled and not self._has_compiled_loop

    def _choose_detail(self) -> None:
        """Decide whether the next iteration is coarse: timed only as its steps, its evaluation and the rest."""
        steps, began_s = self._chosen_at
        now_s = time.perf_counter()
        self._chosen_at = (self.steps, now_s)
        is_sampled = self._detailed_iterations < DETAILED_AT_FIRST or self.steps % DETAILED_EVERY == 0
        is_short = now_s - began_s < SHORT_ITERATION_S * (self.steps - steps) and self.totals.has_even_parts
        is_observed = self.window.is_open or self.probe is not None
        self.activities.is_coarse = self._may_be_coarse and is_short and not is_sampled and not is_observed
        self.activities.update_current()
        self.fast_path = self._next_fast_path() if self.activities.is_coarse else None

    def _next_fast_path(self) -> FastPath | None:
        """Return a fast path, if one may be taken. It stops before the next detailed iteration, or the window."""
        last_step = self.steps - self.steps % DETAILED_EVERY + DETAILED_EVERY - 1
        if not self.window.is_over:
            last_step = min(last_step, self.skip - 1)
        if last_step <= self.steps or not self._is_timed or type(self.activities.stopwatch) is not Stopwatch:
            return None
        optimizer = self.optimizers.single_optimizer()
        if optimizer is None or is_distributed() or (steps := self.steps_of(optimizer)).has_probes_left:
            return None
        if steps.refreshes.search_by(steps.turns + DETAILED_EVERY, self._has_time_to_search()):
            return None
        return FastPath(self.activities, optimizer, steps, last_step)

    def sample_state(self) -> None:
        self._next_state_sample = self.steps + max(STEPS_PER_STATE_SAMPLE, 3 * self.steps) if self.steps else 1
        if (size := self.optimizers.state_bytes()) is not None:
            self.state_samples = [sample for sample in self.state_samples if sample.step < self.steps]
            self.state_samples.append(MemoryReading(self.steps, size))
            self.held_bytes = size + sum(storages(self.optimizers.parameters(), views_only=True).values())

    def _fingerprint(self) -> list[float]:
        """Return a fingerprint of the parameters, which is empty if they cannot be read."""
        try:
            with Scope(SET_UP):
                return fingerprint(self.optimizers.parameters())
        except (RuntimeError, TypeError):
            return []

    def _record(self) -> None:
        """Open or resume the window."""
        window = self.window
        if not window.is_open:
            if not self._may_profile or is_profiling():
                self.stop_profiling(OWN_PROFILER)
                return
            self.rank_pauses.announce(range(self.steps + 1, self.steps + 2))
            self.find_own_work(True)
            if self.profiler_slows_later_work:
                self.activities.stopwatch.flush(wait=True)
                self._unprofiled = copy.deepcopy(self.totals)
            self.sample_state()
            self._weights_before = self._fingerprint() if self.steps else None
        self._is_timed = False
        with self.plan.uninterrupted():
            window.record(self.steps + 1, self.on_cuda if self._devices else bool(gpus_in_use()))
            self.activities.has_scopes = True
        self._has_paused = True

    def stop_profiling(self, reason: str) -> None:
        """Close the window and any probe's profile, and start no other."""
        self._may_profile = False
        self._is_timed = False
        self.fast_path = None
        self.activities.close_scopes()
        self._close_probe_profile()
        self.close_window(reason)

    def abandon_profiles(self) -> None:
        for steps in self.steps_by_scope.values():
            steps.first_calls.stop()
        self.activities.close_scopes()
        self._close_probe_profile()
        if self.window.is_open or self.window.is_recording:
            self.close_window()

    def _close_probe_profile(self) -> None:
        if self.probe:
            with self.plan.uninterrupted():
                if self._spanned and self.probe.profiles:
                    end_open_scopes()
                self._quiet.close()
                self.probe.close_profile()

    def close_window(self, why_short: str | None = None) -> None:
        """End the window for good. `why_short` says why it has fewer steps than were asked for."""
        was_open = self.window.is_open or self.window.is_recording
        if not self.window.is_over:
            self.window.end(why_short)
        if was_open:
            self.pause_window()

    def pause_window(self, is_found: bool = False) -> None:
        """Pause the window. One that was reopened ends, and its piece is kept only if it holds what was sought."""
        window = self.window
        sought = self._sought[0] if self._sought else None
        self._sought = None
        self._has_paused = True
        self.rank_pauses.announce(range(self.steps + 1, self.steps + 2))
        self.activities.close_scopes()
        with self.plan.uninterrupted():
            try:
                if sought:
                    window.end()
                if window.is_recording:
                    self.activities.stopwatch.flush(wait=True)
                    window.pause(keep=is_found or not sought)
                if sought and is_found:
                    calls = optimizer_steps(trace := self._read_trace())[sought.scope]
                    profiled_ms = self.totals.observed_ms[sought.scope]
                    if not sought.refreshes.read_later_turn(trace, calls, sought.turns, profiled_ms):
                        window.remove_last_piece()
                elif window.is_over and window.profiled and not sought:
                    self._learn_from_window()
            except (InputError, OSError, RuntimeError) as error:
                window.end(f"{'part of the' if window.trace.size else 'the'} trace was lost ({error})")
            if is_found or not sought:
                _collect_garbage()
        if sought:
            self._searching_s += time.perf_counter()
            self._next_revision = self.steps + (0 if is_found else DETAILED_EVERY)

    def _read_trace(self) -> Trace:
        return with_passes_first(read_trace(self.window.trace.path, parts=1))

    def _learn_from_window(self) -> None:
        """Check that the parameters changed and are finite, and read each optimizer's refresh periods."""
        before = self._weights_before
        after = self._fingerprint()
        if before and after:
            self.weights_changed = after != before
            self.weights_are_finite = all(map(math.isfinite, after))
        elif self.optimizers.state_bytes() is not None:
            self.warn("the parameters could not be read, so it is unknown whether the steps changed them")
        self.sample_state()
        trace = self._read_trace()
        self.activities.stopwatch.flush(wait=True)
        for name, calls in optimizer_steps(trace).items():
            if name in self.steps_by_scope:
                self.steps_by_scope[name].read_window(trace, calls, self.totals)


def _collect_garbage() -> None:
    """Collect our garbage before it can fall into a timed step, unless the script collects by hand."""
    if gc.isenabled():
        gc.collect()
