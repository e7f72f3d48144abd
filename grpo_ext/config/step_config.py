"""The config class that every algorithm extends. It validates its fields before any model loads."""

import math
from collections import ChainMap
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self, get_type_hints

import torch
import trl
from transformers import SchedulerType

from grpo_ext import hardware
from grpo_ext.config.defaults import (
    DEFAULT_CHECKPOINT_LIMIT,
    DEFAULT_ENVIRONMENT_TIMEOUT,
    DEFAULT_ENVIRONMENT_TOKENS,
    DEFAULT_REWARD_RETRIES,
    DEFAULT_REWARD_TIMEOUT,
    GPU_TOKEN_BUDGET,
    WEIGHT_SHARDING_MODES,
    make_default_output_directory,
)
from grpo_ext.config.fields import get_field_bounds, get_field_names
from grpo_ext.config.scaling_checks import check_scaling
from grpo_ext.config.schedule import describe_unused_values, list_field_values, validate_schedule
from grpo_ext.config.trl_options import (
    BATCH_FIELDS,
    UNSET_BATCH_SIZE,
    apply_batch_fields,
    apply_generation_kwargs,
    take_batch_fields,
)
from grpo_ext.config.unsupported import check_supported, get_defaults
from grpo_ext.config.value_checks import (
    check_field_definitions,
    check_libraries,
    check_no_hub_token,
    check_trackers,
    check_update_count,
    check_values,
)
from grpo_ext.patches import import_bitsandbytes_offline, suppress_deepspeed_cpu_warning
from grpo_ext.processes import init_cpu_process_group
from grpo_ext.trainers.maths.losses import LOSS_TYPES
from grpo_ext.validation import InputError, StopStrings, validate_value

suppress_deepspeed_cpu_warning()
import_bitsandbytes_offline()

_COMPILE_DECODE_STEPS = 25_000  # decode steps after which compiled layers have saved their compilation time


@dataclass
class StepConfig(trl.GRPOConfig):
    """A `trl.GRPOConfig` in which a step is one rollout and the updates on it. See docs/configuration.md.

    Each field has a row of metadata in `grpo_ext.config.fields.FIELDS`.
    """

    prompts_per_step: int = 8  # over all processes
    updates_per_step: int = 1  # disjoint mini-batches of the rollout, one optimizer step each
    max_generated_tokens: int | None = None  # the run ends with the step that reaches it, unless `max_steps` is first
    accuracy_from: str | None = None  # the reward function that scores correctness, if not `accuracy_reward`
    source_weights: dict[str, float] | None = None  # the relative number of prompts from each source; by default 1
    retire_pass_rate: float | None = None  # a prompt is not sampled again once one of its groups has this accuracy
    schedule: dict[str, Any] | None = None  # the [step, value] points of each setting that changes; see schedule.py
    scale_rewards: str = "group"  # or "batch" or "none": the standard deviation by which advantages are divided
    stop_strings: list[str] | None = None  # a completion ends with the token that completes one of them

    # Episodes. `max_completion_length` limits the model's tokens in all turns together.
    max_turns: int | None = None  # messages of the model
    max_environment_tokens: int = DEFAULT_ENVIRONMENT_TOKENS  # tool definitions, opening messages and replies
    environment_timeout: float = DEFAULT_ENVIRONMENT_TIMEOUT  # seconds for each call; 0 is no limit
    max_concurrent_episodes: int | None = None  # in each process
    environment_threads: bool = True  # if not, synchronous calls run one at a time on the main thread

    # These change time and memory, not the gradient.
    token_budget: int | None = None  # tokens in a micro-batch; by default chosen to fit the device
    sampler_memory_gb: float | None = None  # by default most of a GPU's free memory; 4 on a CPU and for vLLM
    compile_layers: bool | None = None  # by default on a GPU, if the run is long enough to repay compilation
    prefetch_rounds: bool | None = None  # by default on a GPU
    share_prompts: bool = True
    skip_zero_advantage: bool = True
    distributed: str = "none"  # one process or DDP; or zero2, zero3, fsdp
    offload: bool = False  # to host memory: the reference model, or under ZeRO what that stage shards

    # Checkpoint retention and failure thresholds. 0 disables a limit.
    save_total_limit: int | None = DEFAULT_CHECKPOINT_LIMIT  # the best checkpoint is kept as well
    rollout_storage_gb: float = 1.0  # the size limit of the run directory's rollouts/; 0 stores none
    remote_dir: str | None = None  # an fsspec URL for a copy of the run
    remote_timeout: float = 600.0  # seconds for which a run that has ended retries failed uploads
    max_steps_without_signal: int = 50
    reward_timeout: float = DEFAULT_REWARD_TIMEOUT  # seconds for each 256 completions in a call to a reward function
    reward_retries: int = DEFAULT_REWARD_RETRIES  # after a timeout, a connection failure, or HTTP 429 or 5xx
    max_logprob_gap: float = 0.3  # between vLLM and the trainer, after a weight sync

    logger: str = "none"  # or tensorboard, wandb, trackio
    logger_group: str | None = None  # the tracker shows runs of one group together

    vllm_gpu_memory_utilization: float | None = None  # by default, enough for the weights and `sampler_memory_gb`
    vllm_enable_sleep_mode: bool | None = None  # by default, on for an engine on the trainer's GPU
    vllm_max_num_seqs: int = 256  # rows that a colocated engine decodes at once
    use_vllm: bool = False
    vllm_server_host: str = "127.0.0.1"

    # Overrides of TRL's defaults that differ from the papers, or from this training step.
    lr_scheduler_type: SchedulerType | str = "constant_with_warmup"
    disable_dropout: bool = True
    use_bias_correction_kl: bool = False
    vllm_importance_sampling_mode: str = "token_truncate"
    num_generations_eval: int | None = 1
    pad_to_multiple_of: int | str | None = None
    dataloader_pin_memory: bool = False
    eval_on_start: bool | None = None  # by default, whenever there is an `eval_strategy`
    logging_steps: float = 1
    use_cache: bool = True  # the Trainer copies it into the saved model; no training pass keeps a cache

    # TRL's batch fields, which are converted to `prompts_per_step` and `updates_per_step`.
    per_device_train_batch_size: int = UNSET_BATCH_SIZE
    gradient_accumulation_steps: int = UNSET_BATCH_SIZE
    generation_batch_size: int | None = UNSET_BATCH_SIZE
    steps_per_generation: int | None = UNSET_BATCH_SIZE

    # Properties of an algorithm, which are not settings.
    loss_types: ClassVar[tuple[str, ...]] = LOSS_TYPES
    kl_in_reward: ClassVar[bool] = False  # `beta` weighs `Rollout.kl_penalty`, and the loss has no KL term
    compares_within_groups: ClassVar[bool] = True  # if so, `num_generations` must be 2 or more
    second_models: ClassVar[int] = 0  # this and the next are used for estimates of memory and disk
    needs_reference: ClassVar[bool] = False  # even when `beta` is 0
    learns_from_rewards: ClassVar[bool] = True  # if not, reward functions are optional, and are only logged
    # The fields that must keep their default, each with the reason. A reason of None cancels a base class's entry.
    unused: ClassVar[dict[str, str | None]] = dict.fromkeys(
        ("sapo_temperature_pos", "sapo_temperature_neg"), "it is a setting of SAPO"
    )
    bounds: ClassVar[dict[str, Any]] = get_field_bounds()

    # These have no annotation, because they are not fields.
    explicit_names = frozenset[str]()  # the fields that the constructor was given
    is_from_command_line = False

    def __init_subclass__(cls) -> None:
        """Merge the `unused` and `bounds` of the base classes, so that a subclass lists only its additions."""
        for name in ("unused", "bounds"):
            setattr(cls, name, dict(ChainMap(*(vars(base).get(name, {}) for base in cls.__mro__))))

    def __new__(cls, *args: Any, **settings: Any) -> Self:
        """Check the names in `settings`, for which the generated `__init__` would only raise a bare TypeError."""
        defaults = get_defaults(cls)
        if settings.keys() - defaults.keys():
            check_supported(cls, StepConfig, settings)
        if settings.get("warmup_steps") and settings.get("lr_scheduler_type") == "constant":
            raise InputError("lr_scheduler_type='constant' ignores warmup_steps; use 'constant_with_warmup'.")
        config = super().__new__(cls)
        passes_defaults = all(entry.name in settings for entry in fields(cls) if entry.init)  # a parser or `replace`
        config.explicit_names = frozenset(
            name for name in settings if not passes_defaults or settings[name] != defaults[name]
        )
        return config

    @classmethod
    def get_field_types(cls) -> dict[str, Any]:
        types = get_type_hints(cls)
        wider_types = {"resume_from_checkpoint": bool | str | None, "stop_strings": StopStrings | None}
        return {entry.name: types[entry.name] for entry in fields(cls)} | wider_types

    @classmethod
    def get_unused_fields(cls, loss_type: str) -> dict[str, str]:
        """Return the fields that must keep their default with `loss_type`, each with the reason."""
        return {name: reason for name, reason in cls.unused.items() if reason is not None}

    def __post_init__(self) -> None:
        if isinstance(self.scale_rewards, bool):  # TRL also accepts a bool
            self.scale_rewards = "group" if self.scale_rewards else "none"
        check_no_hub_token(self)
        check_field_definitions(self)
        check_supported(type(self), StepConfig, {entry.name: getattr(self, entry.name) for entry in fields(self)})
        for name, annotation in self.bounds.items():
            setattr(self, name, validate_value(name, getattr(self, name), annotation))
        self.schedule = validate_schedule(self)
        check_values(self)
        self.notes = describe_unused_values(self)  # for the trainer to log
        batch_fields = take_batch_fields(self)
        self.has_trl_batch_fields = bool(batch_fields)
        apply_generation_kwargs(self)
        self._reset_fields_without_effect()
        self._choose_defaults()
        check_scaling(self)
        if self.use_cpu:
            init_cpu_process_group(self.ddp_backend, self.ddp_timeout)
        self._run_trl_post_init()
        if batch_fields:  # only now is the number of processes known
            self.notes.append(apply_batch_fields(self, batch_fields))
        check_update_count(self)
        if self.hub_private_repo is None and "trackio" in self.report_to:  # Trackio's Space is public by default
            self.hub_private_repo: bool | None = True
        check_trackers(self)
        check_libraries(self)

    def _run_trl_post_init(self) -> None:
        # TRL requires a batch of complete groups of two or more, and derives its generation batch from it.
        group_size = self.num_generations
        self.num_generations: int = max(group_size, 2)
        self.per_device_train_batch_size, self.generation_batch_size = self.num_generations, None
        use_vllm, self.use_vllm = self.use_vllm, False  # skips TRL's checks of vLLM's log-probs, which do not apply
        is_checkpointing_unset = self.checkpointing is None
        super().__post_init__()
        if is_checkpointing_unset:  # TRL has enabled it by default
            for name in self._get_checkpointing_names():
                setattr(self, name, None)
        self.per_device_train_batch_size = self.generation_batch_size = UNSET_BATCH_SIZE
        self.num_generations, self.use_vllm = group_size, use_vllm

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_dict().items() if name not in BATCH_FIELDS}

    @property
    def optimizer_steps_per_step(self) -> int:
        return self.updates_per_step * self.num_iterations

    @property
    def precision(self) -> str:
        return "fp16" if self.fp16 else "bf16" if self.bf16 else "fp32"

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.float16 if self.fp16 else torch.bfloat16 if self.bf16 else torch.float32

    @property
    def max_beta(self) -> float:
        """The largest `beta` of any step. If it is not 0, the run needs a reference model."""
        return max(list_field_values(self, "beta"))

    @property
    def place_model_on_device(self) -> bool | None:
        """Return False under ZeRO-3 and FSDP, so that the Trainer does not move the full model to the device."""
        return False if self.distributed in WEIGHT_SHARDING_MODES else None

    @property
    def uses_memory_efficient_layers(self) -> bool:
        """Whether packed passes use the memory-efficient CPU layers.

        They read weights without calling their module, and so bypass the hooks that gather shards.
        """
        return self.use_cpu and self.distributed == "none" and not self.cast_lm_head_to_fp32

    def get_default_token_budget(self, longest_prompt: int) -> int:
        """Return `token_budget`, or its default for prompts of up to `longest_prompt` tokens.

        A CPU gains little from larger micro-batches. Its budget grows with the prompt, which each one processes again.
        """
        if self.use_cpu:
            return self.token_budget or longest_prompt + max(1024, min(2 * longest_prompt, 2048))
        return self.token_budget or max(GPU_TOKEN_BUDGET, 4 * longest_prompt)

    @property
    def checkpointing(self) -> bool | None:
        """The value of `activation_checkpointing`, or None if the memory plan is to choose it."""
        values = [getattr(self, name) for name in self._get_checkpointing_names()]
        return any(values) if any(value is not None for value in values) else None

    def should_compile_layers(self, prompt_count: int, is_quantized: bool) -> bool:
        """Resolve `compile_layers` for a run on `prompt_count` training prompts."""
        if self.compile_layers is not None:
            return self.compile_layers
        steps: float = (
            self.max_steps if self.max_steps > 0 else self.num_train_epochs * prompt_count / self.prompts_per_step
        )
        step_tokens = self.prompts_per_step * self.num_generations * self.max_completion_length
        steps = min(steps, 2 * (self.max_generated_tokens or math.inf) / step_tokens)
        is_long_run = steps * self.max_completion_length >= _COMPILE_DECODE_STEPS
        return is_long_run and not (self.use_cpu or is_quantized) and hardware.has_cuda_kernels(self.device)

    def _get_checkpointing_names(self) -> list[str]:
        """Return the installed names of the checkpointing field, which transformers renamed in 5.23."""
        return [name for name in ("activation_checkpointing", "gradient_checkpointing") if hasattr(self, name)]

    def _reset_fields_without_effect(self) -> None:
        names = get_field_names(lambda spec: not spec.has_effect)
        names += () if self.log_completions else ("num_completions_to_print", "log_unique_prompts")
        defaults = get_defaults(StepConfig)
        if names := tuple(name for name in names if getattr(self, name) != defaults[name]):
            self.__dict__.update({name: defaults[name] for name in names})
            self.notes.append(f"These settings have no effect on this training step: {', '.join(names)}.")

    def _choose_defaults(self) -> None:
        self.enable_jit_checkpoint = False  # SIGTERM always saves a checkpoint, at a step boundary
        self.use_cpu: bool = self.use_cpu or not hardware.has_accelerator()
        if self.bf16 is None:
            self.bf16: bool | None = not self.fp16 and hardware.has_native_bf16(self.use_cpu)
        if self.multi_objective_aggregation == "normalize_then_sum":
            self.scale_rewards = "batch"
        if self.vllm_enable_sleep_mode is None and self.use_vllm and self.vllm_mode == "colocate":
            self.vllm_enable_sleep_mode = not self.use_cpu
        if self.checkpointing is None and (self.use_cpu or not torch.cuda.is_available()):
            setattr(self, self._get_checkpointing_names()[0], not self.use_cpu)
        if self.max_tool_calling_iterations is not None:
            if self.max_turns not in (None, self.max_tool_calling_iterations + 1):
                raise InputError("max_tool_calling_iterations is max_turns minus 1; set only one of them.")
            self.max_turns = self.max_tool_calling_iterations + 1
        if self.lr_scheduler_type == "constant":
            self.warmup_steps: float = 0  # overrides the algorithm's default
        if self.metric_for_best_model is None and (self.load_best_model_at_end or self.save_strategy == "best"):
            self.metric_for_best_model: str | None = "eval_reward"
        if self.eval_on_start is None:
            self.eval_on_start = self.eval_strategy != "no"
        if self.output_dir is None:
            self.output_dir: str | None = make_default_output_directory()
