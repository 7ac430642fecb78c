"""From plain values to a `Config`. Every problem is an `OptionError` whose key is the dotted place."""

import re
from collections.abc import Iterable
from typing import Any

from profiler_suite.config.schema import (
    ITEM_BYTES,
    MODEL_DEFAULTS,
    WORKLOAD_SOURCES,
    Config,
    Measure,
    OptimizerSpec,
    ShapeCount,
    Workload,
)
from profiler_suite.preconditioners.options import (
    METHODS,
    OPTION_NAMES,
    PRECONDITIONERS,
    OptionError,
    choose,
    positive_number,
    resolve_options,
    whole_number,
)
from profiler_suite.text import suggestion

MAX_AXES = 8
_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}
_at_least_one = whole_number(1)


def check_config(document: Any, default_name: str) -> Config:
    given = _mapping("", document, (*Config.__struct_fields__, "defaults"))
    if "workload" not in given:
        raise OptionError("workload", "is missing; add one, such as workload: {shapes: [[512, 512]]}")
    defaults = _mapping("defaults", given.get("defaults"), OPTION_NAMES)
    config = Config(
        name=_text("name", given.get("name", default_name)),
        workload=_workload(given["workload"]),
        optimizers=_optimizers(given.get("optimizers", list(PRECONDITIONERS)), defaults),
        measure=_measure(given.get("measure")),
    )
    config.device = str(given.get("device", config.device)).strip().lower()
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", config.device):
        raise OptionError("device", f"unknown device {config.device!r}; {suggestion(config.device, _DEVICES)}")
    if "dtype" in given:
        dtype = str(given["dtype"]).lower().removeprefix("torch.")
        config.dtype = choose("dtype", _DTYPE_ALIASES.get(dtype, dtype), tuple(ITEM_BYTES))
    config.seed = whole_number(0)("seed", given.get("seed", config.seed))
    config.top_k = _at_least_one("top_k", given.get("top_k", config.top_k))
    return config


_DEVICES = ("auto", "cpu", "cuda")


def _mapping(place: str, value: Any, known: Iterable[str]) -> dict[str, Any]:
    """Keys in lower case. A key left empty counts as absent, except `grafting`, where that means none."""
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise OptionError(place or "config", f"must be a mapping of keys to values, not {type(value).__name__}")
    result: dict[str, Any] = {}
    for key, item in value.items():
        name = str(key).strip().lower()
        if name not in known:
            raise OptionError(f"{place}.{name}".lstrip("."), f"unknown key; {suggestion(name, known)}")
        if name in result:
            raise OptionError(f"{place}.{name}".lstrip("."), "duplicate key in another letter case; keep one")
        result[name] = item
    return {name: item for name, item in result.items() if item is not None or name == "grafting"}


def _text(place: str, value: Any) -> str:
    if isinstance(value, dict | list) or not str(value).strip():
        raise OptionError(place, f"must be text, not {value!r}")
    return str(value).strip().encode(errors="replace").decode()


def _import_path(place: str, value: Any) -> str:
    path = _text(place, value)
    parts = re.split("[.:]", path)
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise OptionError(place, f"{path!r} is not an import path; write it like mypackage.module.Name")
    return path


def _keywords(place: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise OptionError(place, "must be a mapping of option names to values")
    return value


def _measure(value: Any) -> Measure:
    given = _mapping("measure", value, Measure.__struct_fields__)
    checks: dict[str, Any] = {
        "cache": lambda key, name: choose(key, name, ("warm", "cold")),
        "threads": _at_least_one,
        "rounds": whole_number(3),
        "seconds": positive_number,
        "timeout_s": positive_number,
    }
    return Measure(**{key: checks[key](f"measure.{key}", item) for key, item in given.items()})


def _workload(value: Any) -> Workload:
    given = _mapping("workload", value, Workload.__struct_fields__)
    sources = [source for source in WORKLOAD_SOURCES if source in given]
    if len(sources) != 1:
        found = " and ".join(sources) or "no source"
        raise OptionError("workload", f"has {found}; give exactly one of: {', '.join(WORKLOAD_SOURCES)}")
    source, options = sources[0], given.get("options", {})
    place = f"workload.{source}"
    if source == "model":
        model = choose(place, given[source], tuple(MODEL_DEFAULTS))
        return Workload(model=model, options=_model_options(model, options))
    if source == "target":
        return Workload(target=_import_path(place, given[source]), options=_keywords("workload.options", options))
    if source == "huggingface":
        return Workload(huggingface=_text(place, given[source]), options=_keywords("workload.options", options))
    if options:
        raise OptionError("workload.options", f"a {source} workload takes no options; remove them")
    if source == "checkpoint":
        return Workload(checkpoint=_text(place, given[source]))
    if not isinstance(given[source], list) or not given[source]:
        raise OptionError(place, "must be a list of shapes, such as [[512, 512], [512]]")
    return Workload(shapes=[_shape(f"{place}.{index}", entry) for index, entry in enumerate(given[source])])


def _model_options(model: str, value: Any) -> dict[str, Any]:
    given = _mapping("workload.options", value, MODEL_DEFAULTS[model])
    sizes = MODEL_DEFAULTS[model] | {key: _at_least_one(f"workload.options.{key}", n) for key, n in given.items()}
    if sizes["layers"] > 10_000:
        raise OptionError("workload.options.layers", "must be at most 10,000")
    if model == "transformer":
        sizes["hidden"] = sizes["hidden"] or 4 * sizes["width"]
        if sizes["width"] % sizes["heads"]:
            raise OptionError("workload.options.width", f"must be a multiple of heads ({sizes['heads']})")
    return sizes


def _shape(place: str, entry: Any) -> ShapeCount:
    given = _mapping(place, entry, ShapeCount.__struct_fields__) if isinstance(entry, dict) else {"shape": entry}
    shape = given.get("shape")
    if not isinstance(shape, list | tuple) or len(shape) > MAX_AXES:
        raise OptionError(place, f"a shape is a list of up to {MAX_AXES} lengths; write shapes: [[512, 512], [512]]")
    lengths = tuple(_at_least_one(place, length) for length in shape)
    return ShapeCount(lengths, _at_least_one(f"{place}.count", given.get("count", 1)))


def _optimizers(entries: Any, defaults: dict[str, Any]) -> list[OptimizerSpec]:
    if not isinstance(entries, list) or not entries:
        raise OptionError("optimizers", "must be a list with at least one entry, such as [sgd, adagrad]")
    if "method" in defaults:
        every_method = tuple(sorted({method for methods in METHODS.values() for method in methods}))
        defaults["method"] = choose("defaults.method", defaults["method"], every_method)
    for key in defaults.keys() - {"method"}:
        try:
            resolve_options("sgd", {key: defaults[key]})
        except OptionError as error:
            raise OptionError(f"defaults.{error.key}", error.problem) from None
    specs: dict[str, OptimizerSpec] = {}
    for index, entry in enumerate(entries):
        spec = _optimizer(f"optimizers.{index}", entry, defaults)
        if specs.setdefault(spec.name.lower(), spec) is not spec:
            raise OptionError(f"optimizers.{index}", f"duplicate name {spec.name!r}; give each optimizer its own name")
    return list(specs.values())


def _optimizer(place: str, entry: Any, defaults: dict[str, Any]) -> OptimizerSpec:
    if not isinstance(entry, dict):
        entry = {"preconditioner": choose(place, entry, PRECONDITIONERS)}
    given = _mapping(place, entry, OptimizerSpec.__struct_fields__)
    name = _text(f"{place}.name", given["name"]) if "name" in given else None
    if "target" in given:
        if "preconditioner" in given:
            raise OptionError(place, "has both a preconditioner and a target; keep one")
        target = _import_path(f"{place}.target", given["target"])
        period = _at_least_one(f"{place}.period", given["period"]) if "period" in given else None
        options = _keywords(f"{place}.options", given.get("options", {}))
        return OptimizerSpec(name or re.split("[.:]", target)[-1], target=target, options=options, period=period)
    if "period" in given:
        raise OptionError(f"{place}.period", "is for targets; a built-in takes options.precondition_frequency")
    key = "preconditioner" if "preconditioner" in given else "name"
    if key not in given:
        raise OptionError(place, "needs a preconditioner or a target")
    preconditioner = choose(f"{place}.{key}", given[key], PRECONDITIONERS)
    own = _mapping(f"{place}.options", given.get("options"), OPTION_NAMES)
    options = {k: v for k, v in defaults.items() if k != "method" or v in METHODS[preconditioner]} | own
    try:
        resolved = resolve_options(preconditioner, options)
    except OptionError as error:
        holder = f"{place}.options" if error.key.partition(".")[0] in own else "defaults"
        raise OptionError(f"{holder}.{error.key}", error.problem) from None
    quoted = [key for key, value in options.items() if isinstance(value, str) and key != "grafting"]
    options |= {key: getattr(resolved, key) for key in quoted}
    return OptimizerSpec(name or preconditioner, preconditioner=preconditioner, options=options)
