"""Sampling in the training process, from the policy's own model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import chain

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel

from grpo_ext import hardware
from grpo_ext.kernels.architecture import (
    count_active_experts,
    get_static_rope_length,
    has_cuda_head_sizes,
    supports_compilation,
)
from grpo_ext.kernels.attention import supports_packing, use_attention_backend
from grpo_ext.kernels.cast_weights import CastWeights
from grpo_ext.kernels.cpu.kv_cache import CPUKVCache
from grpo_ext.kernels.inference_layers import make_inference_forwards
from grpo_ext.kernels.kv_cache import PAGE_SIZE, KVCache
from grpo_ext.kernels.patching import patch_forwards
from grpo_ext.kernels.state_cache import StateCache
from grpo_ext.rollout.interface import Completion, Sampling, SamplingSession
from grpo_ext.rollout.local.memory import get_sampler_memory, plan_sampler_limits
from grpo_ext.rollout.local.model_runner import ModelRunner
from grpo_ext.rollout.local.session import PaddedSession, PagedSession
from grpo_ext.rollout.loop import sample_single_turns
from grpo_ext.rollout.self_test import check_sampler


class LocalSampler:
    """Samples from `model`, computing in `dtype`.

    `memory_gb` limits the KV cache and logits, which exist only during a session. By default it is most of a CUDA
    device's free memory, and 4 GB elsewhere. `compile_layers` and `cuda_graphs` apply to CUDA devices only.
    """

    process_count = 1

    def __init__(
        self,
        model: PreTrainedModel,
        dtype: torch.dtype,
        memory_gb: float | None = None,
        share_prompts: bool = True,
        compile_layers: bool = False,
        cuda_graphs: bool = True,
    ) -> None:
        self.model, self.dtype, self.memory_gb = model, dtype, memory_gb
        self.share_prompts = share_prompts and supports_packing(model.config)
        self.compile_layers, self.cuda_graphs = compile_layers, cuda_graphs
        self.cast_weights = CastWeights(dtype)
        self._forwards: dict[nn.Module, Callable] | None = None
        self._runner: ModelRunner | None = None
        self._model_signature: list[object] = []
        self._is_tested = False

    @property
    def has_graphs(self) -> bool:
        """Whether decode steps can be captured. The graphs and their `cast_weights` outlive a rollout."""
        return (
            self.share_prompts
            and hardware.has_cuda_kernels(self.model.device)
            and has_cuda_head_sizes(self.model.config)
        )

    @contextmanager
    def current_weights(self) -> Iterator[None]:
        was_training, outer_forwards = self.model.training, self._forwards
        self.model.eval()  # which also turns activation checkpointing off
        try:
            if (signature := _get_model_signature(self.model)) != self._model_signature:
                self.close()
                self._model_signature = signature
            self.cast_weights.refresh()
            self._forwards = make_inference_forwards(self.model, self.cast_weights, fuse_layers=self.share_prompts)
            yield
        finally:
            self._forwards = outer_forwards
            self.model.train(was_training)
            if not self.has_graphs:
                self.close()

    def sample(self, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Sampling) -> list[list[Completion]]:
        with self.current_weights() if self._forwards is None else nullcontext():
            groups = sample_single_turns(self, prompts, seeds, sampling)
            if groups and self.share_prompts and self.model.device.type != "cpu" and not self._is_tested:
                with self._enable_autocast():
                    check_sampler(self.model, prompts, groups, sampling.temperature, self.dtype, self.compile_layers)
                self._is_tested = True
        return groups

    @contextmanager
    def open_session(
        self, prompt_lengths: Sequence[int], sampling: Sampling, environment_tokens: int
    ) -> Iterator[SamplingSession]:
        model, on_cpu = self.model, self.model.device.type == "cpu"
        with ExitStack() as stack:
            if self._forwards is None:
                stack.enter_context(self.current_weights())
            memory_bytes = get_sampler_memory(self.memory_gb, model.device)
            stack.enter_context(self._enable_autocast())
            stack.enter_context(patch_forwards(self._forwards or {}))
            # A row may decode until the next synchronization after its end, which is less than a page away.
            max_length = max(prompt_lengths) + sampling.max_tokens + environment_tokens + (0 if on_cpu else PAGE_SIZE)
            if not self.share_prompts or max_length > get_static_rope_length(model.config):
                yield PaddedSession(model, self.dtype, sampling, memory_bytes)
                return
            limits = plan_sampler_limits(
                model.config,
                self.dtype,
                on_cpu,
                prompt_lengths,
                sampling,
                memory_bytes,
                self.has_graphs,
                environment_tokens,
            )
            runner = self._runner = self._runner or self._make_runner()
            # Inference mode has less overhead, but a graph captured in it leaves CUDA's generator unusable by others.
            stack.enter_context(torch.no_grad() if self.has_graphs else torch.inference_mode())
            stack.enter_context(use_attention_backend(model))
            stack.callback(runner.cache.release)
            stack.callback(runner.states.release)
            runner.cache.allocate(limits.page_count)
            runner.states.allocate(limits.slot_count)
            yield PagedSession(runner, sampling, limits)

    def close(self) -> None:
        """Free the CUDA graphs and the cast weights. A later rollout recreates them."""
        self._runner = None
        self.cast_weights.release()

    def _enable_autocast(self) -> torch.autocast:
        device_type = self.model.device.type
        return torch.autocast(device_type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False)

    def _make_runner(self) -> ModelRunner:
        model, config, device = self.model, self.model.config, self.model.device
        if not self.has_graphs:
            cache = (CPUKVCache if device.type == "cpu" else KVCache)(config, self.dtype, device)
            return ModelRunner(model, cache, StateCache(config, device), compile_layers=False, cuda_graphs=False)
        from grpo_ext.kernels.cuda.kv_cache import CUDAKVCache
        from grpo_ext.kernels.cuda.state_cache import CUDAStateCache

        # Experts, and quantized layers other than 4-bit ones, read results on the host, which a capture forbids.
        can_capture = not getattr(model, "is_quantized", False) or getattr(model, "is_loaded_in_4bit", False)
        cuda_graphs = self.cuda_graphs and device.type == "cuda" and can_capture and not count_active_experts(config)
        caches = CUDAKVCache(config, self.dtype, device), CUDAStateCache(config, device)
        return ModelRunner(model, *caches, self.compile_layers and supports_compilation(config), cuda_graphs)


def _get_model_signature(model: nn.Module) -> list[object]:
    """Return what a captured graph assumes about `model`: its tensors' addresses, and its adapters' state."""
    addresses = [(id(tensor), tensor.data_ptr()) for tensor in chain(model.parameters(), model.buffers())]
    adapters = [
        (module.disable_adapters, module.merged, list(module.active_adapters), dict(getattr(module, "scaling", {})))
        for module in model.modules()
        if isinstance(module, BaseTunerLayer)
    ]
    return [addresses, adapters]
