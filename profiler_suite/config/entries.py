"""From the entries under `optimizers` to specs, with the config's `defaults` merged in."""

import re
from typing import Any

from profiler_suite.config.schema import OptimizerSpec
from profiler_suite.config.written import WrittenEntry
from profiler_suite.declared import choose, known_keys, read
from profiler_suite.errors import OptionError
from profiler_suite.preconditioners.options import METHODS, OPTION_NAMES, PRECONDITIONERS, resolve_options


def resolve_entries(entries: list[Any], written_defaults: dict[str, Any]) -> list[OptimizerSpec]:
    defaults = _defaults(written_defaults)
    specs: dict[str, OptimizerSpec] = {}
    for index, entry in enumerate(entries):
        spec = _entry(f"optimizers.{index}", entry, defaults)
        if specs.setdefault(spec.name.lower(), spec) is not spec:
            raise OptionError(f"optimizers.{index}", f"duplicate name {spec.name!r}; give each optimizer its own name")
    return list(specs.values())


def _option_keys(place: str, options: dict[str, Any]) -> dict[str, Any]:
    return known_keys(place, options, OPTION_NAMES, keep_empty=["grafting"])  # an empty graft switches one off


def _defaults(written: dict[str, Any]) -> dict[str, Any]:
    defaults = _option_keys("defaults", written)
    if "method" in defaults:
        every_method = tuple(sorted({method for methods in METHODS.values() for method in methods}))
        defaults["method"] = choose("defaults.method", defaults["method"], every_method)
    for key in defaults.keys() - {"method"}:
        try:
            resolve_options("sgd", {key: defaults[key]})
        except OptionError as error:
            raise OptionError(f"defaults.{error.key}", error.problem) from None
    return defaults


def _entry(place: str, value: Any, defaults: dict[str, Any]) -> OptimizerSpec:
    if not isinstance(value, dict):
        value = {"preconditioner": choose(place, value, PRECONDITIONERS)}
    entry = read(WrittenEntry, value, place)
    if entry.target:
        if entry.preconditioner:
            raise OptionError(place, "has both a preconditioner and a target; keep one")
        name = entry.name or re.split("[.:]", entry.target)[-1]
        return OptimizerSpec(name, target=entry.target, options=entry.options, period=entry.period)
    if entry.period:
        raise OptionError(f"{place}.period", "is for targets; a built-in takes options.precondition_frequency")
    if not (entry.preconditioner or entry.name):
        raise OptionError(place, "needs a preconditioner or a target")
    key = "preconditioner" if entry.preconditioner else "name"
    preconditioner = choose(f"{place}.{key}", getattr(entry, key), PRECONDITIONERS)
    options = _built_in_options(f"{place}.options", preconditioner, defaults, entry.options)
    return OptimizerSpec(entry.name or preconditioner, preconditioner=preconditioner, options=options)


def _built_in_options(
    place: str, preconditioner: str, defaults: dict[str, Any], written: dict[str, Any]
) -> dict[str, Any]:
    own = _option_keys(place, written)
    options = {k: v for k, v in defaults.items() if k != "method" or v in METHODS[preconditioner]} | own
    try:
        resolved = resolve_options(preconditioner, options)
    except OptionError as error:
        holder = place if error.key.partition(".")[0] in own else "defaults"
        raise OptionError(f"{holder}.{error.key}", error.problem) from None
    quoted = [key for key, value in options.items() if isinstance(value, str) and key != "grafting"]
    return options | {key: getattr(resolved, key) for key in quoted}
