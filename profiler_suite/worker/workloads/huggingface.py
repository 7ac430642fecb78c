"""A Hugging Face architecture with new weights, its options, LoRA adapters and loss. Only its config is fetched."""

import contextlib
import copy
import inspect
import itertools
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from profiler_suite.config.schema import Config, Lora, Workload
from profiler_suite.errors import ConfigError
from profiler_suite.text import code, one_line, shorten, suggestion
from profiler_suite.worker.workloads.description import Description
from profiler_suite.worker.workloads.modules import describe_module, frozen_tensors

META = torch.device("meta")
MAX_LAYERS = 10_000
_LABELS = {"id2label", "label2id"}  # `num_labels` is stored as these
_PER_LAYER = re.compile(r"layers?_\w*types?$|_per_layer$|^no_rope_layers$")
_LAYER_COUNT = re.compile(r"(n|num(_hidden|_decoder)?|encoder|decoder)_layers?")


def describe_architecture(config: Config) -> Description:
    """Describe the model's tensors, with notes on where it differs from the published one."""
    derived = dict[str, Any]()
    model = build_architecture(config, META, derived)
    description = Description(describe_module(model), "modules", frozen=frozen_tensors(model))
    if derived:
        changes = [code(key if isinstance(new, list | dict) else f"{key}: {new}") for key, new in derived.items()]
        description.notes.append(
            f"Derived again from `workload.options`: {', '.join(changes)}. To keep one, set it too."
        )
    stored_dtype = getattr(model.config, "dtype", None) or getattr(model.config.get_text_config(), "dtype", None)
    description.note_own_dtypes(
        config.model_dtype or "float32", [str(stored_dtype).removeprefix("torch.")] if stored_dtype else []
    )
    if getattr(model.config, "quantization_config", None):
        description.notes.append("The model is published quantized; the figures are for its weights unpacked.")
    if not model.config.architectures:
        description.notes.append(f"Its config names no architecture, so it was built as {code(type(model).__name__)}.")
    if config.workload.lora and config.model_dtype in ("bfloat16", "float16") and not config.has_master_weights:
        description.notes.append("The LoRA adapters are float32, as peft makes them.")
    return description


def build_architecture(config: Config, device: torch.device, derived: dict[str, Any] | None = None) -> Any:
    """Build the model, ready to train. `derived` is filled with the values that changed along with the options."""
    try:
        import transformers
    except ImportError:
        raise ConfigError("workload.huggingface needs the transformers package; pip install transformers") from None
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)  # its errors come back as ours
    source = config.workload
    name = source.huggingface
    problem = f"workload.huggingface: cannot load {name!r}"
    remedy = "check the name, or give the path of its config.json"
    try:
        settings = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if source.options:
            problem = "workload.options: the model cannot be built with them"
            remedy = "set the values that go with them too"
            settings = _with_options(settings, source.options, "", {} if derived is None else derived)
        _check_layers(settings)
        with device, _default_dtype(config.model_dtype or "float32"):
            model = _model_class(transformers, settings, needs_loss=source.batch is not None)(settings)
            model.tie_weights()
            published = transformers.PretrainedConfig.get_config_dict(name)[0]
            if (published | source.options).get("tie_word_embeddings") is False and not _sub_configs(settings):
                _untie_head(model)
    except ConfigError:
        raise
    except ImportError as error:
        raise ConfigError(
            f"workload.huggingface: {name!r} needs another package ({one_line(error)}); install it"
        ) from None
    except Exception as error:
        raise ConfigError(f"{problem} ({one_line(error)}); {remedy}") from None
    if source.sequence:
        _check_sequence(model, source.sequence)
    if source.lora:
        with device:
            model = _with_lora(model, source.lora, in_float32=not config.has_master_weights)
    if source.checkpointing:
        if not model.supports_gradient_checkpointing:
            raise ConfigError(f"workload.checkpointing: {type(model).__name__} does not support it; remove it")
        # transformers 5 renames it
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    return model.train()


@contextlib.contextmanager
def _default_dtype(name: str) -> Iterator[None]:
    earlier = torch.get_default_dtype()
    torch.set_default_dtype(getattr(torch, name))
    try:
        yield
    finally:
        torch.set_default_dtype(earlier)


def _model_class(transformers: Any, settings: Any, needs_loss: bool) -> Any:
    """Return the class that the config names. With none, a model that must give a loss gets a language model's head."""
    if named := getattr(transformers, next(iter(settings.architectures or ()), ""), None):
        return named
    heads = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    for classes in (*(heads if needs_loss else ()), transformers.MODEL_MAPPING):
        if type(settings) in classes:
            mapped = classes[type(settings)]
            return mapped[0] if isinstance(mapped, tuple | list) else mapped
    raise ConfigError("workload.huggingface: its config names no architecture that transformers has; add one to it")


def _check_sequence(model: Any, sequence: int) -> None:
    if model.main_input_name != "input_ids":
        raise ConfigError(
            f"workload.batch: {type(model).__name__} takes {model.main_input_name}, not tokens; "
            "give it as a target that returns (module, loss function)"
        )
    text = model.config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None) or sequence
    is_rotary = any(getattr(text, key, None) for key in ("rope_parameters", "rope_theta"))
    if 0 < positions < sequence and not is_rotary:
        raise ConfigError(
            f"workload.sequence: the model has only {positions:,} positions; "
            "shorten it, or raise workload.options.max_position_embeddings"
        )


def _with_lora(model: Any, lora: Lora, in_float32: bool) -> Any:
    try:
        import peft
    except ImportError:
        raise ConfigError("workload.lora needs the peft package; pip install peft") from None
    matrices = [name for name, layer in model.named_modules() if getattr(getattr(layer, "weight", 0), "ndim", 0) > 1]
    choices = shorten(", ".join(dict.fromkeys(name.rpartition(".")[2] for name in matrices)), 300)
    modules = "all-linear" if lora.modules == ["all-linear"] else lora.modules
    for wanted in modules if isinstance(modules, list) else ():  # peft is silent if only some of them match
        if not any(f".{name}".endswith(f".{wanted}") for name in matrices):
            raise ConfigError(f"workload.lora.modules: the model has no {wanted!r}; use some of: {choices}")
    try:
        with warnings.catch_warnings(action="ignore"):  # about settings that it corrects by itself
            settings = peft.LoraConfig(r=lora.rank, target_modules=modules)
            return peft.get_peft_model(model, settings, autocast_adapter_dtype=in_float32).get_base_model()
    except ValueError as error:
        raise ConfigError(f"workload.lora: {one_line(error)}; set modules to some of: {choices}") from None


def loss_on_random_tokens(model: Any, source: Workload, generator: torch.Generator) -> Callable[[], Tensor]:
    """Return a function that gives the model's own loss on a new batch, with no padding."""
    assert source.batch and source.sequence
    size = (source.batch, source.sequence)
    kind = type(model).__name__
    arguments = inspect.signature(model.forward).parameters
    vocabulary = model.config.get_text_config().vocab_size
    is_classifier = kind.endswith(("SequenceClassification", "TokenClassification"))
    if is_classifier and getattr(model.config, "pad_token_id", 0) is None:
        model.config.pad_token_id = 0  # a decoder refuses to classify a batch without one

    def loss() -> Tensor:
        tokens = torch.randint(vocabulary, size, generator=generator, device=generator.device)
        inputs: dict[str, Any] = {"input_ids": tokens} | ({"use_cache": False} if "use_cache" in arguments else {})
        if "labels" in arguments:
            labels = tokens[:, 0] if kind.endswith("SequenceClassification") else tokens
            inputs["labels"] = labels % model.config.num_labels if is_classifier else labels
        elif "decoder_input_ids" in arguments:
            inputs["decoder_input_ids"] = tokens
        output: Tensor = model(**inputs)[0]  # the loss, or the last states of a model with no head
        return output.float().square().mean() if output.ndim else output

    return loss


def _untie_head(model: Any) -> None:
    """Give the head its own weights. transformers ties every T5's until it has loaded weights that differ."""
    if isinstance(head := model.get_output_embeddings(), torch.nn.Linear):
        head.weight = torch.nn.Parameter(head.weight.detach().clone())


def _check_layers(config: Any) -> None:
    """Refuse a number of layers that transformers would take for none, or would never finish building."""
    for key, value in vars(config).items():
        _check_layer_count(f"workload.huggingface: its {key}", key, value)
    for sub in _sub_configs(config).values():
        _check_layers(sub)


def _check_layer_count(place: str, key: str, value: Any) -> None:
    if _LAYER_COUNT.fullmatch(key) and type(value) is int and not 1 <= value <= MAX_LAYERS:
        raise ConfigError(f"{place} must be a whole number from 1 to {MAX_LAYERS:,}, not {value}")


def _check_option(place: str, key: str, value: Any, stored: Any) -> None:
    _check_layer_count(f"{place}:", key, value)
    if type(stored) is bool and isinstance(value, str):
        raise ConfigError(f"{place}: must be true or false, not {value!r}")
    if type(stored) is int and stored > 0 and type(value) is int and value < 0 and not key.endswith(("_id", "_index")):
        raise ConfigError(f"{place}: must not be negative; the model has {stored}")


def _with_options(config: Any, options: dict[str, Any], prefix: str, derived: dict[str, Any]) -> Any:
    """Construct the config again with the options, and add to `derived` the values that changed along with them."""
    direct, nested = _route(config, options, prefix)
    stored = config.to_dict()
    subs = _sub_configs(config)
    for key, value in direct.items():
        _check_option(f"workload.options.{prefix}{key}", key, value, stored.get(key))
    changed = {key: _with_options(subs[key], values, f"{prefix}{key}.", derived) for key, values in nested.items()}
    underived = _without_derived(type(config), stored, keep={*direct, *subs})
    if "num_labels" in direct:
        underived = {key: value for key, value in underived.items() if key not in _LABELS}
    underived |= _resized_layer_lists(config, underived, direct)
    rebuilt = _construct(type(config), underived | direct | {key: sub.to_dict() for key, sub in changed.items()})
    for key, value in direct.items():
        if key in stored and type(value) in (int, float) and getattr(rebuilt, key) != value:
            raise ConfigError(
                f"workload.options.{prefix}{key}: this model works it out from other keys, as {getattr(rebuilt, key)}; "
                "set those instead"
            )
    after = rebuilt.to_dict()
    for key in sorted(stored.keys() - direct.keys() - subs.keys() - _LABELS):
        if after.get(key) != stored[key]:
            derived[prefix + key] = after.get(key)
    return rebuilt


def _resized_layer_lists(config: Any, stored: dict[str, Any], direct: dict[str, Any]) -> dict[str, list[Any]]:
    """Cut or repeat the lists with an item for each layer, such as `layer_types`, to fit a new number of layers."""
    key = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    if type(direct.get(key)) is not int:
        return {}
    return {
        name: list(itertools.islice(itertools.cycle(items), direct[key]))
        for name, items in stored.items()
        if isinstance(items, list) and len(items) == stored.get(key) and _PER_LAYER.search(name)
    }


def _construct(config_class: Any, values: dict[str, Any]) -> Any:
    return config_class(**copy.deepcopy(values))  # constructors edit the mappings that they are given


def _sub_configs(config: Any) -> dict[str, Any]:
    return {
        key: value
        for key, value in vars(config).items()
        if hasattr(value, "to_dict") and hasattr(value, "attribute_map")
    }


def _route(config: Any, options: dict[str, Any], prefix: str) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Divide the options into those of the config itself, under the names that it stores, and of each sub-config."""
    subs = _sub_configs(config)
    direct = dict[str, Any]()
    nested = dict[str, dict[str, Any]]()
    for key, value in options.items():
        first, _, rest = key.partition(".")
        stored_name = config.attribute_map.get(key, key)
        holders = [name for name, sub in subs.items() if hasattr(sub, key)]
        if first in subs and (rest or isinstance(value, dict)):
            nested.setdefault(first, {}).update({rest: value} if rest else value)
        elif stored_name in vars(config) or (hasattr(config, key) and not holders):
            direct[stored_name] = value
        elif len(holders) == 1:
            nested.setdefault(holders[0], {})[key] = value
        elif holders:
            raise ConfigError(
                f"workload.options.{prefix}{key}: {' and '.join(holders)} each have one; "
                f"say which, as in {holders[0]}: {{{key}: {value}}}"
            )
        else:
            known = [*config.to_dict(), *config.attribute_map]
            raise ConfigError(f"workload.options.{prefix}{key}: the model has no such key; {suggestion(key, known)}")
    return direct, nested


def _without_derived(config_class: Any, stored: dict[str, Any], keep: set[str]) -> dict[str, Any]:
    """Drop the derived values of a saved config: those without which the same config is constructed."""
    values = dict(stored)
    expected = _construct(config_class, stored).to_dict()
    for key in (key for key in reversed(stored) if key not in keep):  # derived values tend to come last
        others = {name: value for name, value in values.items() if name != key}
        with contextlib.suppress(Exception):  # it is needed, whatever the constructor raises without it
            if _construct(config_class, others).to_dict() == expected:
                values = others
    return values
