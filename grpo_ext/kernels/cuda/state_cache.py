"""The recurrent states on a CUDA device, with Triton kernels that advance them in place.

The kernels read each table's address on the device, which keeps a captured graph valid when the cache is released
and allocated again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from transformers import PreTrainedConfig

from grpo_ext.kernels.state_cache import StateCache

_CHANNEL_BLOCK, _VALUE_BLOCK = 512, 32


@triton.jit
def convolution_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    table_address: tl.tensor,
    slots: tl.tensor,
    output: tl.tensor,
    channel_count: int,
    WIDTH: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
) -> None:
    """One program convolves a block of one row's channels, and shifts their last inputs by one token."""
    row, channels = tl.program_id(0), tl.program_id(1) * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)
    mask = channels < channel_count
    table = tl.load(table_address).to(tl.pointer_type(tl.float32))
    state = table + tl.load(slots + row) * (WIDTH - 1) * channel_count + channels
    newer = tl.load(x + row * channel_count + channels, mask=mask, other=0.0).to(tl.float32)
    total = newer * tl.load(weight + channels * WIDTH + WIDTH - 1, mask=mask, other=0.0).to(tl.float32)
    for age in tl.static_range(1, WIDTH):
        older = tl.load(state + (WIDTH - 1 - age) * channel_count, mask=mask, other=0.0)
        total += older * tl.load(weight + channels * WIDTH + WIDTH - 1 - age, mask=mask, other=0.0).to(tl.float32)
        tl.debug_barrier()  # another thread may load the same entry
        tl.store(state + (WIDTH - 1 - age) * channel_count, newer, mask=mask)
        newer = older
    tl.store(output + row * channel_count + channels, total, mask=mask)


@triton.jit
def delta_rule_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    gate: tl.tensor,
    beta: tl.tensor,
    table_address: tl.tensor,
    slots: tl.tensor,
    output: tl.tensor,
    scale: float,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    """One program advances a block of the columns of one row's head. `GROUP` heads share a query and a key."""
    row, head, head_count = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    keys, values = tl.arange(0, PADDED_KEY_DIM), tl.program_id(2) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    is_key, is_value, index = keys < KEY_DIM, values < VALUE_DIM, row * head_count + head
    q = tl.load(query + index // GROUP * KEY_DIM + keys, mask=is_key, other=0.0).to(tl.float32)
    k = tl.load(key + index // GROUP * KEY_DIM + keys, mask=is_key, other=0.0).to(tl.float32)
    v = tl.load(value + index * VALUE_DIM + values, mask=is_value, other=0.0).to(tl.float32)
    q, k = q * scale / tl.sqrt(tl.sum(q * q, 0) + 1e-6), k / tl.sqrt(tl.sum(k * k, 0) + 1e-6)

    table = tl.load(table_address).to(tl.pointer_type(tl.float32))
    start = (tl.load(slots + row) * head_count + head) * KEY_DIM * VALUE_DIM
    entries, mask = table + start + keys[:, None] * VALUE_DIM + values[None, :], is_key[:, None] & is_value[None, :]
    state = tl.load(entries, mask=mask, other=0.0) * tl.exp(tl.load(gate + index).to(tl.float32))
    update = tl.load(beta + index).to(tl.float32) * (v - tl.sum(state * k[:, None], 0))
    state += k[:, None] * update[None, :]
    tl.store(entries, state, mask=mask)
    tl.store(output + index * VALUE_DIM + values, tl.sum(state * q[:, None], 0), mask=is_value)


class CUDAStateCache(StateCache):
    def __init__(self, config: PreTrainedConfig, device: torch.device) -> None:
        super().__init__(config, device)
        self._addresses: dict[tuple[str, int], Tensor] = {}

    def allocate(self, slot_count: int) -> None:
        super().allocate(slot_count)
        for name, table in self.tables.items():
            self._addresses.setdefault(name, table.new_empty(1, dtype=torch.long)).fill_(table.data_ptr())

    def convolve(self, layer: int, x: Tensor, weight: Tensor) -> Tensor:
        return _step_convolution(x, weight, self._addresses["convolution", layer], self.slots)

    def apply_delta_rule(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, gate: Tensor, beta: Tensor
    ) -> Tensor:
        return _step_delta_rule(query, key, value, gate, beta, self._addresses["delta_rule", layer], self.slots)


@torch.library.custom_op("grpo_ext::step_convolution", mutates_args=())
def _step_convolution(x: Tensor, weight: Tensor, table_address: Tensor, slots: Tensor) -> Tensor:
    (rows, channels), output = x.shape, x.new_empty(x.shape)
    convolution_kernel[rows, triton.cdiv(channels, _CHANNEL_BLOCK)](
        *(x.contiguous(), weight.contiguous(), table_address, slots, output, channels),
        WIDTH=weight.size(1),
        CHANNEL_BLOCK=_CHANNEL_BLOCK,
    )
    return output


@torch.library.custom_op("grpo_ext::step_delta_rule", mutates_args=())
def _step_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, gate: Tensor, beta: Tensor, table_address: Tensor, slots: Tensor
) -> Tensor:
    (rows, heads, value_dim), (_, key_heads, key_dim), output = value.shape, key.shape, value.new_empty(value.shape)
    delta_rule_kernel[rows, heads, triton.cdiv(value_dim, _VALUE_BLOCK)](
        *(tensor.contiguous() for tensor in (query, key, value, gate, beta)),
        *(table_address, slots, output, key_dim**-0.5),
        GROUP=heads // key_heads,
        KEY_DIM=key_dim,
        PADDED_KEY_DIM=triton.next_power_of_2(key_dim),
        VALUE_DIM=value_dim,
        VALUE_BLOCK=_VALUE_BLOCK,
    )
    return output


_step_convolution.register_fake(lambda x, *others: x.new_empty(x.shape))
_step_delta_rule.register_fake(lambda query, key, value, *others: value.new_empty(value.shape))
