"""A config as people write it: every key, with its type and range."""

import json
from collections.abc import Iterable
from typing import Annotated, Any

from msgspec import Meta, Struct, field, structs

from profiler_suite.config.schema import MAX_BATCH, MAX_RANKS, Measure, OptimizerSpec, RaceRules, Receives
from profiler_suite.declared import LARGEST_INT, TAKES_LIVE, Count, Flag, Keywords, Text

LINE_WIDTH = 70  # of config lines, without their indent
ImportPath = Annotated[
    str,
    TAKES_LIVE,
    Meta(pattern=r"^[^\W\d]\w*([.:][^\W\d]\w*)+$", description="an import path, such as mypackage.module.Name"),
]
Layers = Annotated[int, Meta(ge=1, le=10_000, description="a whole number from 1 to 10,000")]
Shapes = Annotated[list[Any], Meta(min_length=1, description="a list of shapes, such as [[512, 512], [512]]")]
Entries = Annotated[list[Any], Meta(min_length=1, description="a list with at least one entry, such as [sgd, adagrad]")]


class TransformerSizes(Struct):
    """The `options` of `model: transformer`."""

    width: Count = 128
    layers: Layers = 2
    heads: Count = 4
    hidden: Count | None = None  # four times the width
    vocab: Count = 512
    context: Count = 64
    batch: Count = 8


class MlpSizes(Struct):
    """The `options` of `model: mlp`."""

    width: Count = 256
    layers: Layers = 3
    inputs: Count = 128
    classes: Count = 10
    batch: Count = 64


class ConvnetSizes(Struct):
    """The `options` of `model: convnet`."""

    width: Count = 32
    layers: Layers = 3
    image: Count = 32
    classes: Count = 10
    batch: Count = 16


MODEL_SIZES: dict[str, type[Struct]] = {"transformer": TransformerSizes, "mlp": MlpSizes, "convnet": ConvnetSizes}


class WrittenLora(Struct):
    """The keys of `workload.lora`."""

    rank: Count
    modules: Any = None  # one name, or a list of them


class WrittenWorkload(Struct):
    """The keys of `workload`."""

    shapes: Shapes | None = None
    model: Text | None = None
    target: ImportPath | None = None
    huggingface: Text | None = None
    checkpoint: Text | None = None
    text: Text | None = None
    options: Keywords = {}
    batch: Annotated[int, Meta(ge=1, le=MAX_BATCH, description="a whole number from 1 to 1,000,000")] | None = None
    sequence: Annotated[int, Meta(ge=2, le=10**7, description="a whole number from 2 to 10,000,000")] | None = None
    checkpointing: Flag = False
    lora: WrittenLora | None = None


class WrittenEntry(Struct):
    """The keys of an entry under `optimizers`."""

    name: Text | None = None
    preconditioner: Text | None = None
    target: ImportPath | None = None
    options: Keywords = {}
    period: Count | None = None
    receives: Receives | None = None
    parameters: Any = None  # one pattern, or a list of them
    rest: Any = None  # another entry


class WrittenConfig(Struct):
    """The keys at the top of a config."""

    workload: Annotated[WrittenWorkload, Meta(description="a mapping, such as workload: {shapes: [[512, 512]]}")]
    name: Text | None = None
    optimizers: Entries | None = None
    defaults: Keywords = {}
    device: Text = "auto"
    dtype: Text | None = None
    mixed_precision: Text | None = None
    tf32: Flag = False
    ranks: Annotated[int, Meta(ge=1, le=MAX_RANKS, description="a whole number from 1 to 1,000,000")] = 1
    shard: Text = "state"
    seed: Annotated[int, Meta(ge=0, le=LARGEST_INT, description="a whole number from 0 up")] = 0
    top_k: Count = 5
    measure: Measure = field(default_factory=Measure)
    race: RaceRules = field(default_factory=RaceRules)


def as_written(value: Any) -> Any:
    """Turn a resolved config, or a piece of one, into plain values that resolve to it, without the defaults."""
    if isinstance(value, Struct):
        changed = ((info.name, getattr(value, info.name), info.default) for info in structs.fields(value))
        return {name: as_written(item) for name, item, default in changed if item != default and item != {}}
    return [as_written(item) for item in value] if type(value) is list else value


def config_lines(specs: Iterable[OptimizerSpec]) -> str:
    """Write the `optimizers` section, to paste into a config."""
    entries = ("\n    ".join(_key_lines(*item) for item in as_written(spec).items()) for spec in specs)
    return "\n  - ".join(["optimizers:", *entries])


def _key_lines(key: str, value: Any) -> str:
    """Write a key of an entry as JSON, which YAML reads too. A long mapping is broken between its items."""
    if not (isinstance(value, dict) and value):
        return f"{key}: {json.dumps(value, ensure_ascii=False)}"
    first, *others = (json.dumps({name: item}, ensure_ascii=False)[1:-1] for name, item in value.items())
    lines = [f"{key}: {{{first}"]
    for item in others:
        lines[-1:] = [f"{lines[-1]}, {item}"] if len(lines[-1] + item) <= LINE_WIDTH else [f"{lines[-1]},", item]
    return "\n      ".join(lines) + "}"
