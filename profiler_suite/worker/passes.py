"""The memory of a workload's forward and backward pass, op by op, without allocating it."""

import contextlib
import functools
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from profiler_suite.config.schema import Config
from profiler_suite.instruments.fake_tensors import CPU, OnFakeTensors, is_view, kernels_as_on_cuda
from profiler_suite.instruments.tally import Tally, tensors_in
from profiler_suite.layers import ROOT, layer_of
from profiler_suite.protocol import PassSegment
from profiler_suite.text import one_line
from profiler_suite.workloads.sources import build_training_task

MAX_OPS = 100_000  # about twenty seconds

Place = tuple[str, bool]  # a layer, and whether the pass is the backward one


@dataclass(frozen=True)
class _Timeline:
    """An entry for each op that allocates."""

    places: list[Place]
    held: np.ndarray  # bytes that the passes have allocated and not freed
    gradients: np.ndarray  # of those: the parameters' finished gradients

    def segments(self) -> list[PassSegment]:
        found, start = [], 0
        for place, ops in itertools.groupby(self.places):
            own = slice(start, start := start + len(list(ops)))
            activations = self.held[own] - self.gradients[own]
            found.append(PassSegment(*place, int(activations.max()), int(self.held[own].max())))
        return found


class PassCounter:
    """Counts one workload's passes at any batch. Each tensor grows linearly with it, so two batches give all others."""

    def __init__(self, device_type: str) -> None:
        is_gpu = device_type == "cuda" or (device_type == "auto" and torch.cuda.is_available())
        self._kernels = kernels_as_on_cuda if is_gpu else contextlib.nullcontext
        self._fakes = OnFakeTensors()
        self._timelines: dict[tuple[bool, int | None], _Timeline] = {}

    def count(self, config: Config) -> list[PassSegment] | str:
        """The segments of both passes, or why they cannot be told."""
        try:
            return self._timeline(config).segments()
        except _Uncountable as reason:
            return str(reason)
        except Exception as error:
            return f"the passes cannot be followed without values ({one_line(error)}); measure one iteration instead"

    def _timeline(self, config: Config) -> _Timeline:
        checkpointing, batch = key = config.workload.checkpointing, config.workload.batch_size
        if key not in self._timelines and batch and batch > 1:  # a batch of one needs fewer copies
            known = [
                (n, line) for (alike, n), line in self._timelines.items() if alike == checkpointing and n and n > 1
            ]
            for (low, first), (high, second) in itertools.combinations(known, 2):
                if first.places == second.places:
                    held = first.held + (second.held - first.held) * (batch - low) // (high - low)
                    return _Timeline(first.places, held, first.gradients)
        if key not in self._timelines:
            self._timelines[key] = self._record(config)
        return self._timelines[key]

    def _record(self, config: Config) -> _Timeline:
        task = build_training_task(config, CPU, on_meta=True)
        if task is None or task.loss is None:
            raise _Uncountable("give a batch, by letting the `target` return (module, loss function)")
        self._fakes.adopt(task.module)
        recorder = _Recorder(self._fakes, task.module)
        with self._kernels(), torch.compiler.set_stance("force_eager"), recorder:
            loss = task.loss()
            recorder.place = ROOT, True
            loss.backward()
        return _Timeline(recorder.places, np.array(recorder.held), np.array(recorder.gradients))


class _Uncountable(Exception):
    """Why the passes cannot be counted."""


class _Recorder(Tally):
    def __init__(self, fakes: OnFakeTensors, module: nn.Module) -> None:
        super().__init__(fakes.run)
        self.place: Place = ROOT, False
        self.places: list[Place] = []
        self.held: list[int] = []
        self.gradients: list[int] = []
        self._gradient_bytes = 0
        layers = {layer_of(name) for name, _ in module.named_parameters()} - {ROOT}
        for name in layers:
            module.get_submodule(name).register_forward_pre_hook(functools.partial(self._enter, name))
            module.get_submodule(name).register_forward_hook(functools.partial(self._leave, name))
        for param in (param for param in module.parameters() if param.requires_grad):
            param.register_post_accumulate_grad_hook(self._add_gradient)

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default:  # most of the calls
            return CPU
        if is_view(op) or op._schema.is_mutable:
            return self._run(op, args, kwargs or {})  # or the weights and data that they refer to would count
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if len(self.places) > MAX_OPS:
            raise _Uncountable(f"the passes have over {MAX_OPS:,} ops, too many to count; shorten the sequence")
        self.places.append(self.place)
        self.held.append(self.live_bytes)
        self.gradients.append(self._gradient_bytes)
        return result

    def _add_gradient(self, param: Tensor) -> None:
        self._gradient_bytes += param.numel() * param.element_size()

    def _enter(self, layer: str, _: nn.Module, inputs: Any) -> None:
        if self.place[1]:  # checkpointing runs the layer again
            return
        self.place = layer, False

        def end_backward(_: Tensor) -> None:
            self.place = (ROOT, True) if self.place[0] == layer else self.place

        for tensor in itertools.islice(filter(_has_gradient, tensors_in(inputs)), 1):
            tensor.register_hook(end_backward)

    def _leave(self, layer: str, _: nn.Module, inputs: Any, outputs: Any) -> None:
        if self.place[1]:
            return
        self.place = ROOT, False

        def begin_backward(_: Tensor) -> None:
            self.place = layer, True

        for tensor in itertools.islice(filter(_has_gradient, tensors_in(outputs)), 1):
            tensor.register_hook(begin_backward)


def _has_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad
