"""The properties of a model's layers that the kernels depend on. A composite config stands for its text model."""

from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

_RECURRENT_LAYER_TYPES = ("linear_attention", "conv")
_MAX_CUDA_HEAD_DIM = 256


def get_decoder(model: nn.Module) -> Any:
    """Return the stack of text layers in `model`, which may be wrapped, and may also have a vision or audio model."""
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel)).get_decoder()


def list_recurrent_layers(config: PreTrainedConfig) -> list[int]:
    """Return the indices of the layers that keep a state of fixed size instead of keys and values."""
    layer_types = getattr(config.get_text_config(), "layer_types", None) or ()
    return [index for index, layer_type in enumerate(layer_types) if layer_type in _RECURRENT_LAYER_TYPES]


def get_state_shapes(config: PreTrainedConfig) -> dict[str, tuple[int, ...]]:
    """Return the shape of each state that one recurrent layer keeps for one row."""
    config = config.get_text_config()
    if config.model_type == "lfm2":
        return {"convolution": (config.conv_L_cache - 1, config.hidden_size)}
    heads, key_dim, value_dim = config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim
    channels = 2 * config.linear_num_key_heads * key_dim + heads * value_dim
    return {"convolution": (config.linear_conv_kernel_dim - 1, channels), "delta_rule": (heads, key_dim, value_dim)}


def get_kv_sources(config: PreTrainedConfig) -> dict[int, int]:
    """Map each attention layer to the layer that computes its keys and values, which is usually itself."""
    config, recurrent_layers = config.get_text_config(), list_recurrent_layers(config)
    sources = {index: index for index in range(config.num_hidden_layers) if index not in recurrent_layers}
    owner_count = config.num_hidden_layers - getattr(config, "num_kv_shared_layers", 0)
    for index in range(owner_count, config.num_hidden_layers):
        sources[index] = max(
            owner for owner in range(owner_count) if config.layer_types[owner] == config.layer_types[index]
        )
    return sources


def list_head_shapes(config: PreTrainedConfig) -> list[tuple[int, int]]:
    """Return the KV head count and the head size of each layer."""
    config, shapes = config.get_text_config(), []
    is_heterogeneous = getattr(config, "is_heterogeneous", False)
    for layer in config.per_layer_config if is_heterogeneous else [config] * config.num_hidden_layers:
        heads = getattr(layer, "num_attention_heads", 1)
        head_dim = getattr(layer, "head_dim", None) or layer.hidden_size // heads
        shapes.append((getattr(layer, "num_key_value_heads", None) or heads, head_dim))
    return shapes


def has_cuda_head_sizes(config: PreTrainedConfig) -> bool:
    """Return whether every head fits FlashAttention and the decode kernel. Gemma 4's global layers do not."""
    return all(head_dim <= _MAX_CUDA_HEAD_DIM for _, head_dim in list_head_shapes(config))


def count_active_experts(config: PreTrainedConfig) -> int:
    """Return how many experts each token is routed to in a layer, or 0 for a dense model."""
    config = config.get_text_config()
    return getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 0


def list_rope_parameters(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """Return the RoPE parameters of the model, or those of each of its layer types."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return [rope] if "rope_type" in rope else [entry for entry in rope.values() if isinstance(entry, dict)]


def get_static_rope_length(config: PreTrainedConfig) -> float:
    """Return the length up to which RoPE does not depend on the batch. A longer row changes it for its whole batch."""
    lengths = [float("inf")]
    for entry in list_rope_parameters(config):
        if entry["rope_type"] == "longrope":
            lengths.append(entry["original_max_position_embeddings"])
        elif entry["rope_type"] == "dynamic":
            lengths.append(config.get_text_config().max_position_embeddings)
    return min(lengths)


def supports_compilation(config: PreTrainedConfig) -> bool:
    """Return whether the layers of a packed model trace as one graph each, with no state besides their KV cache."""
    config = config.get_text_config()
    return not (list_recurrent_layers(config) or count_active_experts(config) or config.model_type == "gemma4_text")
