"""The built-ins' options: defaults, limits and the refresh schedule."""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from profiler_suite.errors import ConfigError
from profiler_suite.text import suggestion

METHODS: dict[str, tuple[str, ...]] = {
    "sgd": (),
    "adagrad": (),
    "root_inverse_shampoo": ("eigh", "coupled_newton"),
    "eigendecomposed_shampoo": ("eigh",),
    "eigenvalue_corrected_shampoo": ("eigh", "qr"),
}
PRECONDITIONERS = tuple(METHODS)
GRAFT_TYPES = ("none", "sgd", "adagrad", "adam")
ADAGRAD_EPSILON = 1e-10


class OptionError(ConfigError):
    """Carries the option's name, so that a config can say where it stands."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key, self.problem = key, problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}"


@dataclass(frozen=True)
class Grafting:
    type: str
    beta2: float = 0.999
    epsilon: float = 1e-10


@dataclass(frozen=True)
class Options:
    lr: float = 0.01
    betas: tuple[float, float] = (0.9, 1.0)
    epsilon: float = 1e-12
    weight_decay: float = 0.0
    max_preconditioner_dim: int = 1024
    precondition_frequency: int = 1
    start_preconditioning_step: int = -1
    use_bias_correction: bool = True
    grafting: Grafting | None = None
    method: str | None = None
    batch_blocks: bool = True

    @property
    def start_step(self) -> int:
        return max(self.start_preconditioning_step, self.precondition_frequency)

    def refreshes_at(self, step: int) -> bool:
        return step == self.start_step or (step > self.start_step and step % self.precondition_frequency == 0)


OPTION_NAMES = tuple(field.name for field in fields(Options))


def choose(key: str, value: object, choices: tuple[str, ...]) -> str:
    name = str(value).strip().lower().replace("-", "_")
    if name not in choices:
        raise OptionError(key, f"unknown name {value!r}; {suggestion(value, choices)}")
    return name


def resolve_options(preconditioner: str, given: Mapping[str, Any]) -> Options:
    methods = METHODS[preconditioner]
    values: dict[str, Any] = {"method": methods[0] if methods else None}
    if preconditioner == "adagrad":
        values["epsilon"] = ADAGRAD_EPSILON
    for key, value in given.items():
        if key not in OPTION_NAMES:
            raise OptionError(key, f"unknown option; {suggestion(key, OPTION_NAMES)}")
        if key != "method":
            values[key] = _CHECKS[key](key, value)
        elif value is not None:
            if not methods:
                raise OptionError(key, f"{preconditioner} has no method; remove it")
            values[key] = choose(key, value, methods)
    options = Options(**values)
    if -1 < options.start_preconditioning_step < options.precondition_frequency:
        raise OptionError(
            "start_preconditioning_step",
            f"must be -1 or at least precondition_frequency ({options.precondition_frequency})",
        )
    return options


def _unquoted(value: Any) -> Any:
    """YAML 1.1 tools write 1e-8 back as text."""
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(value) if isinstance(value, str) else value
    return value


def _real(allowed: Callable[[float], bool], rule: str) -> Callable[[str, Any], float]:
    def check(key: str, value: Any) -> float:
        value = _unquoted(value)
        if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e300:
            raise OptionError(key, f"must be a finite number, not {value!r}")
        if not allowed(value):
            raise OptionError(key, f"must be {rule}, not {value!r}")
        return float(value)

    return check


def whole_number(minimum: int) -> Callable[[str, Any], int]:
    def check(key: str, value: Any) -> int:
        value = _unquoted(value)
        whole = type(value) is int or (isinstance(value, float) and math.isfinite(value) and value.is_integer())
        if not whole or not minimum <= value < 2**63:
            raise OptionError(key, f"must be a whole number from {minimum} up, not {value!r}")
        return int(value)

    return check


positive_number = _real(lambda value: value > 0, "above 0")
_not_negative = _real(lambda value: value >= 0, "0 or more")
_below_one = _real(lambda value: 0 <= value < 1, "at least 0 and below 1")
_up_to_one = _real(lambda value: 0 <= value <= 1, "between 0 and 1")


def _flag(key: str, value: Any) -> bool:
    word = str(value).lower()
    if word not in ("true", "yes", "on", "false", "no", "off"):
        raise OptionError(key, f"must be true or false, not {value!r}")
    return word in ("true", "yes", "on")


def _betas(key: str, value: Any) -> tuple[float, float]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise OptionError(key, f"must be two numbers, such as [0.9, 0.999], not {value!r}")
    return _below_one(key, value[0]), _up_to_one(key, value[1])


def _grafting(key: str, value: Any) -> Grafting | None:
    settings = {str(k).lower(): v for k, v in value.items()} if isinstance(value, Mapping) else {"type": value}
    if "type" not in settings:
        raise OptionError(key, f"needs a type; use one of: {', '.join(GRAFT_TYPES)}")
    graft = Grafting(choose(key, settings.pop("type"), GRAFT_TYPES))
    for name, setting in settings.items():
        if name == "beta2":
            graft = replace(graft, beta2=_below_one(f"{key}.beta2", setting))
        elif name == "epsilon":
            graft = replace(graft, epsilon=positive_number(f"{key}.epsilon", setting))
        else:
            raise OptionError(f"{key}.{name}", f"unknown key; {suggestion(name, ['type', 'beta2', 'epsilon'])}")
    return None if graft.type == "none" else graft


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "lr": _not_negative,
    "betas": _betas,
    "epsilon": positive_number,
    "weight_decay": _not_negative,
    "max_preconditioner_dim": whole_number(1),
    "precondition_frequency": whole_number(1),
    "start_preconditioning_step": whole_number(-1),
    "use_bias_correction": _flag,
    "grafting": _grafting,
    "batch_blocks": _flag,
}
