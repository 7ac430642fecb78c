"""Inside a worker process: one optimizer, and the calls that the planner makes on it."""

import sys
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from profiler_suite.config.schema import Config
from profiler_suite.errors import InputError, PreconditionerValueError
from profiler_suite.instruments.ceilings import machine_ceilings
from profiler_suite.instruments.device import describe_environment, make_room, select_device
from profiler_suite.instruments.state import optimizer_footprint
from profiler_suite.protocol import SETUP_TIMEOUT_S, Alive, Footprint, Job, Machine, Tree, WarmUp, WorkerFailure
from profiler_suite.results.analysis import Schedule, Turn
from profiler_suite.results.common import Ceilings
from profiler_suite.text import one_line
from profiler_suite.worker import isolation
from profiler_suite.worker.profiling import record_trace
from profiler_suite.worker.subject import Subject
from profiler_suite.worker.turns import take_turn
from profiler_suite.worker.warm_up import warm_up
from profiler_suite.workloads.sources import describe


class Session:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._tree: Tree | None = None
        self.last_beat = 0.0
        self.subject: Subject

    def _enter(self, config: Config, tree: Tree | None) -> torch.device:
        self._tree = tree
        if tree is None:
            sys.path[:] = [str(Path.cwd()), *sys.path, str(Path.cwd() / "src")]
        else:
            isolation.enter(tree)
        if config.measure.threads:
            torch.set_num_threads(config.measure.threads)
        return select_device(config.device)

    def _beat(self, limit_s: float | None) -> None:
        """Rarely, since each message wakes the planner while a step is being timed."""
        if limit_s is None:
            self._connection.send(Alive(SETUP_TIMEOUT_S))
            self.last_beat = 0.0
        elif time.monotonic() - self.last_beat > limit_s / 10 or not self.last_beat:
            self._connection.send(Alive(limit_s))
            self.last_beat = time.monotonic()

    def survey(self, config: Config, tree: Tree | None, with_ceilings: bool) -> Machine:
        device = self._enter(config, tree)
        parameters, environment = describe(config, device), describe_environment(device)
        ceilings = machine_ceilings(device, environment) if with_ceilings else Ceilings()
        if device.type != "cuda":
            return Machine(environment, parameters, ceilings, None)
        torch.cuda.empty_cache()
        return Machine(environment, parameters, ceilings, torch.cuda.mem_get_info(device)[0])

    def build(self, job: Job) -> None:
        self.subject = Subject(job, self._enter(job.config, job.tree), self._beat)

    def warm_up(self) -> WarmUp:
        return warm_up(self.subject)

    def turn(self) -> tuple[Turn, Schedule]:
        return take_turn(self.subject), self.subject.schedule

    def profile(self, path: Path, unprofiled_ms: float) -> str | None:
        """Why the trace could not be written, if so. The timings hold all the same."""
        try:
            record_trace(self.subject, path, unprofiled_ms)
        except InputError as error:
            return None if path.exists() else str(error)  # an earlier window may have been written
        return None

    def footprint(self) -> Footprint:
        subject = self.subject
        state, scratch, by_parameter = optimizer_footprint(subject.optimizer, subject.workload.params, subject.earlier)
        return Footprint(state, scratch, by_parameter, isolation.prove(self._tree) if self._tree else [])

    def failure(self, method: str, error: BaseException) -> WorkerFailure:
        if isinstance(error, InputError):
            return WorkerFailure(str(error), bad_input=method in ("survey", "build", "footprint"))
        non_finite = isinstance(error, PreconditionerValueError)
        if hasattr(self, "subject") and self.subject.device.type == "cpu":  # a CUDA error may poison its context
            non_finite |= not self.subject.check_parameters()[1]
        frames = [f for f in traceback.extract_tb(error.__traceback__) if "torch" not in Path(f.filename).parts]
        place = f" (at {Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
        return WorkerFailure(one_line(error) + place, non_finite=non_finite)


def serve(connection: Connection) -> None:
    session = Session(connection)
    while True:
        method, args = connection.recv()
        session.last_beat = 0.0
        try:
            reply = getattr(session, method)(*args)
            if method != "survey":
                make_room(session.subject.device)
        except BaseException as error:  # users' code may call sys.exit
            reply = session.failure(method, error)
        sys.stderr.flush()
        connection.send(reply)
