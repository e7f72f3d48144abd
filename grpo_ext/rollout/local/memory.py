"""The local sampler's batch limits and KV cache size, shared with the memory estimate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig

from grpo_ext import hardware
from grpo_ext.kernels.architecture import get_kv_sources, has_cuda_head_sizes
from grpo_ext.kernels.cpu.kv_cache import CPUKVCache
from grpo_ext.kernels.kv_cache import KVCache, count_pages
from grpo_ext.kernels.state_cache import RESERVED_SLOT_COUNT, StateCache
from grpo_ext.rollout.interface import Sampling
from grpo_ext.rollout.local.model_runner import MAX_GRAPH_ROWS
from grpo_ext.rollout.local.scheduler import count_row_pages

FREE_MEMORY_FRACTION = 0.8  # the rest is for prefill activations and fragmentation
MAX_EAGER_ROWS = 128  # a CPU's matmuls reach full throughput at this size, and more rows would only take memory
_SLOTS_PER_ROW = 1.25  # the rest holds the states of prefixes, and of rows between two turns
_PAGE_COUNT_MULTIPLE = 128  # PyTorch reuses a GPU's freed blocks best if successive caches have the same size


@dataclass(frozen=True)
class SamplerLimits:
    max_rows: int
    page_count: int
    sync_interval: int  # decode steps between two host synchronizations
    prefill_tokens: int
    size_bytes: float  # of the caches and the logits
    slot_count: int = 0  # of recurrent states


def get_sampler_memory(memory_gb: float | None, device: torch.device) -> float:
    """Return the bytes for the cache and logits: `memory_gb`, or by default most of a CUDA device's free memory."""
    if memory_gb is None and device.type == "cuda":
        return FREE_MEMORY_FRACTION * hardware.get_free_memory(device)
    return (memory_gb or hardware.DEFAULT_SAMPLER_MEMORY_GB) * 1e9


def plan_sampler_limits(
    config: PreTrainedConfig,
    dtype: torch.dtype,
    on_cpu: bool,
    prompt_lengths: Sequence[int],
    sampling: Sampling,
    memory_bytes: float,
    has_kernels: bool = False,
    environment_tokens: int = 0,
) -> SamplerLimits:
    """Fit a batch of `prompt_lengths` into `memory_bytes`. One row always fits, and nothing unusable is allocated.

    An accelerator without the CUDA kernels (`has_kernels`) copies the logits to fp32, and each row's pages to attend.
    An episode has up to `environment_tokens` besides its prompt and its sampled tokens.
    """
    config, has_kernels = config.get_text_config(), has_kernels and has_cuda_head_sizes(config)
    row_count, sync_interval = len(prompt_lengths) * sampling.num_generations, 1 if on_cpu else 16
    page_bytes = (CPUKVCache if on_cpu else KVCache).get_page_bytes(config, dtype)
    row_pages = count_row_pages(sampling.max_tokens + environment_tokens, sync_interval)
    prefix_pages = sorted((count_pages(length - 1) for length in prompt_lengths), reverse=True)

    row_bytes: float = config.vocab_size * (2 * dtype.itemsize if has_kernels else 4 * torch.float32.itemsize)
    if not (on_cpu or has_kernels):
        row_bytes += 2 * (prefix_pages[0] + row_pages) * page_bytes / len(set(get_kv_sources(config).values()))
    # The logits may take a quarter of the memory, and the recurrent states a half.
    slot_bytes = StateCache.get_slot_bytes(config)
    row_limit = int(memory_bytes / max(4 * row_bytes, 2 * _SLOTS_PER_ROW * slot_bytes))
    max_rows = min(row_count, MAX_GRAPH_ROWS if has_kernels else MAX_EAGER_ROWS, max(row_limit, 1))
    slot_count = RESERVED_SLOT_COUNT + min(math.ceil(_SLOTS_PER_ROW * max_rows), row_count + 1) if slot_bytes else 0
    fixed_bytes = max_rows * row_bytes + slot_count * slot_bytes

    extra_pages = 2  # the padding page, and a second partly filled page after a preemption
    max_page_count = sum(prefix_pages[: 2 * max_rows]) + max_rows * row_pages + extra_pages
    if not on_cpu:
        max_page_count = math.ceil(max_page_count / _PAGE_COUNT_MULTIPLE) * _PAGE_COUNT_MULTIPLE
    page_limit = int((memory_bytes - fixed_bytes) / page_bytes)
    page_count = max(min(max_page_count, page_limit), prefix_pages[0] + row_pages + extra_pages)
    size_bytes = page_count * page_bytes + fixed_bytes
    return SamplerLimits(max_rows, page_count, sync_interval, 2048 if on_cpu else 8192, size_bytes, slot_count)
