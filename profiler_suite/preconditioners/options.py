"""The built-ins' options: defaults, limits and the refresh schedule."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from profiler_suite.declared import LARGEST_FLOAT, LARGEST_INT, Count, Flag, Positive, Text, choose, known_keys, read
from profiler_suite.errors import OptionError

METHODS: dict[str, tuple[str, ...]] = {
    "sgd": (),
    "adagrad": (),
    "root_inverse_shampoo": ("eigh", "coupled_newton"),
    "eigendecomposed_shampoo": ("eigh",),
    "eigenvalue_corrected_shampoo": ("eigh", "qr"),
}
PRECONDITIONERS = tuple(METHODS)
ADAGRAD_EPSILON = 1e-10

NotNegative = Annotated[float, Meta(ge=0, lt=LARGEST_FLOAT, description="a finite number, 0 or more")]
BelowOne = Annotated[float, Meta(ge=0, lt=1, description="at least 0 and below 1")]
Betas = Annotated[
    tuple[BelowOne, Annotated[float, Meta(ge=0, le=1)]],
    Meta(description="two numbers from 0 to 1, the first below 1, such as [0.9, 0.999]"),
]
StartStep = Annotated[int, Meta(ge=-1, le=LARGEST_INT, description="a whole number from -1 up")]


class Grafting(Struct, frozen=True, forbid_unknown_fields=True):
    """The simpler optimizer from which each block's step takes its length."""

    type: Literal["none", "sgd", "adagrad", "adam"]
    beta2: BelowOne = 0.999
    epsilon: Positive = 1e-10


class Options(Struct, frozen=True, forbid_unknown_fields=True):
    """A built-in's options, which docs/config.md explains."""

    lr: NotNegative = 0.01
    betas: Betas = (0.9, 1.0)
    epsilon: Positive = 1e-12
    weight_decay: NotNegative = 0.0
    max_preconditioner_dim: Count = 1024
    precondition_frequency: Count = 1
    start_preconditioning_step: StartStep = -1
    use_bias_correction: Flag = True
    grafting: Grafting | None = None
    method: Text | None = None
    batch_blocks: Flag = True
    keep_matrices: Flag = False

    @property
    def start_step(self) -> int:
        return max(self.start_preconditioning_step, self.precondition_frequency)

    def refreshes_at(self, step: int) -> bool:
        return step == self.start_step or (step > self.start_step and step % self.precondition_frequency == 0)


OPTION_NAMES = Options.__struct_fields__


def resolve_options(preconditioner: str, given: Mapping[str, Any]) -> Options:
    methods = METHODS[preconditioner]
    values = known_keys("", given, OPTION_NAMES)
    if preconditioner == "adagrad":
        values.setdefault("epsilon", ADAGRAD_EPSILON)
    if methods:
        values["method"] = choose("method", values.get("method", methods[0]), methods)
    elif "method" in values:
        raise OptionError("method", f"{preconditioner} has no method; remove it")
    if "grafting" in values:
        values["grafting"] = _graft(values["grafting"])
    options = read(Options, values)
    if -1 < options.start_preconditioning_step < options.precondition_frequency:
        raise OptionError(
            "start_preconditioning_step",
            f"must be -1 or at least precondition_frequency ({options.precondition_frequency})",
        )
    return options


def _graft(value: Any) -> Mapping[str, Any] | None:
    """Return a graft's settings, which may be written as its type alone. The type `none` is no graft."""
    settings = value if isinstance(value, Mapping) else {"type": value}
    if settings.get("type", "") is None:
        return None
    return None if read(Grafting, settings, "grafting").type == "none" else settings
