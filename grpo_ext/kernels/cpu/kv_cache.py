"""Paged attention on a CPU, which reads the pages in place and skips padding.

Both matmuls of attention are weighted sums of rows selected from a table, which is what `embedding_bag` computes:

    the scores of a page = Σ over dimensions of  query[dimension] · keys[page, dimension, :]
    the output           = Σ over tokens of      probability[token] · values[page, token, :]
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag
from transformers import PreTrainedConfig

from grpo_ext.kernels.kv_cache import PADDING_PAGE, PAGE_SIZE, DecodeBatch, KVCache, count_key_entries


class _Bags(NamedTuple):
    """The `indices` and `offsets` arguments of `embedding_bag`."""

    indices: Tensor
    offsets: Tensor

    def compute_sums(self, table: Tensor, weights: Tensor) -> Tensor:
        return embedding_bag(self.indices, table.flatten(0, 2), self.offsets, mode="sum", per_sample_weights=weights)


def _make_bags(tables: Tensor, size: int, counts: Tensor) -> _Bags:
    """Build bags in which bag i has all `size` rows of the next `counts[i]` entries of `tables`."""
    indices = tables.int()[:, None] * size + torch.arange(size, dtype=torch.int32)
    return _Bags(indices.flatten(), ((counts.cumsum(0) - counts) * size).int())


class CPUKVCache(KVCache):
    """The CPU's KV cache. Keys are fp32 because the scores take their dtype, and bf16 is too coarse for a softmax."""

    _indexed_tables = torch.empty(0, dtype=torch.long)

    @staticmethod
    def get_page_bytes(config: PreTrainedConfig, dtype: torch.dtype) -> int:
        return count_key_entries(config) * PAGE_SIZE * (torch.float32.itemsize + dtype.itemsize)

    def _allocate_layer(self, shape: tuple[int, int, int, int]) -> tuple[Tensor, Tensor]:
        pages, heads, _, dim = shape
        return torch.empty(pages, heads, dim, PAGE_SIZE, dtype=torch.float32).mT, torch.empty(shape, dtype=self.dtype)

    def set_batch(self, batch: DecodeBatch) -> None:
        super().set_batch(batch)
        if not torch.equal(batch.block_tables, self._indexed_tables):
            self._build_index(batch.block_tables)

    def _build_index(self, block_tables: Tensor) -> None:
        """List the pages that each query head of each row reads. Padding in `block_tables` gets empty bags."""
        heads = self.config.num_attention_heads
        is_read = (block_tables != PADDING_PAGE)[:, None].expand(-1, heads, -1)
        self._read_entries = is_read.flatten().nonzero()[:, 0]
        self._query_indices = self._read_entries // block_tables.size(1)
        self._bags: dict[tuple[int, int], tuple[_Bags, _Bags]] = {}  # of keys and of values, by the layer's head shape
        for kv_heads, dim in set(self._head_shapes):
            tables = (block_tables[:, None] * kv_heads + (torch.arange(heads) * kv_heads // heads)[:, None])[is_read]
            key_bags = _make_bags(tables, dim, is_read.flatten().long())
            self._bags[kv_heads, dim] = key_bags, _make_bags(tables, PAGE_SIZE, is_read.sum(dim=2).flatten())
        self._indexed_tables = block_tables

    def _attend_to_cache(self, layer: int, query: Tensor, mask: Tensor, scaling: float) -> Tensor:
        (rows, heads, _, dim), values = query.shape, self.values[layer]
        key_bags, value_bags = self._bags[values.size(1), dim]
        queries = query.float().reshape(-1, dim).index_select(0, self._query_indices)
        scores = key_bags.compute_sums(self.keys[layer].mT, queries.view(-1))
        probabilities = torch.add(mask, scores.view(rows, heads, -1), alpha=scaling).softmax(dim=2)
        weights = probabilities.view(-1, PAGE_SIZE).index_select(0, self._read_entries)
        return value_bags.compute_sums(values, weights.view(-1).to(values.dtype))
