"""Sampling with vLLM, in the training process or on a server. TRL's `VLLMGeneration` starts it and syncs its weights.

`VLLMGeneration.generate` takes one seed for all rows, so `vllm_sessions.py` sends the requests, each with its own.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any

from grpo_ext import hardware
from grpo_ext.config.scaling_checks import get_logprobs_mode
from grpo_ext.config.step_config import StepConfig
from grpo_ext.patches import disable_vllm_telemetry, preserve_process_group
from grpo_ext.processes import run_on_main_process
from grpo_ext.rollout.interface import Completion, Sampling, SamplingSession
from grpo_ext.rollout.loop import sample_single_turns
from grpo_ext.rollout.vllm_sessions import EngineSession, ServerSession
from grpo_ext.validation import InputError

disable_vllm_telemetry()

_VLLM_WORKING_MEMORY = 2.5e9  # activations, logits and CUDA graphs
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values of `max_lora_rank` that vLLM accepts


def estimate_vllm_bytes(args: StepConfig, parameter_count: int) -> float:
    """Return the bytes that a colocated vLLM engine uses while awake, for a model of `parameter_count`."""
    if args.vllm_gpu_memory_utilization is not None:
        return args.vllm_gpu_memory_utilization * hardware.get_memory_capacity(args.device)
    weight_bytes = parameter_count * args.compute_dtype.itemsize / args.vllm_tensor_parallel_size
    return weight_bytes + (args.sampler_memory_gb or hardware.DEFAULT_SAMPLER_MEMORY_GB) * 1e9 + _VLLM_WORKING_MEMORY


class ColocatedSampler:
    def __init__(self, generation: Any) -> None:
        self.generation, self.process_count = generation, generation.tensor_parallel_size

    @contextmanager
    def current_weights(self) -> Iterator[None]:
        self.generation.sync_weights()
        if self.generation.enable_sleep_mode:
            self.generation.llm.wake_up(tags=["kv_cache"])  # the sync has woken the weights
        self.generation.accelerator.wait_for_everyone()  # the trainer's collectives must not race with vLLM's
        try:
            yield
        finally:
            self.generation.sleep()

    def sample(self, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Sampling) -> list[list[Completion]]:
        return sample_single_turns(self, prompts, seeds, sampling)

    def open_session(
        self, prompt_lengths: Sequence[int], sampling: Sampling, environment_tokens: int
    ) -> AbstractContextManager[SamplingSession]:
        return closing(EngineSession(self.generation.llm.llm_engine, sampling))

    def close(self) -> None:
        """Shut down the engine, since a process can hold only one, and keep the trainer's process group alive."""
        if self.generation.enable_sleep_mode:  # shutting down would release a sleeping engine's memory a second time
            self.generation.llm.wake_up()
        with preserve_process_group():
            self.generation.llm.llm_engine.engine_core.shutdown()


class EngineSampler:
    """Samples from saved weights without a trainer.

    `engine_arguments` are those of `vllm.LLM`. `adapter` is a LoRA directory and its rank, or None.
    """

    def __init__(self, engine_arguments: dict[str, Any], adapter: tuple[str, int] | None) -> None:
        from vllm import LLM
        from vllm.lora.request import LoRARequest

        self._options = {}
        if adapter is not None:
            adapter_directory, adapter_rank = adapter
            max_rank = next((rank for rank in _LORA_RANKS if rank >= adapter_rank), adapter_rank)
            engine_arguments = {"enable_lora": True, "max_lora_rank": max_rank} | engine_arguments
            self._options["lora_request"] = LoRARequest("adapter", 1, adapter_directory)
        self._llm = LLM(**engine_arguments)

    def sample(self, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Sampling) -> list[list[Completion]]:
        return sample_single_turns(self, prompts, seeds, sampling)

    def open_session(
        self, prompt_lengths: Sequence[int], sampling: Sampling, environment_tokens: int
    ) -> AbstractContextManager[SamplingSession]:
        return closing(EngineSession(self._llm.llm_engine, sampling, **self._options))

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()


class ServerSampler:
    def __init__(self, generation: Any, sampling: Sampling) -> None:
        self.generation, self.process_count = generation, generation.accelerator.num_processes
        mode = run_on_main_process(lambda: generation.vllm_client.get_server_info()["model_config"]["logprobs_mode"])
        required_mode = get_logprobs_mode(sampling)
        if mode not in ([required_mode] if required_mode else ["raw_logprobs", "processed_logprobs"]):
            raise InputError(
                f"The vLLM server runs with --logprobs-mode {mode}, which does not match the trainer's log-probs at "
                f"temperature={sampling.temperature}, top_k={sampling.top_k}, top_p={sampling.top_p} and "
                f"min_p={sampling.min_p}. Restart it with --logprobs-mode {required_mode or 'raw_logprobs'}."
            )

    @contextmanager
    def current_weights(self) -> Iterator[None]:
        self.generation.sync_weights()
        yield

    def sample(self, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Sampling) -> list[list[Completion]]:
        return (
            sample_single_turns(self, prompts, seeds, sampling) if self.generation.accelerator.is_main_process else []
        )

    def open_session(
        self, prompt_lengths: Sequence[int], sampling: Sampling, environment_tokens: int
    ) -> AbstractContextManager[SamplingSession]:
        return closing(ServerSession(self.generation.vllm_client, sampling))

    def close(self) -> None:
        """Close the weight-sync connection, because the server accepts one trainer at a time."""
        if self.generation.accelerator.is_main_process:
            self.generation.vllm_client.close_communicator()
