"""The paged KV cache in portable PyTorch. It is the base class of the CPU and CUDA caches, and their reference.

A row's block table lists the pages of its prefix (the prompt without its last token) and then its own pages. Its first
decoded token starts a new page, so rows share the prefix's last, partly filled page without copying it:

    slot = position                  if position < prefix_length
    slot = position + gap            otherwise, where gap = -prefix_length % PAGE_SIZE
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedConfig

from grpo_ext.kernels.architecture import get_kv_sources, list_head_shapes

PAGE_SIZE = 64
PADDING_PAGE = 0  # fills unused block table entries, and receives the keys of padding rows
_NO_POSITION = 2**30


def count_key_entries(config: PreTrainedConfig) -> int:
    """Return how many numbers one token's keys have in all layers. Its values have as many."""
    shapes = list_head_shapes(config)
    return sum(shapes[layer][0] * shapes[layer][1] for layer in set(get_kv_sources(config).values()))


def count_pages(token_count: int) -> int:
    return -(-token_count // PAGE_SIZE)


@dataclass
class DecodeBatch:
    """The rows of one decode step."""

    block_tables: Tensor  # (rows, pages)
    prefix_lengths: Tensor  # (rows,)
    positions: Tensor  # (rows,), of the tokens that are being decoded

    def get_write_index(self) -> tuple[Tensor, Tensor]:
        """Return the page of each row's new token, and its offset in that page."""
        slots = self.positions + -self.prefix_lengths % PAGE_SIZE
        return self.block_tables.gather(1, slots[:, None] // PAGE_SIZE)[:, 0], slots % PAGE_SIZE

    def get_visible_slots(self, window: int | None, query_positions: Tensor | None = None) -> Tensor:
        """Return a (rows, slots) mask of the cache slots that each new token attends to under a sliding `window`.

        With (rows, queries) `query_positions`, the mask is (rows, queries, slots), for the tokens at those positions.
        """
        slots = torch.arange(self.block_tables.size(1) * PAGE_SIZE, device=self.positions.device)
        lengths, current = self.prefix_lengths[:, None], self.positions[:, None]
        decoded = slots - -lengths % PAGE_SIZE
        positions = torch.where(slots < lengths, slots, decoded.where(decoded >= lengths, _NO_POSITION))
        if query_positions is not None:
            positions, current = positions[:, None], query_positions[:, :, None]
        return (positions <= current) & (positions > current - (window or _NO_POSITION))


class KVCache:
    """A paged KV cache, which holds memory only between `allocate` and `release`.

    After `set_batch` it is the `AttentionBackend` of a decode step.
    """

    def __init__(self, config: PreTrainedConfig, dtype: torch.dtype, device: torch.device) -> None:
        self.config, self.dtype, self.device = config.get_text_config(), dtype, device
        self.keys: list[Tensor] = []  # for each layer: (pages, heads, PAGE_SIZE, dim), in any memory order
        self.values: list[Tensor] = []
        self._head_shapes, self._initialized_pages = list_head_shapes(config), 0

    @staticmethod
    def get_page_bytes(config: PreTrainedConfig, dtype: torch.dtype) -> int:
        return 2 * count_key_entries(config) * PAGE_SIZE * dtype.itemsize

    def get_module_attributes(self, layers: Sequence[Any]) -> dict[nn.Module, dict[str, Any]]:
        """Return the attributes that `compute_attention` needs on the attention modules of the decoder `layers`."""
        return {}

    def allocate(self, page_count: int) -> None:
        """A recurrent layer gets no pages.

        A layer that shares another's keys shares its tables, in which it stores the same entries again.
        """
        sources = get_kv_sources(self.config)
        for layer, (heads, dim) in enumerate(self._head_shapes):
            if (source := sources.get(layer, layer)) != layer:
                keys, values = self.keys[source], self.values[source]
            else:
                keys, values = self._allocate_layer((page_count if layer in sources else 0, heads, PAGE_SIZE, dim))
            self.keys.append(keys)
            self.values.append(values)

    def _allocate_layer(self, shape: tuple[int, int, int, int]) -> tuple[Tensor, Tensor]:
        keys, values = torch.empty(2, *shape, dtype=self.dtype, device=self.device)
        return keys, values

    def release(self) -> None:
        self.keys, self.values, self._initialized_pages = [], [], 0

    def initialize_pages(self, page_count: int) -> None:
        """Zero the unused pages among the first `page_count`, because a NaN would propagate even when masked.

        Later pages stay untouched, so the operating system does not commit their memory.
        """
        if page_count > self._initialized_pages:
            for table in self.keys + self.values:
                table[self._initialized_pages : page_count] = 0
            self._initialized_pages = page_count

    def store(self, layer: int, pages: Tensor, offsets: Tensor, key: Tensor, value: Tensor) -> None:
        """Write `key` and `value`, (tokens, heads, dim) each, at each token's entry of `pages` and `offsets`."""
        for table, states in ((self.keys[layer], key), (self.values[layer], value)):
            table[pages, :, offsets] = states.to(table.dtype)

    def gather(self, layer: int, block_tables: Tensor) -> list[Tensor]:
        """Return copies of the keys and the values in the pages of each row: (rows, heads, slots, dim) each."""
        return [table[block_tables].transpose(1, 2).flatten(2, 3) for table in (self.keys[layer], self.values[layer])]

    def set_batch(self, batch: DecodeBatch) -> None:
        self.batch, self._write_index = batch, batch.get_write_index()
        self._masks: dict[int | None, Tensor] = {}

    def compute_attention(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, window: int | None, scaling: float, dropout: float
    ) -> Tensor:
        """Store each row's new key and value, and attend: (rows, heads, 1, dim) each -> (rows, 1, heads, dim)."""
        if window not in self._masks:
            self._masks[window] = torch.where(self.batch.get_visible_slots(window), 0.0, -torch.inf)[:, None]
        self.store(module.layer_idx, *self._write_index, key.squeeze(2), value.squeeze(2))
        output = self._attend_to_cache(module.layer_idx, query, self._masks[window], scaling)
        return output.reshape(len(query), 1, query.size(1), query.size(3)).to(query.dtype)

    def _attend_to_cache(self, layer: int, query: Tensor, mask: Tensor, scaling: float) -> Tensor:
        keys, values = self.gather(layer, self.batch.block_tables)
        # Query heads that share a KV head move to the token axis, so the cache is read once for all of them.
        query = query.reshape(len(query), keys.size(1), -1, query.size(3)).to(self.dtype)
        return scaled_dot_product_attention(query, keys, values, mask[:, None].to(query.dtype), scale=scaling)
