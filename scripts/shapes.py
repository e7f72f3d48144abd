"""The model presets' shapes, for random weights that need no download."""

from typing import Any

from transformers import AutoConfig

_FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
MODEL_SHAPES = {  # the model type, `_FIELDS`, and whether the embeddings are tied
    "smol135m": ("llama", (576, 1536, 30, 9, 3, 49152), True),
    "smol360m": ("llama", (960, 2560, 32, 15, 5, 49152), True),
    "qwen0.5b": ("qwen2", (896, 4864, 24, 14, 2, 151936), True),
    "qwen1.5b": ("qwen2", (1536, 8960, 28, 12, 2, 151936), True),
    "qwen3b": ("qwen2", (2048, 11008, 36, 16, 2, 151936), True),
    "qwen7b": ("qwen2", (3584, 18944, 28, 28, 4, 152064), False),
    "llama3b": ("llama", (3072, 8192, 28, 24, 8, 128256), True),
    "qwen32b_base": ("qwen2", (5120, 27648, 64, 40, 8, 152064), False),
    "qwen3_0.6b": ("qwen3", (1024, 3072, 28, 16, 8, 151936), True),
    "qwen3_1.7b": ("qwen3", (2048, 6144, 28, 16, 8, 151936), True),
    "qwen3_4b": ("qwen3", (2560, 9728, 36, 32, 8, 151936), True),
    "qwen3_8b": ("qwen3", (4096, 12288, 36, 32, 8, 151936), False),
    "qwen3.5_0.8b": ("qwen3_5_text", (1024, 3584, 24, 8, 2, 248320), True),
    "qwen3.5_2b": ("qwen3_5_text", (2048, 6144, 24, 8, 2, 248320), True),
    "qwen3.5_4b": ("qwen3_5_text", (2560, 9216, 32, 16, 4, 248320), True),
}
MODEL_SHAPES |= {
    "qwen3b_base": MODEL_SHAPES["qwen3b"],
    "qwen_math7b": MODEL_SHAPES["qwen7b"],
    "eurus7b": MODEL_SHAPES["qwen7b"],
}
# transformers' defaults give the other shapes: Qwen3's heads of 128, and Qwen3.5's heads and order of layers.
_OTHER_FIELDS = {f"qwen3.5_{size}": {"linear_num_value_heads": 16} for size in ("0.8b", "2b")}
_VISION_FIELDS = "depth hidden_size intermediate_size num_heads"
_VISION_SHAPES = {
    "qwen3.5_0.8b": (12, 768, 3072, 12),
    "qwen3.5_2b": (24, 1024, 4096, 16),
    "qwen3.5_4b": (24, 1024, 4096, 16),
}


def build_preset_config(preset: str) -> Any:
    """Return the config of `preset`'s language model."""
    model_type, sizes, tied = MODEL_SHAPES[preset]
    fields = dict(zip(_FIELDS.split(), sizes, strict=True)) | {"bos_token_id": None, "eos_token_id": 0}
    fields |= _OTHER_FIELDS.get(preset, {})
    return AutoConfig.for_model(model_type, **fields, tie_word_embeddings=tied, max_position_embeddings=32768)


def build_checkpoint_config(preset: str) -> Any:
    """Return the config of `preset`'s whole checkpoint, including any vision tower."""
    config = build_preset_config(preset)
    if preset not in _VISION_SHAPES:
        return config
    vision_fields = dict(zip(_VISION_FIELDS.split(), _VISION_SHAPES[preset], strict=True))
    return AutoConfig.for_model(
        "qwen3_5",
        text_config=config.to_dict(),
        vision_config=vision_fields | {"out_hidden_size": config.hidden_size},
        tie_word_embeddings=config.tie_word_embeddings,
        architectures=["Qwen3_5ForConditionalGeneration"],
    )
