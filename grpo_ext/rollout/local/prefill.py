"""Writing prefixes, and the tokens that an environment adds to a row, into the KV cache and the state cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from grpo_ext.kernels.attention import make_additive_mask
from grpo_ext.kernels.kv_cache import PADDING_PAGE, PAGE_SIZE, DecodeBatch, KVCache
from grpo_ext.kernels.packed_batch import PackedBatch, find_shared_prefix_length
from grpo_ext.kernels.segment_tree import NO_PARENT, SegmentTree
from grpo_ext.kernels.state_cache import EMPTY_SLOT, CachedSegmentTree, StateCache
from grpo_ext.kernels.varlen_attention import supports_varlen_attention
from grpo_ext.rollout.local.scheduler import Prefix, Row

_MAX_GATHERED_PAGES = 2048  # of one layer, in one pass


def prefill_cache(
    model: PreTrainedModel, cache: KVCache, states: StateCache, prefixes: Sequence[Prefix], token_budget: int
) -> None:
    """Run `prefixes` through `model` in packed passes of about `token_budget` tokens."""
    # Prefixes share pages but no states, so a recurrent model also runs one whose pages are all filled.
    prefixes = [prefix for prefix in prefixes if prefix.length > (0 if states.layers else prefix.shared_length)]
    shared_length = find_shared_prefix_length([prefix.tokens for prefix in prefixes]) if prefixes else 0
    while prefixes:
        sizes = torch.tensor([prefix.length - shared_length for prefix in prefixes])
        count = max(int((sizes.cumsum(0) <= token_budget).sum()), 1)
        backend, prefixes = _PrefillAttentionBackend(prefixes[:count], cache, states), prefixes[count:]
        model.base_model(**backend.inputs, layout=backend, use_cache=False)


class _PrefillAttentionBackend:
    """The `AttentionBackend` of a packed row of `prefixes`. It also stores their keys and values in `cache`."""

    def __init__(self, prefixes: Sequence[Prefix], cache: KVCache, states: StateCache) -> None:
        batch = PackedBatch([prefix.tokens for prefix in prefixes], [[] for _ in prefixes], cache.device)
        pairs = list(zip(prefixes, batch.prompt_segments, strict=True))
        final_segments = {prefix.state_slot: segment_indices[-1] for prefix, segment_indices in pairs}
        recurrence = CachedSegmentTree(batch.tree, states, [EMPTY_SLOT] * len(batch.lengths), final_segments)
        self.inputs, self._cache = batch.inputs | {"recurrence": recurrence}, cache
        self._backend = batch.get_attention_backend(supports_varlen_attention(cache.config, cache.dtype, cache.device))
        segments, indices = torch.arange(batch.prompt_token_count).split(batch.lengths), []
        for prefix, segment_indices in pairs:
            positions = torch.arange(prefix.shared_length, prefix.length)
            sources = torch.cat([segments[index] for index in segment_indices])[positions]
            pages = torch.tensor(prefix.pages)[positions // PAGE_SIZE]
            indices.append(torch.stack([sources, pages, positions % PAGE_SIZE]))
        self._source_indices, self._pages, self._offsets = torch.cat(indices, dim=1).to(cache.device)

    def compute_attention(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, window: int | None, scaling: float, dropout: float
    ) -> Tensor:
        keys, values = (states[0].transpose(0, 1)[self._source_indices] for states in (key, value))
        self._cache.store(module.layer_idx, self._pages, self._offsets, keys, values)
        return self._backend.compute_attention(module, query, key, value, window, scaling, dropout)


def extend_cache(
    model: PreTrainedModel, cache: KVCache, states: StateCache, rows: Sequence[Row], token_budget: int
) -> None:
    """Write the tokens that an environment has added to `rows` into their pages, in passes of about `token_budget`."""
    rows = sorted((row for row in rows if row.count_uncached_tokens()), key=lambda row: -row.count_uncached_tokens())
    while rows:
        max_pages = max(len(row.list_pages()) for row in rows)
        count = max(min(token_budget // rows[0].count_uncached_tokens(), _MAX_GATHERED_PAGES // max_pages), 1)
        backend = _ExtensionAttentionBackend(rows[:count], cache, states)
        model.base_model(**backend.inputs, layout=backend, use_cache=False)
        for row in rows[:count]:
            row.decoded_count = len(row.tokens)
        rows = rows[count:]


class _ExtensionAttentionBackend:
    """The `AttentionBackend` of one row with the uncached tokens of `rows`, which attend to copies of their pages."""

    def __init__(self, rows: Sequence[Row], cache: KVCache, states: StateCache) -> None:
        def to_tensor(values: Any) -> Tensor:
            return torch.tensor(values, device=cache.device)

        self._cache, self._masks = cache, dict[int | None, Tensor]()
        pages = [torch.tensor(row.list_pages()) for row in rows]
        tables = pad_sequence(pages, batch_first=True, padding_value=PADDING_PAGE).to(cache.device)
        lengths = to_tensor([row.prefix.length for row in rows])
        starts = lengths + to_tensor([row.decoded_count for row in rows])
        counts = to_tensor([row.count_uncached_tokens() for row in rows])
        offsets = torch.arange(max(row.count_uncached_tokens() for row in rows), device=cache.device)
        self._is_token = offsets < counts[:, None]  # (rows, queries)
        self._positions = starts[:, None] + offsets * self._is_token
        self._batch = DecodeBatch(tables, lengths, starts + counts - 1)
        self._is_written = self._batch.get_visible_slots(window=None)[:, None, :, None]
        owners, positions = self._is_token.nonzero()[:, 0], self._positions[self._is_token]
        self._write_index = DecodeBatch(tables[owners], lengths[owners], positions).get_write_index()
        tokens = [token for row in rows for token in row.tokens[row.decoded_count - 1 : -1]]
        tree = SegmentTree([row.count_uncached_tokens() for row in rows], [NO_PARENT] * len(rows), cache.device)
        slots = [row.state_slot for row in rows]
        recurrence = CachedSegmentTree(tree, states, slots, {slot: index for index, slot in enumerate(slots)})
        self.inputs = {"input_ids": to_tensor([tokens]), "position_ids": positions[None], "recurrence": recurrence}

    def compute_attention(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, window: int | None, scaling: float, dropout: float
    ) -> Tensor:
        cache, layer, (row_count, query_count) = self._cache, module.layer_idx, self._is_token.shape
        cache.store(layer, *self._write_index, key[0].transpose(0, 1), value[0].transpose(0, 1))
        # An unwritten slot may hold NaN, which a mask would not remove.
        keys, values = (
            states.to(query.dtype).where(self._is_written, 0)
            for states in cache.gather(layer, self._batch.block_tables)
        )
        if window not in self._masks:
            visible = self._batch.get_visible_slots(window, self._positions)
            self._masks[window] = make_additive_mask(visible, query.dtype)[:, None]
        queries = query.new_zeros(row_count, query_count, query.size(1), query.size(3))
        queries[self._is_token] = query[0].transpose(0, 1)
        output = sdpa_attention_forward(
            module, queries.transpose(1, 2), keys, values, self._masks[window], 0.0, scaling
        )
        return output[0][self._is_token][None]
