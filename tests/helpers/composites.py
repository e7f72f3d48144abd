"""Tiny composite checkpoints as they are published: with tied embeddings, every tower and the processor's files."""

import json

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from helpers.tiny import FAMILY_ARCHITECTURES, build_config, build_tokenizer

PROCESSOR_FILES = {"preprocessor_config.json": {"size": 8}, "processor_config.json": {"image_seq_length": 4}}
COMPOSITE_TYPES = [model_type for model_type, settings in FAMILY_ARCHITECTURES.values() if "text_config" in settings]
_AUDIO_CONFIG = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}


def save_composite(model_type, directory):
    settings = build_config(f"{model_type}_composite", tie_word_embeddings=True).to_dict()
    settings |= {"tie_word_embeddings": True} | ({"audio_config": _AUDIO_CONFIG} if model_type == "gemma4" else {})
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(AutoConfig.for_model(**settings)).save_pretrained(directory)
    build_tokenizer().save_pretrained(directory)
    for name, processor_settings in PROCESSOR_FILES.items():
        (directory / name).write_text(json.dumps(processor_settings))
    return str(directory)
