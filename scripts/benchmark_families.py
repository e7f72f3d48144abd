"""A few layers of one public model of each family, for the CPU workloads with random weights."""

from typing import Any

from transformers import AutoConfig

_FIELDS = "hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim"
_LONG_ROPE = {"rope_type": "longrope", "factor": 32.0, "short_factor": [1.0] * 48, "long_factor": [4.0] * 48}
# The model type, `_FIELDS`, the full model's layer count and vocabulary size, and the settings of the reduced model.
_FAMILIES: dict[str, tuple[str, tuple[int, ...], int, int, dict[str, Any]]] = {
    "qwen3_5": (  # Qwen3.5-0.8B
        *("qwen3_5_text", (1024, 3584, 8, 2, 256), 24, 248320),
        {"num_hidden_layers": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 16},
    ),
    "qwen3_moe": (  # Qwen3-30B-A3B, which has 128 experts
        *("qwen3_moe", (2048, 6144, 32, 4, 128), 48, 151936),
        {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "tie_word_embeddings": False},
    ),
    "olmo3": ("olmo3", (4096, 11008, 32, 32, 128), 32, 100278, {"tie_word_embeddings": False}),  # Olmo-3-7B
    "phi3": (  # Phi-4-mini
        *("phi3", (3072, 8192, 24, 8, 128), 32, 200064),
        {"partial_rotary_factor": 0.75, "rope_parameters": _LONG_ROPE, "max_position_embeddings": 131072},
    ),
    "granite": (  # Granite-3.3-2B
        *("granite", (2048, 8192, 32, 8, 64), 40, 49159),
        {"logits_scaling": 8.0, "residual_multiplier": 0.22, "attention_multiplier": 1 / 64},
    ),
    "ministral3": ("ministral3", (3072, 9216, 32, 8, 128), 26, 131072, {}),  # Ministral-3-3B
    "lfm2": (  # LFM2-350M
        *("lfm2", (1024, 6656, 16, 8, 64), 16, 65536),
        {"num_hidden_layers": 3, "layer_types": ["conv", "conv", "full_attention"]},
    ),
    "gemma3": ("gemma3_text", (2560, 10240, 8, 4, 256), 34, 262208, {"sliding_window": 1024}),  # Gemma-3-4B
    "gemma4": (  # Gemma-4-E2B
        *("gemma4_text", (1536, 6144, 8, 1, 256), 35, 262144),
        {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}
        | {"use_double_wide_mlp": True, "final_logit_softcapping": 30.0},
    ),
}
FAMILY_NAMES = tuple(_FAMILIES)


def build_family_config(name: str) -> Any:
    """The vocabulary shrinks with the layer count, so that the LM head keeps its fraction of the arithmetic."""
    model_type, sizes, full_layer_count, full_vocab_size, settings = _FAMILIES[name]
    settings = {"num_hidden_layers": 1, "tie_word_embeddings": True} | settings
    vocab_size = round(full_vocab_size * settings["num_hidden_layers"] / full_layer_count / 128) * 128
    fields = dict(zip(_FIELDS.split(), sizes, strict=True)) | {"vocab_size": vocab_size}
    if model_type == "gemma4_text":
        fields["vocab_size_per_layer_input"] = vocab_size
    return AutoConfig.for_model(model_type, **fields, **settings, bos_token_id=None, eos_token_id=0, pad_token_id=0)
