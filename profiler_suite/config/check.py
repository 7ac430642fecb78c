"""Building a `Config` from plain values, by the rules that span several keys. Every problem is an `OptionError`."""

import copy
import re
from typing import Any, cast, get_args

import msgspec

from profiler_suite.config.presets import DEFAULT_REST, PRESETS, SHARED_OPTIONS
from profiler_suite.config.schema import (
    HIDDEN,
    ITEM_BYTES,
    PYTHON_PROSE,
    SOMETHING_TO_LEARN,
    Config,
    Lora,
    MixedPrecision,
    OptimizerSpec,
    ShapeCount,
    Shard,
    Workload,
    last_name,
)
from profiler_suite.config.written import (
    MODEL_SIZES,
    TransformerSizes,
    WrittenConfig,
    WrittenEntry,
    WrittenLora,
    WrittenWorkload,
)
from profiler_suite.declared import choose, known_keys, read
from profiler_suite.errors import OptionError
from profiler_suite.live_objects import Live, unwrapped
from profiler_suite.preconditioners.options import METHODS, OPTION_NAMES, PRECONDITIONERS, resolve_options
from profiler_suite.text import encodable, shorten, suggestion

WORKLOAD_SOURCES = ("shapes", "model", "target", "huggingface", "checkpoint")
_HUGGING_FACE_KEYS = ("batch", "sequence", "checkpointing", "lora")
_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}
NAMES = (*PRECONDITIONERS, *PRESETS)


def check_config(document: Any, default_name: str, default_optimizers: list[str], to_race: bool = False) -> Config:
    """Check a config as written, and return it with every default filled in."""
    given = known_keys("", document, WrittenConfig.__struct_fields__)
    written = read(WrittenConfig, given | {"workload": _with_live_target(given.get("workload"))})
    device = written.device.lower()
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", device):
        raise OptionError("device", f"unknown device {device!r}; {suggestion(device, ('auto', 'cpu', 'cuda'))}")
    dtype = written.dtype and written.dtype.lower().removeprefix("torch.")
    config = Config(
        name=written.name or encodable(default_name.strip()),
        workload=_workload(written.workload),
        optimizers=_entries(written.optimizers or default_optimizers, written.defaults),
        device=device,
        dtype=dtype and choose("dtype", _DTYPE_ALIASES.get(dtype, dtype), tuple(ITEM_BYTES)),
        tf32=written.tf32,
        seed=written.seed,
        top_k=written.top_k,
        measure=written.measure,
        race=written.race,
        ranks=written.ranks,
        shard=cast(Shard, choose("shard", written.shard, get_args(Shard))),
    )
    config.mixed_precision = _mixed_precision(written.mixed_precision, config)
    if to_race:
        if config.ranks > 1:
            raise OptionError("ranks", "a race trains and times on one process; use --set ranks=1")
        _add_baseline(config, written.defaults)
        config.workload.text = _text_to_learn(config.workload)
    return config


def _mixed_precision(name: str | None, config: Config) -> MixedPrecision | None:
    if name is None or name.lower() in ("none", "no", "off", "false"):
        return None
    chosen = choose("mixed_precision", name, get_args(MixedPrecision))
    if config.dtype == "float64":
        raise OptionError("mixed_precision", "does not go with dtype: float64; remove one of them")
    takes_model = any(entry.receives == "model" for spec in config.optimizers for entry in spec.chain())
    if chosen == "master_weights" and takes_model:
        problem = "an optimizer with receives: model would not get the master weights; use autocast"
        raise OptionError("mixed_precision", problem)
    return cast(MixedPrecision, chosen)


def _add_baseline(config: Config, defaults: dict[str, Any]) -> None:
    """Put a race's baseline first among the optimizers, if it is a built-in or a preset that is not listed."""
    names = {spec.name.lower(): spec.name for spec in config.optimizers}
    wanted = config.race.baseline.lower()
    if wanted not in names:
        if wanted not in NAMES:
            remedy = suggestion(wanted, [*names.values(), *NAMES])
            raise OptionError("race.baseline", f"the config has no optimizer {config.race.baseline!r}; {remedy}")
        config.optimizers[:0] = _entries([wanted], defaults)
    config.race.baseline = names.get(wanted, wanted)


def _text_to_learn(workload: Workload) -> str | None:
    """Return the text that a race trains on, if any. Refuse a workload with nothing to learn."""
    if workload.model == "transformer":
        return workload.text or PYTHON_PROSE
    if workload.target:
        return None
    if workload.model:
        noise = f"{workload.model} has random labels"
    elif workload.batch:
        noise = "a huggingface workload has random tokens"
    else:
        noise = f"a {_sources(workload)[0]} workload has noise gradients"
    raise OptionError("workload", f"{noise}, so there is nothing to learn; {SOMETHING_TO_LEARN}")


def _with_live_target(workload: Any) -> Any:
    """Move a live module to `target`, whether it stands there, as `model` or as the whole workload."""
    if not isinstance(workload, dict):
        return {"target": live} if (live := _single_live(workload)) else workload
    for key in ("model", "target"):
        if live := _single_live(workload.get(key)):
            return {name: value for name, value in workload.items() if name != key} | {"target": live}
    return workload


def _single_live(value: Any) -> Live | None:
    """Return a live object as it is, and a module with its loss functions as one. Anything else gives None."""
    if isinstance(value, list | tuple) and value and all(isinstance(item, Live) for item in value):
        return Live.of(tuple(map(unwrapped, value)))
    return value if isinstance(value, Live) else None


def _sources(workload: Workload | WrittenWorkload) -> list[str]:
    return [source for source in WORKLOAD_SOURCES if getattr(workload, source) is not None]


def _workload(written: WrittenWorkload) -> Workload:
    sources = _sources(written)
    if len(sources) != 1:
        given = " and ".join(sources) or "no source"
        raise OptionError("workload", f"has {given}; give exactly one of: {', '.join(WORKLOAD_SOURCES)}")
    model = written.model and choose("workload.model", written.model, tuple(MODEL_SIZES))
    if written.text and model != "transformer":
        raise OptionError("workload.text", "only model: transformer reads it; remove it, or use that model")
    if written.huggingface:
        if (written.batch is None) != (written.sequence is None):
            given, missing = ("batch", "sequence") if written.batch else ("sequence", "batch")
            raise OptionError(f"workload.{given}", f"needs workload.{missing} too, as in batch: 4, sequence: 2048")
        fields = msgspec.structs.asdict(written)
        fields["lora"] = written.lora and _lora(written.lora)
        return Workload(**fields)
    for key in (key for key in _HUGGING_FACE_KEYS if getattr(written, key)):
        remedy = "remove it, or use such a workload"
        if model and key == "batch":
            remedy = "set workload.options.batch instead"
        elif model == "transformer" and key == "sequence":
            remedy = "set workload.options.context instead"
        raise OptionError(f"workload.{key}", f"is for a huggingface workload; {remedy}")
    if model:
        return Workload(model=model, text=written.text, options=_model_sizes(model, written.options))
    if written.target:
        return Workload(target=written.target, options=written.options)
    if written.options:
        raise OptionError("workload.options", f"a {sources[0]} workload takes no options; remove them")
    if written.shapes is None:
        return Workload(checkpoint=written.checkpoint)
    entries = [entry if isinstance(entry, dict) else {"shape": entry} for entry in written.shapes]
    return Workload(shapes=[read(ShapeCount, entry, f"workload.shapes.{n}") for n, entry in enumerate(entries)])


def _lora(written: WrittenLora) -> Lora:
    if written.modules is None:
        return Lora(written.rank)
    names = written.modules.replace(",", " ").split() if isinstance(written.modules, str) else written.modules
    if not (names and isinstance(names, list | tuple) and all(type(name) is str and name for name in names)):
        raise OptionError("workload.lora.modules", "must be all-linear, or a list of names such as [q_proj, v_proj]")
    return Lora(written.rank, list(names))


def _model_sizes(model: str, options: dict[str, Any]) -> dict[str, Any]:
    sizes = read(MODEL_SIZES[model], options, "workload.options")
    if isinstance(sizes, TransformerSizes):
        sizes.hidden = sizes.hidden or 4 * sizes.width
        if sizes.width % sizes.heads:
            raise OptionError("workload.options.width", f"must be a multiple of heads ({sizes.heads})")
    return msgspec.structs.asdict(sizes)


def _entries(entries: list[Any], written_defaults: dict[str, Any]) -> list[OptimizerSpec]:
    """Resolve the entries under `optimizers`, with the config's `defaults` merged in."""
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
