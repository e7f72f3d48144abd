"""Triton kernels for one decode step's attention over a paged KV cache. `kernels/kv_cache.py` defines the layout."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TARGET_PROGRAMS = 256  # a smaller batch splits each row's keys between programs, to occupy every multiprocessor
_MAX_SPLITS = 16
_MAX_TILE_BYTES = 2**14  # of keys; with the values and pipelining, this fits every Ampere GPU's shared memory
_NO_WINDOW = 2**30
LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 3, "enable_fp_fusion": True}


@triton.jit
def attention_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    cache_addresses: tl.tensor,
    block_tables: tl.tensor,
    prefix_lengths: tl.tensor,
    positions: tl.tensor,
    output: tl.tensor,
    output_lse: tl.tensor,
    query_stride: int,
    key_stride: int,
    value_stride: int,
    table_width: int,
    window: int,
    scale: float,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program handles one KV head, row and split. The `GROUP` query heads of the KV head share each load."""
    kv_head, row, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    kv_heads, split_count = tl.num_programs(0), tl.num_programs(2)
    key_cache = tl.multiple_of(tl.load(cache_addresses).to(tl.pointer_type(key.dtype.element_ty)), 16)
    value_cache = tl.multiple_of(tl.load(cache_addresses + 1).to(tl.pointer_type(key.dtype.element_ty)), 16)
    table = block_tables + row * table_width

    prefix_length, position = tl.load(prefix_lengths + row).to(tl.int32), tl.load(positions + row).to(tl.int32)
    gap = tl.cdiv(prefix_length, PAGE) * PAGE - prefix_length
    first_slot = tl.maximum(position - window + 1, 0)
    first_slot = tl.where(first_slot < prefix_length, first_slot, first_slot + gap)
    new_slot = position + gap

    members, dims = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_DIM)
    heads, is_dim = kv_head * GROUP + members, dims < DIM
    is_query = (members < GROUP)[:, None] & is_dim[None, :]
    q = tl.load(query + row * query_stride + heads[:, None] * DIM + dims[None, :], mask=is_query, other=0.0)

    # Split 0 starts its online softmax from the new token, so no program reads the slot that it writes.
    new_key = tl.load(key + row * key_stride + kv_head * DIM + dims, mask=is_dim, other=0.0)
    new_value = tl.load(value + row * value_stride + kv_head * DIM + dims, mask=is_dim, other=0.0)
    target = ((tl.load(table + new_slot // PAGE) * kv_heads + kv_head) * PAGE + new_slot % PAGE) * DIM + dims
    if split == 0:
        tl.store(key_cache + target, new_key, mask=is_dim)
        tl.store(value_cache + target, new_value, mask=is_dim)
    new_score = tl.sum(q.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale
    maximum = tl.where(split == 0, new_score, -1e30)
    denominator = tl.zeros([PADDED_GROUP], tl.float32) + tl.where(split == 0, 1.0, 0.0)
    numerator = denominator[:, None] * new_value.to(tl.float32)[None, :]

    first_tile, end_tile = first_slot // TILE, tl.cdiv(new_slot, TILE)
    tiles_per_split = tl.cdiv(end_tile - first_tile, split_count)
    first_tile += split * tiles_per_split
    for tile in range(first_tile, tl.minimum(first_tile + tiles_per_split, end_tile)):
        slots = tile * TILE + tl.arange(0, TILE)
        visible = (
            (slots >= first_slot) & (slots < new_slot) & ((slots < prefix_length) | (slots >= prefix_length + gap))
        )
        start = ((tl.load(table + tile * TILE // PAGE) * kv_heads + kv_head) * PAGE + tile * TILE % PAGE) * DIM
        offsets = tl.arange(0, TILE)[:, None] * DIM + dims[None, :]
        k = tl.load(key_cache + start + offsets, mask=visible[:, None] & is_dim[None, :], other=0.0)
        v = tl.load(value_cache + start + offsets, mask=visible[:, None] & is_dim[None, :], other=0.0)
        scores = tl.where(visible[None, :], tl.dot(q, tl.trans(k), input_precision="ieee") * scale, -float("inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_maximum[:, None]), tl.exp(maximum - new_maximum)
        denominator = denominator * decay + tl.sum(weights, 1)
        numerator = numerator * decay[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        maximum = new_maximum

    denominator = tl.maximum(denominator, 1e-30)
    index = (row * kv_heads * GROUP + heads) * split_count + split
    tl.store(output + index[:, None] * DIM + dims[None, :], numerator / denominator[:, None], mask=is_query)
    tl.store(output_lse + index, maximum + tl.log(denominator), mask=members < GROUP)


@triton.jit
def merge_kernel(
    partials: tl.tensor,
    partial_lse: tl.tensor,
    output: tl.tensor,
    split_count: int,
    MAX_SPLITS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """One program merges the splits of one row's query head, weighted by their log-sum-exp."""
    head, splits, dims = tl.program_id(0), tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED_DIM)
    index, is_split = head * split_count + splits, splits < split_count
    lse = tl.load(partial_lse + index, mask=is_split, other=-float("inf"))
    weights = tl.exp(lse - tl.max(lse, 0))
    mask = is_split[:, None] & (dims < DIM)[None, :]
    parts = tl.load(partials + index[:, None] * DIM + dims[None, :], mask=mask, other=0.0)
    tl.store(output + head * DIM + dims, tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0), mask=dims < DIM)


@torch.library.custom_op("grpo_ext::attend_paged", mutates_args=())
def attend_paged(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache_addresses: Tensor,
    block_tables: Tensor,
    prefix_lengths: Tensor,
    positions: Tensor,
    page_size: int,
    window: int | None,
    scale: float,
) -> Tensor:
    """Append `key` and `value` to the cache and attend to it: (rows, heads, dim) each -> (rows, heads, dim).

    `cache_addresses` holds the addresses of the layer's contiguous key and value tables. Reading them on the device
    keeps a captured graph valid when the cache is released and allocated again.
    """
    (rows, heads, dim), kv_heads = query.shape, key.size(1)
    query, key, value = (tensor if tensor[0].is_contiguous() else tensor.contiguous() for tensor in (query, key, value))
    split_count = min(max(_TARGET_PROGRAMS // (rows * kv_heads), 1), _MAX_SPLITS)
    padded_dim, group = max(triton.next_power_of_2(dim), 16), heads // kv_heads
    output, lse = query.new_empty(query.shape), query.new_empty(rows, heads, split_count, dtype=torch.float32)
    partials = output if split_count == 1 else lse.new_empty(*lse.shape, dim)
    attention_kernel[kv_heads, rows, split_count](
        *(query, key, value, cache_addresses, block_tables, prefix_lengths, positions, partials, lse),
        *(query.stride(0), key.stride(0), value.stride(0), block_tables.stride(0), window or _NO_WINDOW, scale),
        GROUP=group,
        PADDED_GROUP=max(triton.next_power_of_2(group), 16),
        DIM=dim,
        PADDED_DIM=padded_dim,
        PAGE=page_size,
        TILE=min(max(_MAX_TILE_BYTES // (padded_dim * key.itemsize), 16), page_size),
        **LAUNCH_OPTIONS,
    )
    if split_count > 1:
        sizes = split_count, _MAX_SPLITS, dim, padded_dim
        merge_kernel[rows * heads,](partials, lse, output, *sizes, **LAUNCH_OPTIONS | {"num_warps": 1})
    return output


@attend_paged.register_fake
def _make_fake_output(query: Tensor, *others: object) -> Tensor:
    return query.new_empty(query.shape)
