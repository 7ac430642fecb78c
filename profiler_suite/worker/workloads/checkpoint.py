"""Parameter shapes from safetensors headers. No weight is read."""

import contextlib
import re
from pathlib import Path
from typing import Annotated

import msgspec

from profiler_suite import text
from profiler_suite.errors import ConfigError
from profiler_suite.measure.layers import FrozenTensor
from profiler_suite.results.analysis import Parameter
from profiler_suite.worker.workloads.description import Description
from profiler_suite.worker.workloads.roles import Named, find_roles

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
USUAL_INDEX = "model.safetensors.index.json"
_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# A header does not say what is trained, so well-known buffers go by name.
_BUFFER = re.compile(r"(^|\.)(running_(mean|var)|inv_freq|masked_bias|attn\.bias|(attn|attention|causal)[_.]mask)$")
_INTEGER_BUFFER = re.compile(r"(mask|_ids|_index)$")
_QUANTIZATION = re.compile(r"[._](scales|(weight|input)_scale(_inv|_2)?|\w*absmax|\w*quant_map|SCB)$")


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    data_offsets: tuple[int, int]

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith(("F", "BF"))

    @property
    def n_bytes(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _ModelConfig(msgspec.Struct):
    tie_word_embeddings: bool = False


def describe_checkpoint(path: Path, dtype: str) -> Description:
    """From one file, a sharded checkpoint's index, or a folder."""
    found = Description([], "names")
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
    if unread := sorted(set(path.glob("*.safetensors")) - set(files)) if path.is_dir() else []:
        names = text.listed([text.code(file.name) for file in unread])
        found.notes.append(f"Left out, as not among the model's shards: {names}.")
    weights = _float_weights(entries, found.notes)
    tensors = [Named(name, weights[name].shape) for name in sorted(weights, key=_in_number_order)]
    roles = find_roles([[named] for named in tensors], from_modules=False)
    found.parameters = [
        Parameter(name=named.name, shape=named.shape, role=role, is_stack=named.is_stack)
        for named, role in zip(tensors, roles, strict=True)
    ]
    if _ties_its_head(path if path.is_dir() else path.parent):
        _tie_head(found)
    found.frozen = [
        FrozenTensor(name, entry.shape, entry.n_bytes, is_buffer=bool(_BUFFER.search(name)))
        for name, entry in entries.items()
        if name not in weights
    ]
    found.use_dtype(dtype)
    found.note_own_dtypes(dtype, (_DTYPES.get(entry.dtype, entry.dtype) for entry in weights.values()))
    return found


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
        indexes = [one for one in indexes if one.name.endswith(".index.json")] or indexes  # not an fp16 variant's
        if len(indexes) > 1 and path / USUAL_INDEX not in indexes:
            raise ConfigError(f"workload.checkpoint: {path} has several indexes; name one, such as {indexes[0]}")
        path = path / USUAL_INDEX if len(indexes) > 1 else indexes[0]
    if path.suffix != ".json":
        return [path]
    shards = msgspec.json.decode(path.read_bytes(), type=_Index).weight_map.values()
    return [path.parent / shard for shard in sorted(set(shards))]


def _entries(path: Path) -> dict[str, _Entry]:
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
    entries = {name: entry for name, entry in entries.items() if not _BUFFER.search(name)}
    integers = {name: one for name, one in entries.items() if not one.is_float and one.dtype != "BOOL"}
    packed = {name: one for name, one in integers.items() if len(one.shape) > 1 and not _INTEGER_BUFFER.search(name)}
    is_quantized = packed or any(one.is_float and one.dtype not in _DTYPES for one in entries.values())
    if packed:
        sizes = {name: one.n_bytes for name, one in packed.items()}
        notes.append(
            f"The optimizers leave out {text.plural(len(packed), 'tensor')} of packed integer weights "
            f"({text.size(sum(sizes.values()))}), such as {text.code(max(sizes, key=sizes.__getitem__))}, which "
            "count as frozen. To train the whole model, give its config as `workload.huggingface`."
        )
    return {
        name: one for name, one in entries.items() if one.is_float and not (is_quantized and _QUANTIZATION.search(name))
    }


def _ties_its_head(folder: Path) -> bool:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((folder / "config.json").read_bytes(), type=_ModelConfig).tie_word_embeddings
    return False


def _tie_head(found: Description) -> None:
    """Some checkpoints store a tied head as a copy."""
    tables = {parameter.shape: parameter for parameter in found.parameters if parameter.role == "embedding"}
    for head in [one for one in found.parameters if one.role == "head" and one.shape in tables]:
        table = tables[head.shape]
        table.tied_names = [*table.tied_names, head.name]
        found.parameters.remove(head)
        found.notes.append(f"`config.json` ties {text.code(head.name)} to {text.code(table.name)}, so it counts once.")
