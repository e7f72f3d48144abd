"""Loading a model with deferred parameters, so that no process holds all of its weights."""

import json
import logging
from collections import defaultdict
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from accelerate.utils import parse_flag_from_env
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from grpo_ext.models.deferred import defer_parameter, replace_parameters
from grpo_ext.models.files import find_model_file
from grpo_ext.models.loading import load_model

logger = logging.getLogger(__name__)

# Other options of `from_pretrained` can change which files it reads, or what it does with their tensors.
_SUPPORTED_OPTIONS = {"dtype", "revision", "trust_remote_code", "attn_implementation", "device_map", "config"}


class _StoredTensor(NamedTuple):
    path: Path
    key: str
    pattern: str | None  # the source pattern of the converter that takes it, such as one that stacks experts


def find_deferral_obstacle(config: PreTrainedConfig, options: dict[str, Any], peft_config: Any = None) -> str | None:
    """Return why the model of `config` cannot be deferred with `options` and `peft_config`, or None if it can."""
    if unsupported := options.keys() - _SUPPORTED_OPTIONS:
        return f"model_init_kwargs.{min(unsupported)} is set"
    if parse_flag_from_env("USE_HUB_KERNELS"):
        return "USE_HUB_KERNELS is set"
    if getattr(config, "quantization_config", None):
        return "its weights are stored quantized"
    is_plain_lora = (
        getattr(peft_config, "init_lora_weights", None) in (True, False, "gaussian")
        and peft_config.peft_type == "LORA"
        and not (peft_config.use_dora or peft_config.modules_to_save or peft_config.trainable_token_indices)
    )
    return None if peft_config is None or is_plain_lora else "its adapter is initialized from the base weights"


def log_full_load(name: str, reason: str) -> None:
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        logger.info("note: each process loads all of %s before sharding it, because %s.", name, reason)


def load_deferred_model(
    name: str, architecture: Any = None, peft_config: Any = None, **options: Any
) -> PreTrainedModel:
    """Return what `load_model` does, with deferred parameters if the checkpoint and the later `peft_config` allow."""
    revision = options.get("revision")
    config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=options.get("trust_remote_code"))
    obstacle, paths = find_deferral_obstacle(config, options, peft_config), _list_weight_files(name, revision)
    if paths and not obstacle:
        model = load_model(name, architecture, **options | {"device_map": "meta", "use_kernels": False})
        if _attach_readers(model, paths):
            return model
    log_full_load(name, obstacle or "its files do not store each weight as separate safetensors")
    return load_model(name, architecture, **options)


def _list_weight_files(name: str, revision: str | None) -> list[Path]:
    """Return the absolute paths of the safetensors files of `name`, or an empty list if it has none."""
    if path := find_model_file(name, SAFE_WEIGHTS_NAME, revision):
        return [path.absolute()]
    if not (index_path := find_model_file(name, SAFE_WEIGHTS_INDEX_NAME, revision)):
        return []
    # On the Hub, `load_model` downloads these files next to their index.
    file_names = set(json.loads(index_path.read_bytes())["weight_map"].values())
    return [index_path.absolute().with_name(file_name) for file_name in sorted(file_names)]


def _attach_readers(model: PreTrainedModel, paths: list[Path]) -> bool:
    """Defer the parameters of the meta `model`, and load its buffers. Return False if a tensor is not in `paths`."""
    transforms, tensors = get_model_conversion_mapping(model), model.state_dict(keep_vars=True)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    path_by_key = {key: path for path in paths for key in safe_open(path, "pt").keys()}  # noqa: SIM118
    sources = defaultdict(list)
    for key in sorted(path_by_key, key=dot_natural_key):  # the order in which experts are stacked
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, tensors)
        if name not in tensors:
            name, pattern = key, None
        sources[name].append(_StoredTensor(path_by_key[key], key, pattern))
    converter_by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    def read_tensor(name: str) -> Tensor:
        """Map the files anew, so that the pages that were read are released together with the result."""
        files = {path: safe_open(path, "pt") for path in {source.path for source in sources[name]}}
        path, key, pattern = sources[name][0]
        if pattern is None:
            return files[path].get_slice(key)[...]
        converter = deepcopy(converter_by_pattern[pattern])
        for path, key, pattern in sources[name]:
            converter.add_tensor(name, key, pattern, partial(files[path].get_tensor, key))
        result = converter.convert(name, model=model, config=model.config)[name]
        return result[0] if isinstance(result, list) else result

    readers = {tensor: partial(read_tensor, name) for name, tensor in tensors.items() if name in sources}
    if not readers.keys() >= set(tensors.values()):  # a converter splits one stored tensor into several
        return False
    replace_parameters(model, lambda parameter: defer_parameter(parameter, readers[parameter]))
    with torch.random.fork_rng(devices=[]), init_empty_weights(include_buffers=False):
        computed_buffers = dict(type(model)(deepcopy(model.config)).named_buffers(remove_duplicate=False))
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        module_name, _, attribute = name.rpartition(".")
        value = readers[buffer]() if buffer in readers else computed_buffers[name]
        setattr(model.get_submodule(module_name), attribute, value.to(buffer.dtype, copy=True))
    return True
