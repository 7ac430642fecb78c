"""From a config's workload to its parameters and gradients."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from profiler_suite.config.schema import ITEM_BYTES, Config, ShapeCount
from profiler_suite.errors import ConfigError
from profiler_suite.results.analysis import Parameter
from profiler_suite.workloads import huggingface
from profiler_suite.workloads.checkpoint import describe_checkpoint
from profiler_suite.workloads.corpus import Corpus
from profiler_suite.workloads.description import Description
from profiler_suite.workloads.models import Transformer, build_model
from profiler_suite.workloads.modules import describe_module, dtype_name, materialize, trainable
from profiler_suite.workloads.roles import Named
from profiler_suite.workloads.task import build_task, call_task
from profiler_suite.workloads.workload import ModelGradients, RandomGradients, Workload

WEIGHT_SCALE = 0.02


def describe(config: Config, device: torch.device) -> Description:
    """The trainable parameters. Only a `target` can allocate anything here."""
    source, dtype = config.workload, config.dtype or "float32"
    if source.shapes is not None:
        found = Description([_bare(index, entry, dtype) for index, entry in enumerate(source.shapes)], "shapes")
    elif source.checkpoint is not None:
        found = describe_checkpoint(Path(source.checkpoint), dtype)
    elif source.huggingface is not None:
        found = huggingface.describe_architecture(source.huggingface, source.options, dtype)
    elif source.model is not None:
        corpus = Corpus(source.text, source.options, torch.device("cpu")) if source.text else None
        found = Description(describe_module(_model_on_meta(source.model, source.options, corpus)), "modules")
        if corpus:
            found.text, found.notes = corpus.facts(), corpus.notes()
        found.use_dtype(dtype, own=())
    else:
        found = _describe_target(config, device)
    if not found.parameters:
        raise ConfigError(" ".join(["workload: it has no trainable parameters; give it at least one.", *found.notes]))
    return found


def _model_on_meta(name: str, options: dict[str, Any], corpus: Corpus | None) -> nn.Module:
    with torch.device("meta"):
        return build_model(name, corpus.sizes if corpus else options)


def bare_module(config: Config, device: torch.device) -> nn.Module:
    """For its layers and names. Only a `target` can allocate anything here."""
    source = config.workload
    if source.huggingface is not None:
        return huggingface.build_on_meta(source.huggingface, source.options)[0]
    if source.model is not None:
        corpus = Corpus(source.text, source.options, torch.device("cpu")) if source.text else None
        return _model_on_meta(source.model, source.options, corpus)
    return call_task(config, device)[0]


def _bare(index: int, entry: ShapeCount, dtype: str) -> Parameter:
    named = Named(f"shapes.{index}", entry.shape)
    return Parameter(
        name=named.name,
        shape=entry.shape,
        count=entry.count,
        dtype=dtype,
        role="hidden" if named.is_matrix else "other",
        is_stack=named.is_stack,
    )


def _describe_target(config: Config, device: torch.device) -> Description:
    module = call_task(config, device)[0]
    found = Description(describe_module(module), "modules")
    for parameter in found.parameters:
        if parameter.dtype not in ITEM_BYTES and not config.dtype:
            raise ConfigError(
                f"workload.target: {parameter.name} is {parameter.dtype}; use one of: {', '.join(ITEM_BYTES)}"
            )
    if config.dtype:
        found.use_dtype(config.dtype, own=map(dtype_name, trainable(module).values()))
    return found


def build_workload(
    config: Config, parameters: list[Parameter], device: torch.device, with_module: bool = False
) -> Workload:
    """`with_module` asks for the module even where only its parameters' shapes are needed otherwise."""
    source, generator = config.workload, torch.Generator(device).manual_seed(config.seed)
    torch.manual_seed(config.seed)
    module = None
    if source.model is not None:
        corpus = Corpus(source.text, source.options, device) if source.text else None
        model = build_model(source.model, corpus.sizes if corpus else source.options)
        model.to(device, getattr(torch, config.dtype or "float32"))
        if corpus and isinstance(model, Transformer):
            return _on_text(model, corpus, generator)
        return ModelGradients(trainable(model), model, lambda: model(generator))
    if source.target is not None:
        module, loss, validation_loss = build_task(config, device)
        named = trainable(module)
        if not any(param.is_meta for param in named.values()):
            if loss is None:
                return RandomGradients(named, module, generator)
            return ModelGradients(named, module, loss, validation_loss)
    elif source.huggingface is not None and with_module:
        module = bare_module(config, device)
    return noise_workload(parameters, device, config.seed, module)


def noise_workload(parameters: list[Parameter], device: torch.device, seed: int, module: nn.Module | None) -> Workload:
    generator = torch.Generator("cpu" if device.type == "meta" else device).manual_seed(seed)

    def fresh(parameter: Parameter) -> Tensor:
        values = torch.empty(parameter.shape, dtype=getattr(torch, parameter.dtype), device=device)
        return nn.Parameter(values.normal_(std=WEIGHT_SCALE, generator=generator))

    named = {name: fresh(parameter) for parameter in parameters for name in parameter.tensor_names()}
    if module is not None:
        materialize(module, named)
    return RandomGradients(named, module, generator)


def _on_text(model: Transformer, corpus: Corpus, generator: torch.Generator) -> Workload:
    model.scale_embeddings_to_width()

    def validation_loss() -> float:
        batches = corpus.held_out()
        return sum(len(batch) * model.loss_on(batch).item() for batch in batches) / sum(map(len, batches))

    return ModelGradients(trainable(model), model, lambda: model.loss_on(corpus.batch(generator)), validation_loss)
