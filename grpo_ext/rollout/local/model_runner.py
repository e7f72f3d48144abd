"""The decode step, and its CUDA graphs."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from grpo_ext.kernels.compilation import call_compiled_layer, get_decoder_layers
from grpo_ext.kernels.kv_cache import PADDING_PAGE, DecodeBatch, KVCache
from grpo_ext.kernels.patching import set_attributes
from grpo_ext.kernels.state_cache import StateCache
from grpo_ext.rollout.local.scheduler import Row
from grpo_ext.rollout.local.token_sampler import TokenSampler

# Each size has its own graph. Below 64 rows a step costs about the same at any size.
_BATCH_BUCKETS = (8, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
MAX_GRAPH_ROWS = _BATCH_BUCKETS[-1]
_MIN_TABLE_WIDTH = 32


@dataclass
class DecodeState(DecodeBatch):
    """Everything that decode steps read and write between two host synchronizations."""

    tokens: Tensor  # (rows,), the inputs of the next step
    state_slots: Tensor  # (rows,)
    step: Tensor  # (1,), the index into the three tensors below
    uniforms: Tensor  # (steps, rows)
    ids: Tensor  # (steps, rows)
    logps: Tensor  # (steps, rows)

    @classmethod
    def from_rows(cls, rows: Sequence[Row], batch_size: int, table_width: int, step_count: int) -> Self:
        """Build the state on the CPU. Entries from `len(rows)` to `batch_size` are padding rows."""
        tables = np.full((batch_size, table_width), PADDING_PAGE, dtype=np.int64)
        scalars = np.zeros((4, batch_size), dtype=np.int64)
        uniforms = np.ones((step_count, batch_size), dtype=np.float32)
        for index, row in enumerate(rows):
            pages, length = row.list_pages(), row.prefix.length
            tables[index, : len(pages)] = pages
            token = (row.tokens or row.prefix.tokens)[-1]
            scalars[:, index] = length, length + row.decoded_count, token, row.state_slot
            upcoming = row.uniforms[len(row.ids) : len(row.ids) + step_count]
            uniforms[: len(upcoming), index] = upcoming
        outputs = np.zeros(uniforms.shape, dtype=np.int64), np.zeros_like(uniforms)
        return cls(*map(torch.from_numpy, (tables, *scalars, np.zeros(1, dtype=np.int64), uniforms, *outputs)))

    def to(self, device: torch.device) -> Self:
        return type(self)(*(tensor.to(device) for tensor in vars(self).values()))

    def copy_from(self, source: Self) -> None:
        for name, tensor in vars(self).items():
            tensor.copy_(getattr(source, name), non_blocking=True)


class ModelRunner(nn.Module):
    """Decodes the scheduler's rows. It is a module so that forward hooks, which handle signals, run between replays."""

    def __init__(
        self, model: PreTrainedModel, cache: KVCache, states: StateCache, compile_layers: bool, cuda_graphs: bool
    ) -> None:
        super().__init__()
        self.model, self.cache, self.states, self.cuda_graphs = model, cache, states, cuda_graphs
        layers = get_decoder_layers(model)
        self._attributes = cache.get_module_attributes(layers)
        if compile_layers:
            self._attributes |= {layer: {"forward": partial(call_compiled_layer, layer)} for layer in layers}
        self._graphs: dict[tuple[Any, ...], tuple[torch.cuda.CUDAGraph, DecodeState]] = {}
        if cuda_graphs:
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(cache.device)

    def forward(
        self, rows: Sequence[Row], step_count: int, sync_interval: int, token_sampler: TokenSampler
    ) -> tuple[list[list[int]], list[list[float]]]:
        """Return the next `step_count` tokens of each of `rows`, and their log-probs."""
        width = max(len(row.list_pages()) for row in rows)
        if self.cuda_graphs:
            batch_size = next(size for size in _BATCH_BUCKETS if size >= len(rows))
            width = max(1 << (width - 1).bit_length(), _MIN_TABLE_WIDTH)
            state = DecodeState.from_rows(rows, batch_size, width, sync_interval)
            state = self._replay_steps(state, step_count, token_sampler)
        else:
            state = DecodeState.from_rows(rows, len(rows), width, step_count).to(self.cache.device)
            for _ in range(step_count):
                self.run_step(state, token_sampler)
        return state.ids[:step_count, : len(rows)].T.tolist(), state.logps[:step_count, : len(rows)].T.tolist()

    def run_step(self, state: DecodeState, token_sampler: TokenSampler) -> None:
        """Decode one token for each row, updating `state` in place. On CUDA nothing is read back to the host."""
        self.cache.set_batch(state)
        self.states.set_slots(state.state_slots)
        inputs = {"input_ids": state.tokens[:, None], "position_ids": state.positions[:, None]}
        with set_attributes(self._attributes):
            logits = self.model(**inputs, layout=self.cache, recurrence=self.states, use_cache=False).logits[:, 0]
        tokens, logps = token_sampler(logits, state.uniforms.index_select(0, state.step)[0])
        state.ids.index_copy_(0, state.step, tokens[None])
        state.logps.index_copy_(0, state.step, logps[None])
        state.tokens.copy_(tokens)
        state.positions.add_(1)
        state.step.add_(1)

    def _replay_steps(self, host_state: DecodeState, step_count: int, token_sampler: TokenSampler) -> DecodeState:
        key = *host_state.block_tables.shape, token_sampler.settings
        if key in self._graphs:
            graph, state = self._graphs[key]
            state.copy_from(host_state)
        else:
            graph, state = torch.cuda.CUDAGraph(), host_state.to(self.cache.device)
            self.run_step(state, token_sampler)  # compiles the kernels, which a capture does not allow
            step_count -= 1
            # Other threads, such as NCCL's watchdog, may call CUDA during the capture.
            with _disable_gc(), torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                self.run_step(state, token_sampler)
            self._graphs[key] = graph, state
        for _ in range(step_count):
            graph.replay()
        return state


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Disable garbage collection, because collecting an earlier sampler's graph would invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
