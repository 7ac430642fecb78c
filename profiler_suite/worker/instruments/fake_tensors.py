"""Running a model's passes on fake tensors, which pass for the CPU's but have no memory.

The meta device would not do: autocast ignores it, and its attention keeps every score.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor, FakeTensorMode

from profiler_suite.worker.instruments.meta_device import blank_like, is_view, replaced, signature
from profiler_suite.worker.instruments.tally import tensors_in
from profiler_suite.worker.workloads.modules import held_tensors

aten = torch.ops.aten
CPU = torch.device("cpu")
MAX_REAL_ELEMENTS = 2**24
# CUDA's autocast runs these in float32 and the CPU's does not. The rest of its list is rare in models.
FLOAT32_ON_CUDA = ("exp", "group_norm", "layer_norm", "log", "log_softmax.int", "pow.Tensor_Scalar", "softmax.int")


class OnFakeTensors:
    """Runs ops without their values. Small results of real tensors stay real, as models branch on masks and tokens."""

    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._results: dict[object, Any] = {}

    def _fake(self, value: Any) -> Any:
        """Put a fake tensor in place of each meta one."""
        if isinstance(value, list | tuple):
            return type(value)(map(self._fake, value))
        is_meta = isinstance(value, Tensor) and not isinstance(value, FakeTensor) and value.is_meta
        return FakeTensor(self._mode, value.detach(), CPU) if is_meta else value

    def adopt(self, module: nn.Module) -> None:
        """Replace the module's tensors with fake ones, keeping their ties. Real integers keep their values."""
        fakes: dict[int, Tensor] = {}
        for _, holder, key, tensor in held_tensors(module):
            if not (tensor.is_meta or tensor.is_floating_point()):
                continue
            if id(tensor) not in fakes:
                fake = self._fake(tensor.detach().to("meta"))
                is_parameter = isinstance(tensor, nn.Parameter)
                fakes[id(tensor)] = nn.Parameter(fake, tensor.requires_grad) if is_parameter else fake
            setattr(holder, key, fakes[id(tensor)])

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one op. Fake kernels are slow, so each runs once per shape."""
        args = self._fake(args)
        is_for_meta = str(kwargs.get("device")) == "meta"
        kwargs = kwargs | {"device": CPU} if is_for_meta else kwargs
        is_real = not is_for_meta and not any(isinstance(tensor, FakeTensor) for tensor in tensors_in(args))
        if op is aten._local_scalar_dense.default and not is_real and args[0].is_floating_point():
            return 1.0  # a loss that is logged
        if op._schema.is_mutable or (is_real and (is_view(op) or _needs_values(op, args))):
            return op(*args, **kwargs)
        key = op, signature(args), signature(list(kwargs.items()))
        if is_view(op):
            return self._view(key, op, args, kwargs)
        if key not in self._results:
            with self._mode:
                result = _grouped_product(*args, **kwargs) if op is aten._grouped_mm.default else op(*args, **kwargs)
            self._results[key] = blank_like(result, "meta")
        if is_real and all(tensor.numel() <= MAX_REAL_ELEMENTS for tensor in tensors_in(self._results[key])):
            return op(*args, **kwargs)
        return self._fake(blank_like(self._results[key], "meta"))

    def _view(self, key: object, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (key := (key, args[0].storage_offset())) in self._results:
            dtype, *layout = self._results[key]
            return self._fake(torch.empty(0, dtype=dtype, device="meta").set_(args[0].untyped_storage(), *layout))
        if isinstance(view := op(*args, **kwargs), FakeTensor):
            self._results[key] = view.dtype, view.storage_offset(), view.shape, view.stride()
        return view


def _grouped_product(left: Tensor, right: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Multiply fused experts. The fake kernel takes only bfloat16, although the real one takes any float."""
    return aten._grouped_mm(left.bfloat16(), right.bfloat16(), *args, **kwargs).to(left.dtype)


def _needs_values(op: Any, args: tuple[Any, ...]) -> bool:
    if op is aten.index.Tensor:  # only a mask's values decide its shape
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


@contextlib.contextmanager
def kernels_as_on_cuda() -> Iterator[None]:
    """Make attention, dropout and autocast keep for the backward pass what they would keep on a GPU."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("scaled_dot_product_attention", _fused_attention, "AutogradCPU")
    library.impl("dropout", _fused_dropout, "AutogradCPU")
    for name in FLOAT32_ON_CUDA:
        packet, _, overload = name.partition(".")
        library.impl(name, _in_float32(getattr(getattr(aten, packet), overload or "default")), "AutocastCPU")
    try:
        with replaced(torch.autocast, "__init__", _autocast_on_cpu):
            yield
    finally:
        library._destroy()


def _autocast_on_cpu(
    self: Any, device_type: str, *args: Any, start: Any = torch.autocast.__init__, **kwargs: Any
) -> None:
    """Start the CPU's autocast, which the fake tensors follow, where a loss asks for CUDA's."""
    start(self, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: Any, **__: Any
) -> Any:
    return _FusedAttention.apply(query, key, value, None if attn_mask is None else attn_mask.to(query.dtype))


class _FusedAttention(torch.autograd.Function):
    """A stand-in for a fused kernel, which keeps its inputs, its output and one number for each row of scores."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        # The kernels keep a token's heads together, so that joining them takes no copy.
        output = query.new_empty(*query.transpose(1, -2).shape[:-1], value.shape[-1]).transpose(1, -2)
        row_sums = query.new_empty(query.shape[:-1], dtype=torch.float32)
        context.save_for_backward(query, key, value, mask, output, row_sums)
        return output

    @staticmethod
    def backward(context: Any, *_: Tensor) -> Any:
        inputs = zip(context.saved_tensors, context.needs_input_grad, strict=False)
        return tuple(torch.empty_like(tensor) if is_wanted else None for tensor, is_wanted in inputs)


def _fused_dropout(tensor: Tensor, probability: float, is_training: bool) -> Any:
    """Apply dropout with a mask of one byte an element."""
    return aten.native_dropout(tensor, probability, True)[0] if is_training and probability else tensor


def _in_float32(op: Any) -> Any:
    def widened(*args: Any, **kwargs: Any) -> Any:
        halves = torch.bfloat16, torch.float16
        with torch.autocast("cpu", enabled=False):
            return op(*(arg.float() if getattr(arg, "dtype", None) in halves else arg for arg in args), **kwargs)

    return widened
