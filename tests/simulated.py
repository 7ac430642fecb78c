"""A worker run in this process, on a clock that only the optimizers advance, so that every time is exact."""

import torch

from profiler_suite.config.load import ConfigSource
from profiler_suite.measure.jobs import job_for
from profiler_suite.measure.measurement import Measurement
from profiler_suite.measure.optimizer_result import timed_result
from profiler_suite.worker.calls import WorkerSession


class Clock:
    def __init__(self):
        self.seconds = 0.0

    def __call__(self):
        return self.seconds

    def spend(self, ms):
        self.seconds += ms / 1000


CLOCK = Clock()


class Scripted(torch.optim.Optimizer):
    """A step takes `ms`. Each of `extras` is [period, offset, ms, op], where the op may be None."""

    def __init__(self, params, ms=1.0, extras=(), growth_ms=0.0):
        super().__init__(params, {"ms": ms})
        self.extras, self.growth_ms, self.calls = extras, growth_ms, 0

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        CLOCK.spend(self.defaults["ms"] + self.growth_ms * self.calls)
        for period, offset, ms, op in self.extras:
            if self.calls % period == offset:
                CLOCK.spend(ms)
                if op:
                    getattr(torch, op)(torch.ones(2))
        for param in (param for param in self.param_groups[0]["params"] if param.grad is not None):
            param.add_(param.grad, alpha=-0.01)


def scripted(name="scripted", **options):
    return {"name": name, "target": "simulated.Scripted", "options": options}


def built(optimizer, workload=None, clock=CLOCK, **config):
    """A session with the optimizer built, and its job."""
    document = {"device": "cpu", "workload": workload or {"shapes": [[4, 4]]}, "optimizers": [optimizer], **config}
    resolved, session = ConfigSource.open(document).resolve(), WorkerSession(clock=clock)
    job = job_for(resolved, resolved.optimizers[0], session.describe_workload(resolved, with_ceilings=False))
    session.build(job)
    return session, job


def measured(optimizer, workload=None, rounds=3, **config):
    session, job = built(optimizer, workload, **config)
    measurement = Measurement(job, warm_up=session.warm_up())
    for _ in range(rounds):
        taken = session.turn()
        measurement.turns.append(taken.turn)
    measurement.schedules, measurement.final_state = taken.schedules, session.final_state()
    return timed_result(measurement), measurement
