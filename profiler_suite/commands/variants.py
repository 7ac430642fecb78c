"""Variants of a config: making them from dotted keys, and setting them side by side."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from profiler_suite.config.load import ConfigSource
from profiler_suite.config.schema import Config, OptimizerSpec
from profiler_suite.errors import ConfigError
from profiler_suite.text import code, label


@dataclass(frozen=True)
class ConfigVariant:
    """A config with some values changed, or the error that those values cause."""

    values: dict[str, Any]  # by dotted key
    outcome: Config | ConfigError

    @property
    def config(self) -> Config:
        """The changed config. Raises if the values do not make a valid one."""
        if isinstance(self.outcome, ConfigError):
            raise self.outcome
        return self.outcome


@dataclass(frozen=True)
class Origin:
    """Where an optimizer among side-by-side variants comes from."""

    entry: str  # its name in the config
    variant: ConfigVariant
    values: dict[str, Any]  # the variant's, if they change this entry


def make_variants(
    source: ConfigSource,
    grid: Iterable[dict[str, Any]],
    overrides: Mapping[str, Any] | None = None,
    only: Iterable[str] = (),
    to_race: bool = False,
) -> list[ConfigVariant]:
    variants = []
    only = only if isinstance(only, str) else list(only)
    for values in grid:
        try:
            variants.append(ConfigVariant(values, source.resolve({**(overrides or {}), **values}, only, to_race)))
        except ConfigError as error:
            variants.append(ConfigVariant(values, error))
    return variants


def ineffective_key_notes(variants: Sequence[ConfigVariant]) -> list[str]:
    """Return a note for each varied key that changes nothing, such as a default that no optimizer takes."""
    notes = []
    for key in variants[0].values:
        alike_otherwise: dict[str, list[Config | ConfigError]] = defaultdict(list)
        for variant in variants:
            alike_otherwise[repr(variant.values | {key: None})].append(variant.outcome)
        pairs = [(first, other) for first, *others in alike_otherwise.values() for other in others]
        if pairs and all(first == other for first, other in pairs):
            notes.append(f"{code(key)} changes none of these optimizers; vary a key under `optimizers.NAME.options`.")
    return notes


def merge_variants(variants: Sequence[ConfigVariant]) -> tuple[Config, dict[str, Origin]]:
    """Return one config, with a copy of an optimizer for each variant that changes it, and the copies' origins."""
    configs = [variant.config for variant in variants]
    merged = msgspec.structs.replace(configs[0], optimizers=[])
    if any(msgspec.structs.replace(config, optimizers=[]) != merged for config in configs):
        raise ConfigError("--vary can change only the optimizers' options here; for another key, run with each --set")
    if len({tuple(spec.name for spec in config.optimizers) for config in configs}) > 1:
        raise ConfigError("--vary changes which optimizers there are; list them in the config instead")
    origins: dict[str, Origin] = {}
    for specs in zip(*(config.optimizers for config in configs), strict=True):
        effects = [_effect(spec) for spec in specs]
        distinct = [position for position, effect in enumerate(effects) if effects.index(effect) == position]
        for position in distinct:
            values = variants[position].values if len(distinct) > 1 else {}
            name = " ".join([specs[position].name, *map(label, values.values())])
            while name in origins:  # two keys may take equal values
                name += "'"
            origins[name] = Origin(specs[position].name, variants[position], values)
            merged.optimizers.append(msgspec.structs.replace(specs[position], name=name))
    return merged, origins


def _effect(spec: OptimizerSpec) -> object:
    """Return a value that is equal for specs that do the same work."""
    options = spec.built_in_options()
    if options and not options.method and not options.grafting:  # with no factors, blocks and refreshes mean nothing
        options = msgspec.structs.replace(
            options,
            max_preconditioner_dim=1,
            precondition_frequency=1,
            start_preconditioning_step=-1,
            keep_matrices=False,
        )
    return (
        msgspec.structs.replace(spec, options={}, rest=None),
        options or spec.options,
        spec.rest and _effect(spec.rest),
    )
