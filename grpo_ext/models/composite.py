"""Composite checkpoints, which hold a language model together with towers for images or audio.

Prompts are text, so no pass runs a tower. The policy keeps its towers frozen, and saves them unchanged.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from grpo_ext.models.files import find_model_file

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def is_composite(config: PreTrainedConfig) -> bool:
    return config.get_text_config() is not config


def find_towers(model: Any) -> dict[str, nn.Module]:
    """Return, by name, the outermost modules of `model` whose parameters are all outside its language model.

    `model` is a transformers model, with or without an LM head. The projectors count as towers.
    """
    if not is_composite(model.config):
        return {}
    text_modules = filter(None, (model.get_decoder(), model.get_output_embeddings()))
    text_parameters = {parameter for module in text_modules for parameter in module.parameters()}
    towers: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        is_nested = name.startswith(tuple(f"{tower}." for tower in towers))
        if not is_nested and (parameters := set(module.parameters())) and parameters.isdisjoint(text_parameters):
            towers[name] = module
    return towers


def list_tower_parameters(model: Any) -> list[nn.Parameter]:
    return [parameter for tower in find_towers(model).values() for parameter in tower.parameters()]


def freeze_towers(model: Any) -> None:
    for parameter in list_tower_parameters(model):
        parameter.requires_grad_(False)


def remove_towers(model: Any) -> None:
    """Replace `model`'s towers with empty modules. The model can then no longer be saved as a complete checkpoint."""
    for name in find_towers(model):
        model.set_submodule(name, nn.Module())


def build_tower_pattern(model: Any) -> str | None:
    """Return a regular expression for the name of any module in a tower of `model`, or None if it has no towers."""
    names = "|".join(map(re.escape, find_towers(model)))
    return rf"({names})(\..*)?" if names else None


def exclude_towers(peft_config: Any, model: Any) -> Any:
    """Return `peft_config` with `model`'s towers added to its `exclude_modules`."""
    if not hasattr(peft_config, "exclude_modules") or (pattern := build_tower_pattern(model)) is None:
        return peft_config
    excluded = peft_config.exclude_modules or []
    patterns = [excluded] if isinstance(excluded, str) else [rf"(.*\.)?{re.escape(name)}" for name in sorted(excluded)]
    return replace(peft_config, exclude_modules="|".join([*patterns, pattern]))


def read_processor_files(name: str, revision: str | None, config: PreTrainedConfig) -> dict[str, bytes]:
    """Return the files that `AutoProcessor` needs besides the tokenizer's, from the directory or Hub id `name`.

    They are copied as bytes, because loading a processor needs packages for images that training does not.
    """
    if not (name and is_composite(config)):
        return {}
    paths = {file_name: find_model_file(name, file_name, revision) for file_name in _PROCESSOR_FILES}
    return {file_name: path.read_bytes() for file_name, path in paths.items() if path}


def write_processor_files(files: dict[str, bytes], directory: Path) -> None:
    """Write each of `files` into `directory`, unless a processor has already saved it there."""
    for file_name, contents in files.items():
        if not (directory / file_name).exists():
            (directory / file_name).write_bytes(contents)
