"""Detection and saving of initial weights that a program modified or built in memory."""

import re
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from grpo_ext.models.loading import load_model
from grpo_ext.runs import disk

_WRAPPER_NAMES = re.compile(r"\.(token_adapter\.)?base_layer|\.original_module")  # added by PEFT's layer wrappers
_CANDIDATE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # a model may have been loaded in another dtype


def get_base_weights(model: PreTrainedModel) -> dict[str, Tensor]:
    """Return `model`'s weights, excluding any adapter's, under the names that they have without an adapter."""
    with torch.device("meta"):
        names = type(model)(deepcopy(model.config)).state_dict().keys()
    weights = {_WRAPPER_NAMES.sub("", name): tensor for name, tensor in model.state_dict().items()}
    return {name: tensor for name, tensor in weights.items() if name in names}


def has_stored_weights(model: PreTrainedModel, name: str, **options: Any) -> bool:
    """Return whether the directory or cached Hub id `name` holds `model`'s weights.

    `options` are passed to `from_pretrained`.
    """
    try:
        stored = load_model(name, type(model), dtype="auto", device_map=None, local_files_only=True, **options)
    except (OSError, ValueError):
        return False
    weights = get_base_weights(model)
    return all(
        key in weights
        and any(torch.equal(weights[key].cpu().float(), tensor.to(dtype).float()) for dtype in _CANDIDATE_DTYPES)
        for key, tensor in stored.state_dict().items()
    )


def save_base_weights(model: PreTrainedModel, tokenizer: Any, directory: Path) -> None:
    disk.remove_path(directory)
    with disk.write_atomically(directory) as temporary_path:
        model.save_pretrained(temporary_path, state_dict=get_base_weights(model))
        tokenizer.save_pretrained(temporary_path)
