"""A config after checking, with every default filled in."""

from typing import Any

from msgspec import Struct, field

from profiler_suite.preconditioners.options import Options, resolve_options

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float64": 8}
WORKLOAD_SOURCES = ("shapes", "model", "target", "huggingface", "checkpoint")
MODEL_DEFAULTS: dict[str, dict[str, int]] = {
    "transformer": {"width": 128, "layers": 2, "heads": 4, "hidden": 0, "vocab": 512, "context": 64, "batch": 8},
    "mlp": {"width": 256, "layers": 3, "inputs": 128, "classes": 10, "batch": 64},
    "convnet": {"width": 32, "layers": 3, "image": 32, "classes": 10, "batch": 16},
}


class ShapeCount(Struct, frozen=True):
    shape: tuple[int, ...]
    count: int = 1


class Workload(Struct, omit_defaults=True):
    shapes: list[ShapeCount] | None = None
    model: str | None = None
    target: str | None = None
    huggingface: str | None = None
    checkpoint: str | None = None
    options: dict[str, Any] = {}


class Measure(Struct):
    cache: str = "warm"
    threads: int | None = None
    rounds: int = 20
    seconds: float = 2.0
    timeout_s: float = 300.0


class OptimizerSpec(Struct, omit_defaults=True):
    """A built-in `preconditioner`, whose options include the config's defaults, or a foreign `target`."""

    name: str
    preconditioner: str | None = None
    target: str | None = None
    options: dict[str, Any] = {}
    period: int | None = None

    def built_in_options(self) -> Options | None:
        return resolve_options(self.preconditioner, self.options) if self.preconditioner else None


class Config(Struct):
    name: str
    workload: Workload
    optimizers: list[OptimizerSpec]
    device: str = "auto"
    dtype: str | None = None  # None: float32, or whatever a `target` module has
    seed: int = 0
    top_k: int = 5
    measure: Measure = field(default_factory=Measure)
