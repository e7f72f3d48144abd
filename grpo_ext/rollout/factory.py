"""Building the sampler that a trainer's settings select."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import is_peft_model, patch_environment
from datasets import Dataset
from torch import nn
from transformers import PreTrainedModel, set_seed

from grpo_ext import hardware
from grpo_ext.config.defaults import WEIGHT_SHARDING_MODES
from grpo_ext.config.scaling_checks import check_merged_adapter, get_logprobs_mode
from grpo_ext.config.schedule import list_field_values
from grpo_ext.config.step_config import StepConfig
from grpo_ext.distributed import gather_full_tensor
from grpo_ext.models.cloning import clone_without_weights
from grpo_ext.models.preparation import unwrap_model
from grpo_ext.models.prompt_tokenizer import PromptTokenizer
from grpo_ext.rollout import LocalSampler, Sampler, Sampling
from grpo_ext.rollout.vllm import ColocatedSampler, ServerSampler, estimate_vllm_bytes

# Returns TRL's `VLLMGeneration`, given its size arguments and those of `vllm.LLM` that it does not forward.
StartVLLM = Callable[[dict[str, Any], dict[str, Any]], Any]

_MEASURED_PROMPT_COUNT = 256


def build_local_sampler(policy: nn.Module, args: StepConfig, dtype: torch.dtype, compiles_layers: bool) -> LocalSampler:
    sampler_class = GatheringSampler if args.distributed in WEIGHT_SHARDING_MODES else LocalSampler
    return sampler_class(unwrap_model(policy), dtype, args.sampler_memory_gb, args.share_prompts, compiles_layers)


class GatheringSampler(LocalSampler):
    """Decodes from a full copy of sharded weights that lasts one rollout, so no process waits for another."""

    def __init__(self, model: PreTrainedModel, *settings: Any) -> None:
        super().__init__(clone_without_weights(model), *settings)
        self._policy = model

    @contextmanager
    def current_weights(self) -> Iterator[None]:
        device = PartialState().device
        linear_weights = {layer.weight for layer in self.model.modules() if type(layer) is nn.Linear}
        linear_weights.discard(self.model.get_input_embeddings().weight)
        originals = dict(self._policy.named_parameters()) | dict(self._policy.named_buffers())
        try:
            for name, copy in [*self.model.named_parameters(), *self.model.named_buffers()]:
                dtype = self.dtype if copy in linear_weights else None
                copy.data = gather_full_tensor(originals[name], dtype).to(device)
            with super().current_weights():
                yield
        finally:
            self.close()
            for parameter in self.model.parameters():
                parameter.data = parameter.new_empty(0)


def build_server_sampler(policy: nn.Module, args: StepConfig, sampling: Sampling, start_vllm: StartVLLM) -> Sampler:
    generation = start_vllm({}, {})
    check_merged_adapter(args, is_peft_model(policy) and not generation.lora_sync)
    # The server's log-probs must suit every scheduled temperature, and any value other than 1 stands for all of them.
    temperature = next((value for value in list_field_values(args, "temperature") if value != 1), 1.0)
    return ServerSampler(generation, replace(sampling, temperature=temperature))


def build_colocated_sampler(
    policy: nn.Module, args: StepConfig, dtype: torch.dtype, context_length: int, start_vllm: StartVLLM
) -> Sampler:
    engine_bytes = estimate_vllm_bytes(args, unwrap_model(policy).num_parameters())
    size_arguments = {
        "max_num_seqs": args.vllm_max_num_seqs,
        "max_model_length": context_length,
        "gpu_memory_utilization": min(engine_bytes / hardware.get_memory_capacity(args.device), 1),
    }
    engine_arguments = {
        "dtype": dtype,  # vLLM would choose 16 bits, which rounds away most of an fp32 trainer's update
        "logprobs_mode": get_logprobs_mode(args, *list_field_values(args, "temperature")) or "raw_logprobs",
        "revision": (args.model_init_kwargs or {}).get("revision"),
    }
    # TRL leaves these variables set, and a later trainer in this process would mistake them for a launcher's.
    with patch_environment(RANK=args.process_index, LOCAL_RANK=args.local_process_index, WORLD_SIZE=args.world_size):
        generation = start_vllm(size_arguments, engine_arguments)
    set_seed(args.seed + args.process_index)  # vLLM has seeded every generator with its own seed
    return ColocatedSampler(generation)


def estimate_context_length(
    policy: nn.Module,
    args: StepConfig,
    tokenizer: PromptTokenizer,
    datasets: Sequence[Dataset],
    environment_tokens: int = 0,
) -> int:
    """Return the context length for vLLM, whose KV cache for the model's full context can exceed the memory.

    The prompts with the most bytes are tokenized, and their length is doubled to cover shorter ones with more tokens.
    """
    batches = (batch for dataset in datasets for batch in dataset.select_columns("prompt").iter(10_000))
    prompts = [prompt for batch in batches for prompt in batch["prompt"]]
    longest_prompts = sorted(prompts, key=lambda prompt: len(str(prompt).encode()))[-_MEASURED_PROMPT_COUNT:]
    length = 2 * max(map(len, tokenizer.tokenize_prompts(longest_prompts))) + args.max_completion_length
    length += environment_tokens
    return min(length, getattr(unwrap_model(policy).config.get_text_config(), "max_position_embeddings", length))
