"""Parameter shapes from safetensors headers. No weight is read."""

import contextlib
import re
from pathlib import Path
from typing import Annotated

import msgspec

from profiler_suite import text
from profiler_suite.errors import ConfigError
from profiler_suite.measure.parameters import FrozenTensor
from profiler_suite.results.analysis import Parameter
from profiler_suite.worker.workloads.description import Description, TensorName, find_roles

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
USUAL_INDEX = "model.safetensors.index.json"
_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# A header does not say what is trained, so well-known buffers go by name.
_BUFFER = re.compile(r"(^|\.)(running_(mean|var)|inv_freq|masked_bias|attn\.bias|(attn|attention|causal)[_.]mask)$")
_INTEGER_BUFFER = re.compile(r"(mask|_ids|_index)$")
_QUANTIZATION = re.compile(r"[._](scales|(weight|input)_scale(_inv|_2)?|\w*absmax|\w*quant_map|SCB)$")


class _Entry(msgspec.Struct):
    """One tensor in a safetensors header."""

    dtype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    data_offsets: tuple[int, int]

    @property
    def n_bytes(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]


class _Index(msgspec.Struct):
    """A sharded checkpoint's index, which gives the file of each tensor."""

    weight_map: dict[str, str]


def describe_checkpoint(path: Path, dtype: str) -> Description:
    """Describe the tensors in one file, a sharded checkpoint's index, or a folder."""
    try:
        files = _files(path)
        entries = {name: entry for file in files for name, entry in _entries(file).items()}
    except ConfigError:
        raise
    except OSError as error:
        raise ConfigError(f"workload.checkpoint: cannot read {error.filename}: {error.strerror}; check it") from None
    except ValueError as error:
        raise ConfigError(
            f"workload.checkpoint: {path} is not a safetensors file ({error}); convert it, or download it again"
        ) from None
    description = Description([], "names")
    if path.is_dir() and (unread := sorted(set(path.glob("*.safetensors")) - set(files))):
        names = text.listed([text.code(file.name) for file in unread])
        description.notes.append(f"Left out, as not among the model's shards: {names}.")
    weights = _float_weights(entries, description.notes)
    tensors = [TensorName(name, weights[name].shape) for name in sorted(weights, key=_in_number_order)]
    roles = find_roles([[named] for named in tensors], from_modules=False)
    description.parameters = [
        Parameter(name=named.name, shape=named.shape, role=role, is_stack=named.is_stack)
        for named, role in zip(tensors, roles, strict=True)
    ]
    if _ties_its_head(path if path.is_dir() else path.parent):
        _tie_head(description)
    description.frozen = [
        FrozenTensor(name, entry.shape, entry.n_bytes, is_buffer=bool(_BUFFER.search(name)))
        for name, entry in entries.items()
        if name not in weights
    ]
    description.use_dtype(dtype)
    description.note_own_dtypes(dtype, (_DTYPES.get(entry.dtype, entry.dtype) for entry in weights.values()))
    return description


def _in_number_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        indexes = sorted(path.glob("*.safetensors.index*.json"))
        if not indexes:
            # Mistral's models come in two formats side by side.
            if not (files := sorted(path.glob("*.safetensors"))):
                raise ConfigError(
                    f"workload.checkpoint: {path} has no .safetensors file; "
                    "convert the weights, or give the folder as workload.huggingface if it has a config.json"
                )
            return [file for file in files if not file.name.startswith("consolidated")] or files
        indexes = [file for file in indexes if file.name.endswith(".index.json")] or indexes  # not a variant's
        if len(indexes) > 1 and path / USUAL_INDEX not in indexes:
            raise ConfigError(f"workload.checkpoint: {path} has several indexes; name one, such as {indexes[0]}")
        path = path / USUAL_INDEX if len(indexes) > 1 else indexes[0]
    if path.suffix != ".json":
        return [path]
    shards = msgspec.json.decode(path.read_bytes(), type=_Index).weight_map.values()
    return [path.parent / shard for shard in sorted(set(shards))]


def _entries(path: Path) -> dict[str, _Entry]:
    """Read a file's header. Names that share their bytes count once."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if not 0 < length <= MAX_HEADER_BYTES:
            raise ValueError("it has no header")
        header = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
    header.pop("__metadata__", None)
    stored_once: dict[tuple[int, int], tuple[str, _Entry]] = {}
    for name, raw in header.items():
        entry = msgspec.json.decode(raw, type=_Entry)
        if 0 not in entry.shape:
            stored_once.setdefault(entry.data_offsets, (name, entry))
    return dict(stored_once.values())


def _float_weights(entries: dict[str, _Entry], notes: list[str]) -> dict[str, _Entry]:
    """Return the entries that could be trained, which leaves out buffers, packed weights and their scales."""
    entries = {name: entry for name, entry in entries.items() if not _BUFFER.search(name)}
    floats = {name: entry for name, entry in entries.items() if entry.dtype.startswith(("F", "BF"))}
    packed = {
        name: entry.n_bytes
        for name, entry in entries.items()
        if name not in floats and entry.dtype != "BOOL" and len(entry.shape) > 1 and not _INTEGER_BUFFER.search(name)
    }
    if packed:
        notes.append(
            f"The optimizers leave out {text.plural(len(packed), 'tensor')} of packed integer weights "
            f"({text.size(sum(packed.values()))}), such as {text.code(max(packed, key=packed.__getitem__))}, which "
            "count as frozen. To train the whole model, give its config as `workload.huggingface`."
        )
    is_quantized = packed or any(entry.dtype not in _DTYPES for entry in floats.values())
    return {name: entry for name, entry in floats.items() if not (is_quantized and _QUANTIZATION.search(name))}


def _ties_its_head(folder: Path) -> bool:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((folder / "config.json").read_bytes(), type=dict).get("tie_word_embeddings") is True
    return False


def _tie_head(description: Description) -> None:
    """Count a tied head once, where the checkpoint stores it as a copy."""
    tables = {parameter.shape: parameter for parameter in description.parameters if parameter.role == "embedding"}
    for head in [param for param in description.parameters if param.role == "head" and param.shape in tables]:
        table = tables[head.shape]
        table.tied_names = [*table.tied_names, head.name]
        description.parameters.remove(head)
        description.notes.append(
            f"`config.json` ties {text.code(head.name)} to {text.code(table.name)}, so it counts once."
        )
