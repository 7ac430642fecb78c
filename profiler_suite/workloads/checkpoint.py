"""Parameter shapes from safetensors headers. No weight is read."""

import re
from pathlib import Path
from typing import Annotated

import msgspec

from profiler_suite.errors import ConfigError

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
# A header does not say what is trained, so well-known buffers go by name.
_BUFFER = re.compile(r"(^|\.)(running_mean|running_var|inv_freq|masked_bias|attn\.bias)$")


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    data_offsets: tuple[int, int]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def checkpoint_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """From one file, a sharded checkpoint's index, or a folder of shards."""
    try:
        if path.is_dir():
            files = sorted(path.glob("*.safetensors"))
        elif path.suffix == ".json":
            shards = msgspec.json.decode(path.read_bytes(), type=_Index).weight_map.values()
            files = [path.parent / shard for shard in sorted(set(shards))]
        else:
            files = [path]
        return {name: shape for file in files for name, shape in _shapes(file).items()}
    except OSError as error:
        raise ConfigError(f"workload.checkpoint: cannot read {error.filename}: {error.strerror}; check it") from None
    except ValueError as error:
        raise ConfigError(
            f"workload.checkpoint: {path} is not a safetensors file ({error}); convert it, or download it again"
        ) from None


def _shapes(path: Path) -> dict[str, tuple[int, ...]]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if not 0 < length <= MAX_HEADER_BYTES:
            raise ValueError("it has no header")
        header = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
    header.pop("__metadata__", None)
    stored_once: dict[tuple[int, int], tuple[str, tuple[int, ...]]] = {}
    for name, raw in header.items():
        entry = msgspec.json.decode(raw, type=_Entry)
        if entry.dtype.startswith(("F", "BF")) and 0 not in entry.shape and not _BUFFER.search(name):
            stored_once.setdefault(entry.data_offsets, (name, entry.shape))
    return dict(stored_once.values())
