"""The memory of a workload's forward and backward pass, op by op, without allocating it."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from profiler_suite.config.schema import Config
from profiler_suite.measure.protocol import PassSegment
from profiler_suite.measure.selection import ROOT, layer_of
from profiler_suite.text import one_line, size
from profiler_suite.worker.instruments.fake_tensors import CPU, OnFakeTensors, kernels_as_on_cuda
from profiler_suite.worker.instruments.meta_device import is_view
from profiler_suite.worker.instruments.tally import OpCounter, tensors_in
from profiler_suite.worker.workloads.modules import held_tensors
from profiler_suite.worker.workloads.sources import build_training_task

MAX_OPS = 100_000  # about twenty seconds
TARGET_CALLS = 16
MIN_CALLS = 3
CALLS_S = 3.0
MAX_SPREAD = 1.1
_PICKS_ROWS = (torch.ops.aten.index.Tensor, torch.ops.aten.index_select.default)  # of data that may stay on the host

Place = tuple[str, bool]  # a layer, and whether the pass is the backward one


@dataclass(frozen=True)
class _Timeline:
    """The memory in use after each op that allocates."""

    places: list[Place]
    held: np.ndarray  # bytes that the passes have allocated and not freed
    gradients: np.ndarray  # of those: the parameters' finished gradients

    def segments(self) -> list[PassSegment]:
        segments = []
        start = 0
        for place, ops in itertools.groupby(self.places):
            span = slice(start, start := start + len(list(ops)))
            activations = self.held[span] - self.gradients[span]
            segments.append(PassSegment(*place, int(activations.max()), int(self.held[span].max())))
        return segments


class PassCounter:
    """Counts one workload's passes at any batch. Each tensor grows linearly with it, so two batches give all others."""

    def __init__(self, device_type: str) -> None:
        self._is_gpu = device_type == "cuda" or (device_type == "auto" and torch.cuda.is_available())
        self._fakes = OnFakeTensors()
        self._timelines: dict[bool, dict[int | None, _Timeline]] = {False: {}, True: {}}  # by checkpointing and batch

    def count(self, config: Config) -> list[PassSegment] | str:
        """Return the segments of both passes, or why they cannot be counted."""
        try:
            return self._timeline(config).segments()
        except _Uncountable as reason:
            return str(reason)
        except Exception as error:
            return f"the passes cannot be followed without values ({one_line(error)}); measure one iteration instead"

    def _timeline(self, config: Config) -> _Timeline:
        batch = config.workload.batch_size
        by_batch = self._timelines[config.workload.checkpointing]
        if batch in by_batch:
            return by_batch[batch]
        if batch and batch > 1:  # a batch of one needs fewer copies, so it is not on the line
            for low, high in itertools.combinations([known for known in by_batch if known and known > 1], 2):
                first, second = by_batch[low], by_batch[high]
                if first.places == second.places:
                    return replace(first, held=first.held + (second.held - first.held) * (batch - low) // (high - low))
        by_batch[batch] = self._record(config)
        return by_batch[batch]

    def _record(self, config: Config) -> _Timeline:
        with kernels_as_on_cuda() if self._is_gpu else contextlib.nullcontext():
            task = build_training_task(config, CPU, on_meta=True)
            if task is None or task.loss is None:
                raise _Uncountable("give a batch, by letting the `target` return (module, loss function)")
            return self._largest(task.module, task.loss, TARGET_CALLS if config.workload.target else 1)

    def _largest(self, module: nn.Module, loss: Callable[[], Tensor], calls: int) -> _Timeline:
        """Return the largest timeline of several calls, since a user's loss may draw batches of several sizes."""
        self._fakes.adopt(module)
        recorder = _Recorder(self._fakes, module, self._is_gpu)
        began = time.monotonic()
        timelines = [recorder.record(loss)]
        with contextlib.suppress(StopIteration):  # its data may run out
            while len(timelines) < calls and (len(timelines) < MIN_CALLS or time.monotonic() - began < CALLS_S):
                module.zero_grad()
                timelines.append(recorder.record(loss))
        peaks = [int(timeline.held.max()) for timeline in timelines]
        if max(peaks) > MAX_SPREAD * min(peaks):
            raise _Uncountable(
                f"its passes took from {size(min(peaks))} to {size(max(peaks))} in {len(peaks)} calls, so a later "
                "one may take more; give a loss that always uses the largest batch"
            )
        return timelines[peaks.index(max(peaks))]


class _Uncountable(Exception):
    """Why the passes cannot be counted."""


class _Recorder(OpCounter):
    """Runs a loss and its backward pass, and notes the layer and the memory in use after each op."""

    def __init__(self, fakes: OnFakeTensors, module: nn.Module, is_gpu: bool) -> None:
        super().__init__(fakes.run)
        self._is_gpu = is_gpu
        self._module_storages = {
            id(storage): storage for *_, tensor in held_tensors(module) for storage in _storages(tensor)
        }
        for name in {layer_of(name) for name, _ in module.named_parameters()} - {ROOT}:
            layer = module.get_submodule(name)
            layer.register_forward_pre_hook(functools.partial(self._enter, name))
            layer.register_forward_hook(functools.partial(self._leave, name))
        for param in module.parameters():
            if param.requires_grad:
                param.register_post_accumulate_grad_hook(self._add_gradient)

    def record(self, loss: Callable[[], Tensor]) -> _Timeline:
        self.place: Place = ROOT, False
        self._ops: list[tuple[Place, int, int]] = []
        self._outside: dict[object, tuple[torch.UntypedStorage, int]] = {}
        self._gradient_bytes = 0
        with torch.compiler.set_stance("force_eager"), self:
            value = loss()
            self.place = ROOT, True
            value.backward()
        places, held, gradients = zip(*self._ops, strict=True)
        outside_bytes = sum(n_bytes for _, n_bytes in self._outside.values())
        return _Timeline(list(places), np.array(held) + outside_bytes, np.array(gradients))

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default:  # most of the calls
            return CPU
        if is_view(op) or op._schema.is_mutable:
            return self._run(op, args, kwargs or {})  # or the weights and data that they refer to would count
        if "rnn" in op.__name__:
            raise _Uncountable("torch does not tell the workspace of a recurrent layer; measure one iteration instead")
        if len(self._ops) > MAX_OPS:
            raise _Uncountable(f"the passes have over {MAX_OPS:,} ops, too many to count; shorten the sequence")
        for tensor in tensors_in(args[1:] if self._is_gpu and op in _PICKS_ROWS else args):
            self._note_if_outside(tensor)
        result = super().__torch_dispatch__(op, types, args, kwargs)
        self._ops.append((self.place, self.live_bytes, self._gradient_bytes))
        return result

    def _note_if_outside(self, tensor: Tensor) -> None:
        """Count what the loss reads from outside the module, such as a teacher. A GPU needs only the part in use."""
        for storage in _storages(tensor):
            if id(storage) not in self._module_storages and id(storage) not in self._held:
                if self._is_gpu:
                    self._outside[id(storage), tensor.storage_offset()] = storage, min(tensor.nbytes, storage.nbytes())
                else:
                    self._outside[id(storage)] = storage, storage.nbytes()

    def _add_gradient(self, param: Tensor) -> None:
        self._gradient_bytes += param.numel() * param.element_size()

    def _enter(self, layer: str, _: nn.Module, inputs: Any) -> None:
        if self.place[1]:  # checkpointing runs the layer again
            return
        self.place = layer, False

        def end_backward(_: Tensor) -> None:
            self.place = (ROOT, True) if self.place[0] == layer else self.place

        _on_first_gradient(inputs, end_backward)

    def _leave(self, layer: str, _: nn.Module, inputs: Any, outputs: Any) -> None:
        if self.place[1]:
            return
        self.place = ROOT, False

        def begin_backward(_: Tensor) -> None:
            self.place = layer, True

        _on_first_gradient(outputs, begin_backward)


def _storages(tensor: Tensor) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage()] if tensor.layout == torch.strided else []


def _on_first_gradient(tensors: Any, hook: Callable[[Tensor], None]) -> None:
    """Call `hook` when the backward pass reaches the first of the tensors that needs a gradient."""
    for tensor in tensors_in(tensors):
        if tensor.requires_grad:
            tensor.register_hook(hook)
            return
