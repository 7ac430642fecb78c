"""One step of a training loop under a light profile, on the CPU.

Recording shapes keeps the allocator from reusing temporaries, so in the window an op that makes one can take ten
times as long. Here it does not.
"""

import contextlib
import functools
from dataclasses import replace

import msgspec
from torch.profiler import profile

from profiler_suite.analysis.events.closures import with_passes_first
from profiler_suite.analysis.events.communication import with_waits_as_ops
from profiler_suite.analysis.events.retiming import EventCost, OpReading, mean_call, read_steps
from profiler_suite.analysis.timing.weights import StepKind
from profiler_suite.errors import InputError
from profiler_suite.trace.metadata import METADATA_KEY, Recorded
from profiler_suite.trace.scopes import optimizer_steps
from profiler_suite.worker.instruments.event_cost import measure_event_cost
from profiler_suite.worker.instruments.profiler import start_light_profile, stop_and_read


class OpProbe:
    profiles = True

    def __init__(self) -> None:
        self._profiler: profile | None = None
        self._calls: list[OpReading] = []

    @functools.cached_property
    def _cost(self) -> EventCost:
        return measure_event_cost(full=False)

    def open(self) -> None:
        with contextlib.suppress(InputError, RuntimeError):
            self._profiler = start_light_profile()
            metadata = msgspec.json.encode(Recorded(marks_iterations=True)).decode()
            self._profiler.add_metadata_json(METADATA_KEY, metadata)

    def close(self, keep: bool = True) -> None:
        profiler = self._profiler
        self._profiler = None
        with contextlib.suppress(InputError, RuntimeError):  # a full disk; the window's ops then serve
            if profiler and (trace := with_passes_first(with_waits_as_ops(stop_and_read(profiler)))) and keep:
                for steps in optimizer_steps(trace).values():
                    self._calls += read_steps(trace, steps[:1], [()], [0], self._cost)

    def close_profile(self) -> None:
        self.close(keep=False)

    def reading(self, round_: int, kind: StepKind) -> OpReading | None:
        calls = self._calls
        self._calls = []
        return replace(calls[0] if len(calls) == 1 else mean_call(calls), round=round_, kind=kind) if calls else None
