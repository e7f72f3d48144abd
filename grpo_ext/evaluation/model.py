"""The model under evaluation. Its weights are loaded only if some completions are not stored yet."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from typing import Any

import torch
from accelerate.utils import release_memory
from trl.import_utils import is_vllm_available

from grpo_ext import hardware
from grpo_ext.evaluation.config import SAMPLING_OVERRIDE_KEYS, EvalConfig
from grpo_ext.inference.model_source import ModelSource
from grpo_ext.inference.pretrained_policy import PretrainedPolicy
from grpo_ext.models.chat_template import find_next_turn_token, has_plain_template
from grpo_ext.models.prompt_tokenizer import PromptTokenizer
from grpo_ext.rollout import LocalSampler
from grpo_ext.rollout.vllm import EngineSampler
from grpo_ext.validation import InputError


class EvaluatedModel(PretrainedPolicy):
    def __init__(self, source: ModelSource, settings: EvalConfig) -> None:
        super().__init__(source, settings.env)
        self.settings = settings
        if settings.protocol == "lighteval":  # the run's stop strings belong to its own prompt
            self.args.stop_strings = None
        self.args = self.args.model_copy(
            update=settings.get_overrides(*SAMPLING_OVERRIDE_KEYS, "stop_strings", "reward_timeout", "reward_retries")
        )
        if settings.protocol == "lighteval":
            self.is_chat = not has_plain_template(self.tokenizer)
            # Training adds the next-turn token to the saved stop tokens, but lighteval's protocol does not stop at it.
            self.stop_ids = sorted(set(self.stop_ids) - {find_next_turn_token(self.tokenizer)})
        self.rollout_backend = self._select_rollout_backend()

    def _select_rollout_backend(self) -> str:
        name, settings = self.settings.rollout.name, self.settings
        has_fp32_adapter = bool(self.adapter_config) and self.dtype == torch.float32 and not self.on_cpu
        if name == "auto":
            name = "vllm" if hardware.has_cuda_and_vllm() and not (self.is_quantized or has_fp32_adapter) else "local"
        if name == "vllm" and has_fp32_adapter:
            raise InputError(
                "rollout=vllm does not support this run, which computes in fp32 with a LoRA adapter: "
                "vLLM's LoRA kernels have no fp32 version. Set rollout=local."
            )
        if name == "vllm" and not is_vllm_available():
            raise InputError(
                "rollout=vllm is set, but vLLM is not installed; install the vllm extra, or set rollout=local."
            )
        if name == "vllm" and self.is_quantized:
            raise InputError(
                "rollout=vllm does not support a QLoRA run, which is scored on the 4-bit weights that it was trained "
                "on; set rollout=local."
            )
        if name == "local" and settings.vllm:
            key = next(iter(settings.vllm))
            raise InputError(f"vllm.{key} has no effect without rollout=vllm; set that, or remove the setting.")
        return name

    def tokenize_prompts(self, prompts: list[Any]) -> list[list[int]]:
        tokenizer = PromptTokenizer(self.tokenizer, self.config, self.args)
        return tokenizer.tokenize_prompts(prompts if self.is_chat else list(map(render_plain_prompt, prompts)))

    @cached_property
    def identity(self) -> list[Any]:
        """The identity of the weights, with the dtype, quantization and backend that affect their completions."""
        return [*self.get_weight_identities(), self.dtype, self.is_quantized, self.rollout_backend]

    @contextmanager
    def open_sampler(self, max_sequence_length: int) -> Iterator[Any]:
        release_memory()  # frees the previous model
        if self.rollout_backend == "vllm":
            engine_args = {"model": self.base_model_path, "dtype": self.dtype, "max_model_len": max_sequence_length}
            engine_args |= {"revision": self.revision, "trust_remote_code": self.args.trust_remote_code}
            adapter = (self.weights_path, self.adapter_config["r"]) if self.adapter_config else None
            with closing(EngineSampler(engine_args | self.settings.vllm, adapter)) as sampler:
                yield sampler
            return
        local_sampler = LocalSampler(self.load_for_inference(), self.dtype, self.settings.sampler_memory_gb)
        with local_sampler.current_weights():
            yield local_sampler


def render_plain_prompt(prompt: list[dict[str, str]]) -> str:
    return "\n\n".join(message["content"] for message in prompt)
