"""How a sweep's points differ from the config's own settings, and whether that changes the training."""

import contextlib
from collections.abc import Sequence
from typing import Any

import msgspec

from profiler_suite.commands.variants import ConfigVariant, default_dtype, is_of_entry, keeps_results, option_name
from profiler_suite.config.schema import Config, OptimizerSpec
from profiler_suite.config.written import config_lines
from profiler_suite.preconditioners.blocking import count_blocks
from profiler_suite.results.analysis import Parameter
from profiler_suite.results.sweep import SweepRow

_PRECISION_KEYS = ("dtype", "mixed_precision", "tf32")


def is_setting(key: str) -> bool:
    """Tell a key whose value a user may choose from one that changes the workload or the measuring."""
    return is_of_entry(key) or key.lower() in _PRECISION_KEYS


def current_values(variants: Sequence[ConfigVariant]) -> dict[str, dict[str, Any]]:
    """Return, by optimizer, the config's own value of each varied setting. An option that it leaves out has none."""
    current: dict[str, dict[str, Any]] = {}
    for key in filter(is_setting, variants[0].values):
        if config := next((own for each in variants if isinstance(own := each.without[key], Config)), None):
            for spec in config.optimizers:
                current.setdefault(spec.name, {})
                with contextlib.suppress(LookupError, ValueError, TypeError):
                    current[spec.name][key] = _value(config, spec, key)
    return current


def _value(config: Config, spec: OptimizerSpec, key: str) -> Any:
    """Return the value that a dotted key has for one optimizer, or raise if it has none."""
    if not is_of_entry(key):
        return config.dtype or default_dtype(config) if key.lower() == "dtype" else getattr(config, key.lower())
    parts = key.split(".")
    path = parts[parts.index(option_name(key), 1) :]
    entry = spec.chain()[key.lower().split(".")[2:].count("rest")]
    options = entry.built_in_options()
    value: Any = msgspec.structs.asdict(entry) | (msgspec.to_builtins(options) if options else entry.options)
    for part in path:
        value = value[part if part in value else part.lower()] if isinstance(value, dict) else value[int(part)]
    return msgspec.to_builtins(value) if isinstance(value, OptimizerSpec) else value


def add_changes(row: SweepRow, variant: ConfigVariant, parameters: Sequence[Parameter]) -> None:
    """Fill in how a row differs from the config's own settings."""

    spec = next(spec for spec in variant.config.optimizers if spec.name == row.optimizer)

    def spec_in(config: object) -> OptimizerSpec | None:
        specs = config.optimizers if isinstance(config, Config) else []
        return next((other for other in specs if other.name == row.optimizer), None)

    def has_same_blocks(key: str) -> bool:
        """Tell whether the key is a block size that cuts every tensor as the config's own does."""
        if option_name(key).lower() != "max_preconditioner_dim" or not (own := spec_in(variant.without[key])):
            return False
        return bool(blocks := _blocks(own, parameters)) and blocks == _blocks(spec, parameters)

    row.changed_keys = list(filter(is_setting, variant.changed_keys(row.optimizer)))
    row.keeps_results = keeps_results([key for key in row.changed_keys if not has_same_blocks(key)])
    row.config_lines = config_lines([spec]) if any(map(is_of_entry, row.changed_keys)) else ""


def _blocks(spec: OptimizerSpec, parameters: Sequence[Parameter]) -> list[object]:
    """Return the blocks that each built-in part would make of each shape. There are none if another part has blocks."""
    if any(entry.target and "max_preconditioner_dim" in entry.options for entry in spec.chain()):
        return []
    return [
        count_blocks(shape, options.max_preconditioner_dim, options.keep_matrices)
        for options in filter(None, (entry.built_in_options() for entry in spec.chain()))
        for shape in sorted({parameter.shape for parameter in parameters})
    ]
