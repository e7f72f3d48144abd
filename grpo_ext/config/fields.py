"""The metadata of the trainers' config fields, in one table that can be read without importing PyTorch.

Types and defaults are in the config classes. A field of TRL or transformers that has no row is unsupported and must
keep its default, so an option that a library adds is never ignored silently. A field of a user's algorithm needs no
row: it is treated like `FieldSpec()`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from grpo_ext.validation import Count, Finite, Index, NonNegative, Positive, Seed, Share, StopStrings

type VLLMMode = Literal["colocate", "server"]


@dataclass(frozen=True)
class FieldSpec:
    """The metadata of one config field. By default it affects the results and must not change on resume."""

    bounds: Any = None  # a pydantic type
    is_text: bool = False  # the command line passes the value as typed, so `1.10` is not read as a number
    cli_key: str | None = None  # the command-line key that sets it, instead of `<cli_prefix>.<name>`
    is_indirect: bool = False  # its value is computed from that of `cli_key`, instead of being equal to it
    cli_prefix: Literal["trainer", "algo"] = "trainer"  # the suggested one; the command line accepts both
    on_resume: Literal["reject", "allow", "ignore"] = "reject"  # how a changed value is handled; "allow" logs it
    affects_results: bool = True  # if not, runs that differ only in it and in their seed form one group in a report
    is_memory_only: bool = False  # changing it restarts neither a sweep nor a learning-rate search
    is_fixed: bool = False  # components copy it when the trainer is built, so it must not change afterwards
    is_in_checkpoint: bool = False  # a checkpoint's files depend on it, so not even a branch may change it
    is_new: bool = False  # earlier versions did not record it, and behaved as if it were None
    is_sampling: bool = False  # it shapes the token distribution, and is recorded with evaluations and exports
    affects_greedy_output: bool = False  # it can change the greedy completions of an untrained model
    is_for_episodes: bool = False  # it has an effect only with tools or an environment
    is_compared: bool = True  # a report lists it if it differs between runs
    is_on_card: bool = False  # the model card always shows it
    vllm_modes: tuple[VLLMMode, ...] = ()  # if any, it has an effect only with vLLM in one of these modes
    algorithms: tuple[str, ...] = ()  # if any, only these built-in algorithms have it, and they define its bounds
    is_supported: bool = True  # if not, only its default is accepted
    has_effect: bool = True  # if not, it tunes a part of TRL that is not used: it is reset, and the trainer says so
    is_batch_size: bool = False  # Python converts it to `prompts_per_step`, and the command line rejects it
    hint: str = "leave it unset"  # the remedy in the error for an unsupported field or a batch size


@dataclass(frozen=True)
class _Algorithm(FieldSpec):
    """A field that defines the algorithm."""

    cli_prefix: Literal["trainer", "algo"] = "algo"
    is_on_card: bool = True


@dataclass(frozen=True)
class _Sampling(FieldSpec):
    """A sampling parameter."""

    is_sampling: bool = True
    is_fixed: bool = True


@dataclass(frozen=True)
class _Episode(FieldSpec):
    """A limit on episodes."""

    is_for_episodes: bool = True
    is_fixed: bool = True
    affects_greedy_output: bool = True


@dataclass(frozen=True)
class _Runtime(FieldSpec):
    """A field that controls only speed, logging, storage or failure handling."""

    on_resume: Literal["reject", "allow", "ignore"] = "allow"
    affects_results: bool = False


@dataclass(frozen=True)
class _Memory(_Runtime):
    """A field that only trades memory for time."""

    is_memory_only: bool = True


@dataclass(frozen=True)
class _Unsupported(FieldSpec):
    """A library field that the training step does not implement."""

    is_supported: bool = False


@dataclass(frozen=True)
class _NoEffect(_Runtime):
    """A library field that cannot change the results, and for which the training step has no use."""

    has_effect: bool = False


@dataclass(frozen=True)
class _BatchSize(FieldSpec):
    """One of TRL's batch fields."""

    is_batch_size: bool = True


_AdamBeta = Annotated[float, Field(ge=0, lt=1)]
_PositiveFraction = Annotated[float, Field(gt=0, le=1)]
_COLOCATE: tuple[VLLMMode, ...] = ("colocate",)
_SERVER: tuple[VLLMMode, ...] = ("server",)

_COMPILE_HINT = "set compile_layers"
_FSDP_HINT = "set distributed to fsdp"
_HUB_HINT = "push_to_hub uploads the finished model once, to the main branch; remote_dir copies checkpoints"

FIELDS: dict[str, FieldSpec] = {
    # Run length, batch sizes and seeds
    "max_steps": FieldSpec(cli_key="steps", on_resume="allow"),
    "num_train_epochs": FieldSpec(Positive, cli_key="steps", is_indirect=True, on_resume="allow"),
    "max_generated_tokens": FieldSpec(Count | None, cli_key="max_generated_tokens", on_resume="allow"),
    "prompts_per_step": FieldSpec(Count, cli_key="prompts_per_step", is_on_card=True),
    "num_generations": FieldSpec(Count, cli_key="num_generations", is_fixed=True, is_on_card=True),
    "max_completion_length": FieldSpec(
        Count, cli_key="max_completion_length", is_fixed=True, affects_greedy_output=True, is_on_card=True
    ),
    "seed": FieldSpec(Seed, cli_key="seed", is_compared=False, is_on_card=True),
    "data_seed": FieldSpec(Seed | None, is_compared=False),
    "source_weights": FieldSpec(
        dict[str, Positive] | None, cli_key="data.sources.NAME.weight", is_indirect=True, is_fixed=True, is_on_card=True
    ),
    "shuffle_dataset": FieldSpec(),
    "dataloader_drop_last": FieldSpec(),  # the steps of an epoch are rounded down, as TRL's batch fields imply
    "full_determinism": FieldSpec(),
    # Sampling. The order of these rows is an input of the digests that identify evaluations.
    "temperature": _Sampling(Positive, is_on_card=True),
    "top_k": _Sampling(Index),
    "top_p": _Sampling(_PositiveFraction),
    "min_p": _Sampling(Share | None),
    "stop_strings": FieldSpec(StopStrings | None, is_text=True, is_fixed=True, is_new=True, affects_greedy_output=True),
    "generation_kwargs": FieldSpec(is_fixed=True),  # its stop strings are moved to the field above
    # Rewards
    "reward_weights": FieldSpec(list[Finite] | None, cli_key="reward.accuracy.weight", is_indirect=True, is_fixed=True),
    "accuracy_from": FieldSpec(is_text=True),
    "reward_timeout": _Runtime(NonNegative),
    "reward_retries": _Runtime(Index),
    "max_steps_without_signal": _Runtime(Index),
    # Episodes
    "max_turns": _Episode(Count | None, cli_key="env.max_turns", is_on_card=True),
    "max_tool_calling_iterations": _Episode(Index | None, cli_key="env.max_turns", is_indirect=True),
    "max_environment_tokens": _Episode(Count, cli_key="env.max_tokens"),
    "environment_timeout": _Episode(NonNegative, cli_key="env.timeout", on_resume="allow"),
    "max_concurrent_episodes": _Episode(
        Count | None, cli_key="env.max_concurrency", on_resume="allow", affects_results=False
    ),
    "environment_threads": _Episode(bool, cli_key="env.threads", on_resume="allow", affects_results=False),
    # Objective
    "loss_type": _Algorithm(is_text=True),
    "scale_rewards": _Algorithm(is_text=True),
    "updates_per_step": _Algorithm(Count),
    "num_iterations": _Algorithm(Count, is_on_card=False),
    "beta": _Algorithm(NonNegative),
    "epsilon": _Algorithm(Share, is_fixed=True),
    "epsilon_high": _Algorithm(NonNegative | None, is_fixed=True),
    "delta": _Algorithm(Annotated[Positive, Field(gt=1)] | None, is_on_card=False),
    "top_entropy_quantile": _Algorithm(Share, is_on_card=False),
    "multi_objective_aggregation": _Algorithm(is_text=True, is_on_card=False),
    "use_bias_correction_kl": _Algorithm(is_on_card=False),
    "mask_truncated_completions": _Algorithm(is_on_card=False),
    "retire_pass_rate": _Algorithm(_PositiveFraction | None, is_on_card=False, is_new=True),
    "schedule": FieldSpec(cli_key="schedule", is_on_card=True, is_new=True),
    "entropy_coef": FieldSpec(Finite),
    "router_aux_loss_coef": FieldSpec(),
    "sync_ref_model": FieldSpec(is_in_checkpoint=True),
    "ref_model_sync_steps": FieldSpec(Count),
    "ref_model_mixup_alpha": FieldSpec(Share),
    "vllm_importance_sampling_correction": FieldSpec(),
    "vllm_importance_sampling_clip_min": FieldSpec(NonNegative | None),
    "vllm_importance_sampling_clip_max": FieldSpec(Positive | None),
    "sapo_temperature_pos": _Algorithm(Positive, is_on_card=False),
    "sapo_temperature_neg": _Algorithm(Positive, is_on_card=False),
    # Fields that the built-in algorithms add
    "max_rounds": _Algorithm(algorithms=("dapo", "gpg", "prime"), is_on_card=False),
    "dynamic_sampling": _Algorithm(algorithms=("dapo",)),
    "overlong_buffer": _Algorithm(algorithms=("dapo",)),
    "overlong_factor": _Algorithm(algorithms=("dapo",)),
    "valid_threshold": _Algorithm(algorithms=("gpg",)),
    "gamma": _Algorithm(algorithms=("ppo", "reinforce_pp")),
    "lam": _Algorithm(algorithms=("ppo",)),
    "cliprange_value": _Algorithm(algorithms=("ppo",)),
    "critic_learning_rate": _Algorithm(algorithms=("ppo",)),
    "critic_max_grad_norm": _Algorithm(algorithms=("ppo",)),
    "critic_warmup": _Algorithm(algorithms=("ppo",)),
    "prm_beta": _Algorithm(algorithms=("prime",)),
    "prm_learning_rate": _Algorithm(algorithms=("prime",)),
    "prm_max_grad_norm": _Algorithm(algorithms=("prime",)),
    "accuracy_lower": _Algorithm(algorithms=("prime",)),
    "accuracy_upper": _Algorithm(algorithms=("prime",)),
    "teacher": _Algorithm(is_text=True, algorithms=("distill",), is_on_card=False),
    # Optimizer
    "learning_rate": FieldSpec(NonNegative, cli_key="learning_rate", is_on_card=True),
    "lr_scheduler_type": FieldSpec(is_on_card=True),
    "lr_scheduler_kwargs": FieldSpec(),
    "warmup_steps": FieldSpec(NonNegative, is_on_card=True),
    "optim": FieldSpec(is_in_checkpoint=True, is_on_card=True),
    "optim_args": FieldSpec(is_text=True, is_in_checkpoint=True),
    "weight_decay": FieldSpec(NonNegative, is_on_card=True),
    "adam_beta1": FieldSpec(_AdamBeta),
    "adam_beta2": FieldSpec(_AdamBeta),
    "adam_epsilon": FieldSpec(Positive),
    "max_grad_norm": FieldSpec(NonNegative, is_on_card=True),
    # Model and precision
    "model_init_kwargs": FieldSpec(is_in_checkpoint=True, affects_greedy_output=True),
    "chat_template_kwargs": FieldSpec(affects_greedy_output=True),
    "trust_remote_code": FieldSpec(),
    "disable_dropout": FieldSpec(),
    "cast_lm_head_to_fp32": FieldSpec(is_in_checkpoint=True),
    "use_cpu": FieldSpec(on_resume="allow", affects_greedy_output=True),
    "bf16": FieldSpec(on_resume="allow", affects_greedy_output=True, is_on_card=True),
    "fp16": FieldSpec(on_resume="allow", affects_greedy_output=True),
    "tf32": FieldSpec(on_resume="allow"),
    # Memory and speed
    "token_budget": _Memory(Count | None),
    "sampler_memory_gb": _Memory(Positive | None),
    "offload": _Memory(),
    "activation_checkpointing": _Memory(),  # from transformers 5.23, as is the next
    "activation_checkpointing_kwargs": _Memory(),
    "gradient_checkpointing": _Memory(),
    "gradient_checkpointing_kwargs": _Memory(),
    "compile_layers": _Runtime(bool | None),
    "prefetch_rounds": _Runtime(bool | None),
    "share_prompts": _Runtime(),
    "skip_zero_advantage": _Runtime(),
    "torch_empty_cache_steps": FieldSpec(on_resume="allow"),
    # Distributed training
    "distributed": _Runtime(is_text=True, cli_key="distributed"),
    "ddp_backend": _Runtime(is_text=True),
    "ddp_timeout": _Runtime(Count),
    "ddp_find_unused_parameters": _Runtime(),
    "ddp_bucket_cap_mb": _Runtime(),
    "ddp_broadcast_buffers": _Runtime(),
    "local_rank": _Runtime(on_resume="ignore", is_compared=False),
    # vLLM
    "use_vllm": FieldSpec(cli_key="rollout", is_indirect=True, on_resume="allow", affects_greedy_output=True),
    "vllm_mode": FieldSpec(is_text=True, cli_key="rollout", is_indirect=True, on_resume="allow", vllm_modes=_SERVER),
    "max_logprob_gap": _Runtime(NonNegative, vllm_modes=_COLOCATE + _SERVER),
    "vllm_model_impl": FieldSpec(is_text=True, on_resume="allow", vllm_modes=_COLOCATE),
    "vllm_enable_sleep_mode": FieldSpec(on_resume="allow", vllm_modes=_COLOCATE),
    "vllm_gpu_memory_utilization": FieldSpec(_PositiveFraction | None, on_resume="allow", vllm_modes=_COLOCATE),
    "vllm_max_model_length": FieldSpec(Count | None, on_resume="allow", vllm_modes=_COLOCATE),
    "vllm_max_num_seqs": _Runtime(Count, vllm_modes=_COLOCATE),
    "vllm_tensor_parallel_size": FieldSpec(Count, on_resume="allow", vllm_modes=_COLOCATE),
    "vllm_server_base_url": FieldSpec(is_text=True, on_resume="allow", vllm_modes=_SERVER),
    "vllm_server_host": FieldSpec(is_text=True, on_resume="allow", vllm_modes=_SERVER),
    "vllm_server_port": FieldSpec(on_resume="allow", vllm_modes=_SERVER),
    "vllm_server_timeout": FieldSpec(on_resume="allow", vllm_modes=_SERVER),
    "vllm_group_port": FieldSpec(on_resume="allow", vllm_modes=_SERVER),
    # Evaluation
    "eval_strategy": FieldSpec(cli_key="eval_every", is_indirect=True),
    "eval_steps": _Runtime(cli_key="eval_every", on_resume="reject"),
    "eval_delay": FieldSpec(),
    "eval_on_start": _Runtime(on_resume="ignore", is_compared=False),
    "do_train": FieldSpec(),
    "do_eval": FieldSpec(),
    "load_best_model_at_end": FieldSpec(),
    "metric_for_best_model": FieldSpec(is_text=True),
    "greater_is_better": FieldSpec(),
    # Checkpoints and uploads
    "output_dir": _Runtime(is_text=True, cli_key="output_dir", on_resume="ignore", is_compared=False),
    "resume_from_checkpoint": _Runtime(is_text=True, on_resume="ignore", is_compared=False),
    "restore_callback_states_from_checkpoint": FieldSpec(),
    "enable_jit_checkpoint": FieldSpec(on_resume="ignore"),
    "save_strategy": _Runtime(cli_key="save_every", is_indirect=True, on_resume="reject"),
    "save_steps": _Runtime(cli_key="save_every", on_resume="reject"),
    "save_only_model": _Runtime(on_resume="reject"),
    "save_total_limit": _Runtime(Index | None),
    "rollout_storage_gb": _Memory(NonNegative, is_compared=False),
    "remote_dir": _Runtime(is_text=True, cli_key="remote_dir", is_compared=False),
    "remote_timeout": _Runtime(NonNegative),
    "push_to_hub": _Runtime(),
    "hub_model_id": _Runtime(is_text=True, is_compared=False),
    "hub_private_repo": _Runtime(),
    # Logging
    "logger": _Runtime(is_text=True, cli_key="logger"),
    "logger_group": _Runtime(is_text=True, cli_key="logger.group", is_compared=False),
    "report_to": _Runtime(),
    "project": _Runtime(is_text=True),
    "run_name": _Runtime(is_text=True, is_compared=False),
    "trackio_space_id": _Runtime(is_text=True),
    "trackio_bucket_id": _Runtime(is_text=True),
    "trackio_static_space_id": _Runtime(),
    "logging_strategy": _Runtime(on_resume="reject"),
    "logging_steps": _Runtime(on_resume="reject"),
    "logging_first_step": _Runtime(on_resume="reject"),
    "logging_nan_inf_filter": _Runtime(on_resume="reject"),
    "log_completions": _Runtime(),
    "num_completions_to_print": _Runtime(Index | None),
    "log_unique_prompts": _Runtime(),
    "log_level": _Runtime(is_text=True),
    "log_level_replica": _Runtime(is_text=True),
    "log_on_each_node": _Runtime(),
    "disable_tqdm": _Runtime(),
    "debug": FieldSpec(),
    "skip_memory_metrics": FieldSpec(),
    # TRL's batch fields
    "per_device_train_batch_size": _BatchSize(hint="set prompts_per_step for the rollout, and token_budget for memory"),
    "gradient_accumulation_steps": _BatchSize(hint="set prompts_per_step; micro-batches follow from token_budget"),
    "generation_batch_size": _BatchSize(hint="set prompts_per_step to it divided by num_generations"),
    "steps_per_generation": _BatchSize(hint="set updates_per_step to it divided by gradient_accumulation_steps"),
    # The speed and memory of TRL's data loader, evaluation loop, padding and generation
    "dataloader_num_workers": _NoEffect(),
    "dataloader_pin_memory": _NoEffect(),
    "dataloader_persistent_workers": _NoEffect(),
    "dataloader_prefetch_factor": _NoEffect(),
    "dataloader_multiprocessing_context": _NoEffect(is_text=True),
    "dataloader_in_order": _NoEffect(),
    "remove_unused_columns": _NoEffect(),
    "per_device_eval_batch_size": _NoEffect(),
    "eval_accumulation_steps": _NoEffect(),
    "pad_to_multiple_of": _NoEffect(),
    "cache_implementation": _NoEffect(is_text=True),
    "use_transformers_continuous_batching": _NoEffect(),
    "transformers_continuous_batching_config": _NoEffect(),
    "ds3_gather_for_generation": _NoEffect(),
    "use_liger_kernel": _NoEffect(),
    "liger_kernel_config": _NoEffect(),
    "log_multimodal": _NoEffect(),
    # Unsupported fields for which there is a specific remedy
    "auto_find_batch_size": _Unsupported(hint="lower token_budget if memory runs out"),
    "importance_sampling_level": _Unsupported(
        is_text=True, hint="the sequence-level ratio is GSPO's: use algo=gspo or GSPOTrainer"
    ),
    "vllm_importance_sampling_mode": _Unsupported(is_text=True, hint="the sampler correction is always token_truncate"),
    "repetition_penalty": _Unsupported(hint="penalize repetition in the reward, as reward=repetition does"),
    "use_adaptive_entropy": _Unsupported(hint="set a constant entropy_coef"),
    "off_policy_mask_threshold": _Unsupported(hint="lower updates_per_step or num_iterations to stay near the policy"),
    "num_generations_eval": _Unsupported(hint="evaluation takes one greedy completion per problem"),
    "deepspeed": _Unsupported(hint="set distributed to zero2 or zero3, and offload if memory is insufficient"),
    "fsdp": _Unsupported(is_text=True, hint=_FSDP_HINT),
    "fsdp_config": _Unsupported(hint=_FSDP_HINT),
    "save_on_each_node": _Unsupported(hint="all machines share one run directory"),
    "fp16_full_eval": _Unsupported(hint="evaluation has the precision of training; set fp16"),
    "bf16_full_eval": _Unsupported(hint="evaluation has the precision of training; set bf16"),
    "torch_compile": _Unsupported(hint=_COMPILE_HINT),
    "torch_compile_backend": _Unsupported(is_text=True, hint=_COMPILE_HINT),
    "torch_compile_mode": _Unsupported(is_text=True, hint=_COMPILE_HINT),
    "hub_token": _Unsupported(is_text=True, hint=_HUB_HINT),
    "hub_strategy": _Unsupported(hint=_HUB_HINT),
    "hub_always_push": _Unsupported(hint=_HUB_HINT),
    "hub_revision": _Unsupported(is_text=True, hint=_HUB_HINT),
    "log_completions_hub_repo": _Unsupported(is_text=True, hint="remote_dir copies the run with its completions"),
}

# Options that older scripts set and that TRL no longer has, each with its replacement.
REMOVED_FIELDS = {
    "max_prompt_length": "filter the dataset, or set data.max_prompt_length on the command line",
    "warmup_ratio": "set warmup_steps to that fraction",
    "evaluation_strategy": "set eval_strategy, or eval_every on the command line",
    "overwrite_output_dir": "remove it, and choose a new output_dir",
    "logging_dir": "remove it; logger=tensorboard writes to the run directory",
    "save_safetensors": "remove it; weights are always saved as safetensors",
    "use_liger_loss": "remove it",
    "vllm_device": "remove it, and choose the GPUs with vllm_mode",
}

# The endings of the keys that only say how the judge is reached. Its model and rubric decide the scores.
JUDGE_CONNECTION_KEYS = tuple(f"reward.judge.{name}" for name in ("base_url", "max_concurrency", "request_timeout"))


def get_field_spec(name: str) -> FieldSpec:
    """Return the row of the field `name`, or the default row if it has none."""
    return FIELDS.get(name, FieldSpec())


def get_field_names(predicate: Callable[[FieldSpec], object]) -> tuple[str, ...]:
    """Return the names of the fields whose row satisfies `predicate`, in table order."""
    return tuple(name for name, spec in FIELDS.items() if predicate(spec))


def get_fixed_field_names() -> tuple[str, ...]:
    """Return the names of the fields that must not change after the trainer is built."""
    return get_field_names(lambda spec: spec.is_fixed)


def get_sampling_field_names() -> tuple[str, ...]:
    """Return "temperature", followed by the names of the sampling filters."""
    return get_field_names(lambda spec: spec.is_sampling)


def get_episode_field_names() -> tuple[str, ...]:
    return get_field_names(lambda spec: spec.is_for_episodes)


def get_field_bounds() -> dict[str, Any]:
    """Return the pydantic type of each field that has bounds."""
    return {name: spec.bounds for name, spec in FIELDS.items() if spec.bounds is not None}


def is_supported_field(name: str) -> bool:
    """Return whether the field `name` has a row, and accepts values other than its default."""
    return name in FIELDS and FIELDS[name].is_supported


def is_memory_setting(name: str) -> bool:
    """Return whether the field `name` only trades memory for time."""
    return get_field_spec(name).is_memory_only


def format_cli_name(key: str) -> str:
    """Return the command-line name of `key`, a field or an entry of one. Any other `key` is returned unchanged."""
    spec = FIELDS.get(key.partition(".")[0])
    if spec is None:
        return key
    if spec.cli_key is None:
        return f"{spec.cli_prefix}.{key}"
    if key.startswith(f"{spec.cli_key}."):
        return key
    return f"{key} (set by {spec.cli_key})" if spec.is_indirect else spec.cli_key
