"""Read an op's recorded inputs, and write them as people do."""

from collections.abc import Sequence
from typing import Any

from profiler_suite.text import shape

# torch's name and the bytes of each dtype, by its lower-case name in an op's inputs or a collective's details.
_DTYPES = {
    "float": ("float32", 4),
    "double": ("float64", 8),
    "bfloat16": ("bfloat16", 2),
    "half": ("float16", 2),
    "complexfloat": ("complex64", 8),
    **dict.fromkeys(("long", "long int"), ("int64", 8)),
    "int": ("int32", 4),
    "short": ("int16", 2),
    **dict.fromkeys(("char", "signed char"), ("int8", 1)),
    **dict.fromkeys(("byte", "unsigned char"), ("uint8", 1)),
    "bool": ("bool", 1),
}
NOT_RECORDED = "not recorded"
TENSOR_LIST = "TensorList"


def tensor_shapes(dims: list[Any] | None) -> list[list[int]]:
    """Return the shapes of the inputs that are single tensors with at least one axis."""
    return [entry for entry in dims or () if entry and all(isinstance(length, int) for length in entry)]


def list_shapes(dims: list[Any] | None) -> list[list[list[int]]]:
    """Return the shapes of the inputs that are lists of tensors."""
    return [entry for entry in dims or () if entry and all(isinstance(item, list) for item in entry)]


def first_operand(dims: list[Any] | None) -> list[list[int]]:
    """Return the shapes in the first list of tensors, or else the shape of the first tensor."""
    return next(iter(list_shapes(dims)), tensor_shapes(dims)[:1])


def dtype_and_bytes(types: Sequence[str]) -> tuple[str | None, int]:
    """Return the dtype of the first input that is a tensor, and the bytes of one element; or None and 0."""
    for name in (name.lower().removeprefix("c10::") for name in types):
        if name.startswith("float8"):
            return name, 1
        if name in _DTYPES:
            return _DTYPES[name]
    return None, 0


def type_name(dtype: str | None) -> str | None:
    """Return a dtype's name in an op's inputs, or None if it is unknown."""
    return next((name for name, (torchs, _) in _DTYPES.items() if torchs == dtype), None)


def dtype_of(types: Sequence[str]) -> str | None:
    return dtype_and_bytes(types)[0]


def describe_inputs(dims: list[Any] | None, types: Sequence[str] = ()) -> str:
    """Write the first few shapes. With `types`, name a float dtype other than float32."""
    if dims is None:
        return NOT_RECORDED
    parts = [
        f"[{shape(tensors[0])}]" if len(tensors) == 1 else f"[{shape(tensors[0])}, … {len(tensors)} tensors]"
        for tensors in list_shapes(dims)[:1]
    ]
    parts += [shape(tensor) for tensor in tensor_shapes(dims)]
    shapes = ", ".join(parts[:4]) + (", …" if len(parts) > 4 else "")
    dtype = dtype_of(types)
    is_unusual = tensor_shapes(dims[:1]) and dtype in ("float64", "bfloat16", "float16")
    return f"{shapes} in {dtype}" if is_unusual else shapes or "–"
