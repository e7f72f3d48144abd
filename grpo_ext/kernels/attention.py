"""An attention function that delegates to the `AttentionBackend` in the model's `layout` keyword argument.

This module also defines the architectures for which a packed forward pass is exact.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
import transformers
from packaging.version import Version
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from grpo_ext.kernels.architecture import get_decoder, list_rope_parameters
from grpo_ext.kernels.recurrence import use_recurrence_backend

# Each type is tested against its padded forward pass and `generate`. Every other architecture uses padded batches.
PACKED_MODEL_TYPES = (
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "gemma3_text", "gemma4_text", "smollm3"),
    *("olmo3", "phi3", "granite", "ministral3", "lfm2"),
    *("qwen3_5", "gemma3", "gemma4", "mistral3"),  # composite models, whose text model must be of a type above
)
# LongRoPE has two settings, and rows that need different ones never share a batch. Other types vary with the batch.
_PACKED_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional", "longrope")
# cuDNN is excluded because it builds a graph for each new shape, and nearly every packed batch has a new shape.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.OVERRIDEABLE]
_ATTENTION_IMPLEMENTATION_NAME = "grpo_ext_layout"


class AttentionBackend(Protocol):
    """Computes attention with its own mask, because transformers builds none for a custom attention function."""

    def compute_attention(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, window: int | None, scaling: float, dropout: float
    ) -> Tensor:
        """Attend over `query`, `key` and `value`: (batch, heads, tokens, dim) each -> (batch, tokens, heads, dim)."""


def supports_packing(config: PreTrainedConfig) -> bool:
    """Return whether a packed forward pass equals the padded one for the model that `config` describes."""
    text_config = config.get_text_config()
    return (
        {config.model_type, text_config.model_type} <= set(PACKED_MODEL_TYPES)
        and all(entry["rope_type"] in _PACKED_ROPE_TYPES for entry in list_rope_parameters(config))
        and not getattr(text_config, "attn_logit_softcapping", None)
        and getattr(text_config, "use_bidirectional_attention", None) in (None, False, "vision")
        # Earlier versions of LFM2 pass no keyword arguments to their convolution.
        and (config.model_type != "lfm2" or Version(transformers.__version__) >= Version("5.24"))
    )


@contextmanager
def use_attention_backend(model: PreTrainedModel) -> Iterator[None]:
    """Make `model` take an `AttentionBackend` as `layout`, and a `RecurrenceBackend` as `recurrence`, in this context.

    Run backward passes inside the context too, because activation checkpointing recomputes attention.
    """
    decoder = get_decoder(model)
    original_implementation = decoder.config._attn_implementation
    decoder.set_attn_implementation(_ATTENTION_IMPLEMENTATION_NAME)
    try:
        with sdpa_kernel(_SDPA_BACKENDS), use_recurrence_backend(decoder):
            yield
    finally:
        decoder.set_attn_implementation(original_implementation)


def make_additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert the boolean mask `visible` once. Otherwise every layer would convert it and save its own copy."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _dispatch_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: AttentionBackend,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    # Under autocast, rotary embeddings promote queries and keys to fp32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    return layout.compute_attention(module, query, key, value, sliding_window, scaling, dropout), None


AttentionInterface.register(_ATTENTION_IMPLEMENTATION_NAME, _dispatch_attention)
