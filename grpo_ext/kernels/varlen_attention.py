"""Attention over a packed row in one variable-length FlashAttention call.

Each segment's keys are gathered: those of its context, such as its prompt, and then its own. FlashAttention aligns the
causal mask at the last query and the last key, so a segment attends to its full context.

The operators below are those that `torch.nn.attention.varlen.varlen_attn` calls. That function would save the gathered
keys for the backward pass, which is a copy of the prompt for each completion in every layer.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from grpo_ext import hardware
from grpo_ext.kernels.architecture import has_cuda_head_sizes, list_head_shapes


def supports_varlen_attention(config: PreTrainedConfig, dtype: torch.dtype, device: torch.device) -> bool:
    return (
        hardware.has_cuda_kernels(device)
        and dtype == torch.bfloat16
        and has_cuda_head_sizes(config)
        and all(head_dim % 8 == 0 for _, head_dim in list_head_shapes(config))
        and not getattr(config.get_text_config(), "attention_dropout", 0)
    )


class VarlenLayout:
    """The `AttentionBackend` of consecutive segments of `lengths`.

    `contexts` lists, for each segment, the earlier segments that it attends to.
    """

    def __init__(self, lengths: Sequence[int], contexts: Sequence[Sequence[int]], device: torch.device) -> None:
        segments = torch.arange(sum(lengths)).split(list(lengths))
        visible = [[*context, index] for index, context in enumerate(contexts)]
        key_lengths = [sum(lengths[index] for index in indices) for indices in visible]
        self.key_index = torch.cat([segments[index] for indices in visible for index in indices]).to(device)
        self.query_offsets, self.key_offsets = (
            torch.tensor([0, *accumulate(sizes)], dtype=torch.int32).to(device) for sizes in (lengths, key_lengths)
        )
        # These are upper bounds, and `torch.compile` would specialize on a value of 1.
        self.max_query_length, self.max_key_length = max(*lengths, 2), max(*key_lengths, 2)

    def compute_attention(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, window: int | None, scaling: float, dropout: float
    ) -> Tensor:
        # A 4-bit layer returns its input's dtype, which can be fp32 even under autocast.
        states = (tensor.squeeze(0).transpose(0, 1).to(torch.bfloat16) for tensor in (query, key, value))
        segments = self.query_offsets, self.key_offsets, self.max_query_length, self.max_key_length
        return _attend(*states, self.key_index, *segments, window, scaling)[0][None]


def _gather_keys_and_values(key: Tensor, value: Tensor, key_index: Tensor) -> list[Tensor]:
    return [tensor.contiguous().index_select(0, key_index) for tensor in (key, value)]


def _get_flash_options(window: int | None, scale: float) -> dict[str, Any]:
    return {"scale": scale, "window_size_left": window - 1 if window else -1, "window_size_right": 0}


@torch.library.custom_op("grpo_ext::attend_varlen", mutates_args=())
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_index: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    max_query_length: int,
    max_key_length: int,
    window: int | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Return the attention output, (tokens, heads, dim) like the inputs, and its log-sum-exp, (heads, tokens)."""
    output, lse, *_ = torch.ops.aten._flash_attention_forward(
        *(query.contiguous(), *_gather_keys_and_values(key, value, key_index)),
        *(query_offsets, key_offsets, max_query_length, max_key_length),
        dropout_p=0.0,
        is_causal=window is None,
        return_debug_mask=False,
        **_get_flash_options(window, scale),
    )
    return output, lse


@_attend.register_fake
def _make_fake_output(query: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.size(1), query.size(0), dtype=torch.float32)


@torch.library.custom_op("grpo_ext::attend_varlen_backward", mutates_args=())
def _compute_gathered_gradients(
    gradient: Tensor,
    output: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_index: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    max_query_length: int,
    max_key_length: int,
    window: int | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `query`, `key[key_index]` and `value[key_index]`."""
    return torch.ops.aten._flash_attention_backward(
        *(gradient.contiguous(), query.contiguous(), *_gather_keys_and_values(key, value, key_index)),
        *(output, lse, query_offsets, key_offsets, max_query_length, max_key_length),
        dropout_p=0.0,
        is_causal=window is None,
        rng_state=query.new_empty(2, dtype=torch.uint64),  # read only with dropout
        unused=query.new_empty(0),
        **_get_flash_options(window, scale),
    )


@_compute_gathered_gradients.register_fake
def _make_fake_gradients(
    gradient: Tensor, output: Tensor, lse: Tensor, query: Tensor, key: Tensor, value: Tensor, key_index: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    gathered_shape = key_index.size(0), *key.shape[1:]
    return query.new_empty(query.shape), key.new_empty(gathered_shape), value.new_empty(gathered_shape)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.mark_non_differentiable(output[1])
    ctx.scalars = inputs[6:]


def _compute_gradients(ctx: Any, gradient: Tensor, lse_gradient: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    key, key_index = saved[3], saved[5]
    query_gradient, *gathered = _compute_gathered_gradients(gradient, *saved, *ctx.scalars)
    # A shared prefix sums the gradients of up to hundreds of completions, which bf16 would round at each addition.
    sums = (key.new_zeros(key.shape, dtype=torch.float32).index_add_(0, key_index, part.float()) for part in gathered)
    return query_gradient, *(total.to(key.dtype) for total in sums), *[None] * 7


_attend.register_autograd(_compute_gradients, setup_context=_save_for_backward)
