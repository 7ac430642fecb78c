"""Resolving the entries under `optimizers` into specs, with the config's `defaults` merged in."""

import copy
from typing import Any

from profiler_suite.config.presets import DEFAULT_REST, PRESETS, SHARED_OPTIONS
from profiler_suite.config.schema import HIDDEN, OptimizerSpec, last_name
from profiler_suite.config.written import WrittenEntry
from profiler_suite.declared import choose, known_keys, read
from profiler_suite.errors import OptionError
from profiler_suite.live_objects import Live
from profiler_suite.preconditioners.options import METHODS, OPTION_NAMES, PRECONDITIONERS, resolve_options
from profiler_suite.text import shorten

NAMES = (*PRECONDITIONERS, *PRESETS)


def resolve_entries(entries: list[Any], written_defaults: dict[str, Any]) -> list[OptimizerSpec]:
    """Check each entry, and return its spec. Names must differ."""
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


def _shared_defaults(defaults: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults that reach torch's optimizers too, as numbers: those do not read text."""
    shared = {key: defaults[key] for key in SHARED_OPTIONS if key in defaults}
    resolved = resolve_options("sgd", shared)
    return {key: getattr(resolved, key) for key in shared}


def _entry(place: str, value: Any, defaults: dict[str, Any], unnamed: str | None = None) -> OptimizerSpec:
    """Resolve one entry and its rest. One with no name, preconditioner or target stands for `unnamed`."""
    if not isinstance(value, dict):
        value = {"target": value} if isinstance(value, Live) else {"preconditioner": choose(place, value, NAMES)}
    entry = read(WrittenEntry, value, place)
    if isinstance(entry.target, Live) and not callable(entry.target.value):
        raise OptionError(place, "needs an optimizer's class, or a function that builds one, not a built optimizer")
    if entry.target and entry.preconditioner:
        raise OptionError(place, "has both a preconditioner and a target; keep one")
    if entry.target:
        spec = OptimizerSpec(last_name(entry.target), target=entry.target)
    elif known := entry.preconditioner or entry.name or unnamed:
        name = choose(f"{place}.{'preconditioner' if entry.preconditioner else 'name'}", known, NAMES)
        spec = OptimizerSpec(name, **copy.deepcopy(PRESETS.get(name, {"preconditioner": name})))
    else:
        raise OptionError(place, "needs a preconditioner or a target")
    spec.name = entry.name or spec.name
    if spec.preconditioner:
        if entry.period:
            raise OptionError(f"{place}.period", "is for targets; a built-in takes options.precondition_frequency")
        if entry.receives not in (None, "params"):
            raise OptionError(f"{place}.receives", "is for targets; remove it")
        spec.options = _built_in_options(f"{place}.options", spec, defaults, entry.options)
    else:
        spec.options = spec.options | ({} if entry.target else _shared_defaults(defaults)) | entry.options
        spec.period = entry.period
        spec.receives = entry.receives or "params"
    if entry.parameters is not None:
        spec.parameters = _patterns(f"{place}.parameters", entry.parameters)
    if spec.parameters is not None:
        spec.rest = _entry(f"{place}.rest", {} if entry.rest is None else entry.rest, defaults, DEFAULT_REST)
    elif entry.rest is not None:
        raise OptionError(f"{place}.rest", "nothing is left for it; say what comes first, as in parameters: hidden")
    return spec


def _patterns(place: str, value: Any) -> str | list[str]:
    written = list(value) if isinstance(value, list | tuple) else [value]
    if not written or not all(type(glob) is str and glob.strip().removeprefix("!") for glob in written):
        example = '["blocks.*.weight", "!*norm*"]'
        raise OptionError(place, f"must be hidden, or quoted patterns such as {example}, not {shorten(repr(value))}")
    patterns = [glob.strip() for glob in written]
    patterns = [glob.lower() if glob.lower().removeprefix("!") == HIDDEN else glob for glob in patterns]
    return patterns if isinstance(value, list | tuple) else patterns[0]


def _built_in_options(
    place: str, spec: OptimizerSpec, defaults: dict[str, Any], written: dict[str, Any]
) -> dict[str, Any]:
    """Merge a built-in's options: a preset's give way to the config's defaults, and those to the entry's."""
    given = _option_keys(place, written)
    preconditioner = spec.preconditioner
    assert preconditioner is not None
    usable = {key: value for key, value in defaults.items() if key != "method" or value in METHODS[preconditioner]}
    options = spec.options | usable | given
    try:
        resolved = resolve_options(preconditioner, options)
    except OptionError as error:
        holder = place if error.key.partition(".")[0] in given else "defaults"
        raise OptionError(f"{holder}.{error.key}", error.problem) from None
    quoted = [key for key, value in options.items() if isinstance(value, str) and key != "grafting"]
    return options | {key: getattr(resolved, key) for key in quoted}
