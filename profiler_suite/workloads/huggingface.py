"""A Hugging Face architecture on the meta device. Only its config is fetched."""

from typing import Any

import torch

from profiler_suite.errors import ConfigError
from profiler_suite.text import one_line, suggestion


def build_on_meta(name: str, options: dict[str, Any]) -> torch.nn.Module:
    try:
        import transformers
    except ImportError:
        raise ConfigError("workload.huggingface needs the transformers package; pip install transformers") from None
    transformers.logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        for key, value in options.items():
            if not hasattr(config, key):
                raise ConfigError(
                    f"workload.options.{key}: {name} has no such key; {suggestion(key, config.to_dict())}"
                )
            setattr(config, key, value)
        architecture = getattr(transformers, next(iter(config.architectures or ()), ""), None)
        with torch.device("meta"):
            model = architecture(config) if architecture else transformers.AutoModel.from_config(config)
        model.tie_weights()
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"workload.huggingface: cannot load {name!r} ({one_line(error)}); "
            "check the name, or give the path of its config.json"
        ) from None
    assert isinstance(model, torch.nn.Module)
    return model
