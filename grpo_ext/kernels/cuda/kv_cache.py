"""The paged KV cache of a CUDA device, whose decode step can be compiled and captured as a graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from grpo_ext.kernels.cuda.paged_attention import attend_paged
from grpo_ext.kernels.kv_cache import PAGE_SIZE, DecodeBatch, KVCache


class CUDAKVCache(KVCache):
    def __init__(self, config: PreTrainedConfig, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(config, dtype, device)
        self._addresses = torch.zeros(self.config.num_hidden_layers, 2, dtype=torch.long, device=device)

    def get_module_attributes(self, layers: Sequence[Any]) -> dict[nn.Module, dict[str, Any]]:
        """Give each of `layers` its cache addresses. Indexing by `layer_idx` would compile a graph for each layer."""
        pairs = [pair for pair in zip(layers, self._addresses, strict=True) if hasattr(pair[0], "self_attn")]
        return {layer.self_attn: {"cache_addresses": addresses.detach()} for layer, addresses in pairs}

    def allocate(self, page_count: int) -> None:
        super().allocate(page_count)
        addresses = [[keys.data_ptr(), values.data_ptr()] for keys, values in zip(self.keys, self.values, strict=True)]
        self._addresses.copy_(torch.tensor(addresses))

    def initialize_pages(self, page_count: int) -> None:
        """Do nothing: the kernel never loads a masked slot."""

    def set_batch(self, batch: DecodeBatch) -> None:
        self.batch = batch

    def compute_attention(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, window: int | None, scaling: float, dropout: float
    ) -> Tensor:
        # The kernel takes the cache's element type from the dtype of `key`.
        states = (tensor[:, :, 0].to(self.dtype) for tensor in (query, key, value))
        rows = self.batch.block_tables, self.batch.prefix_lengths, self.batch.positions
        return attend_paged(*states, module.cache_addresses, *rows, PAGE_SIZE, window, scaling)[:, None].to(query.dtype)
