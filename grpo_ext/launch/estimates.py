"""Estimates of a run's memory and disk usage from the model's config, and checks that this machine has enough."""

import math
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import nn

from grpo_ext import hardware
from grpo_ext.config.defaults import WEIGHT_SHARDING_MODES
from grpo_ext.config.step_config import StepConfig
from grpo_ext.data.mixture import count_rows
from grpo_ext.kernels.attention import supports_packing
from grpo_ext.launch.job import TrainingJob
from grpo_ext.models.composite import remove_towers
from grpo_ext.models.loading import add_adapter
from grpo_ext.models.memory import FP32_BYTES, count_optimizer_bytes, count_saved_bytes, count_trainable_bytes
from grpo_ext.models.metadata import build_meta_model
from grpo_ext.models.preparation import unwrap_model
from grpo_ext.rollout import Sampling
from grpo_ext.rollout.local.memory import FREE_MEMORY_FRACTION, MAX_EAGER_ROWS, get_sampler_memory, plan_sampler_limits
from grpo_ext.rollout.local.padded import get_padded_row_bytes
from grpo_ext.rollout.vllm import estimate_vllm_bytes
from grpo_ext.runs.directory import RunDirectory
from grpo_ext.runs.disk import format_size, get_free_bytes, get_used_bytes
from grpo_ext.training.memory_manager import count_weight_copies, make_memory_planner
from grpo_ext.training.memory_plan import count_extra_layer_bytes, count_logit_copies
from grpo_ext.training.micro_batch_runner import MAX_CPU_LOGITS

_RUNTIME_OVERHEAD_BYTES = 1e9  # Python and its libraries on a CPU; the context and kernels on a GPU
_CPU_FRAGMENTATION_FACTOR = 1.15  # the CPU heap fragments, and retains freed memory
_STORED_BYTES_PER_TOKEN = 8  # compressed text, and a token's id and advantage
_QUANTIZED_BYTES_PER_WEIGHT = 0.52  # 4 bits, plus the quantization scales


@dataclass(frozen=True)
class ResourceEstimate:
    """The estimated resource usage of a run. Memory sizes are per process."""

    parameter_count: int
    trainable_parameter_count: int
    state_bytes: float  # weights, gradients and optimizers on the device
    min_bytes: float  # the state, plus the working memory of a step with the smallest micro-batches
    peak_bytes: float
    capacity_bytes: float
    offloaded_bytes: float  # state that a GPU run keeps in host memory
    unsharded_host_bytes: float  # in host memory, before the models are sharded
    gathered_host_bytes: float  # the largest file of a sharded run's checkpoint, which the main process gathers
    disk_bytes: float  # in addition to the checkpoints that the run has already written
    free_disk_bytes: int


def estimate_resources(job: TrainingJob, capacity: float | None = None) -> ResourceEstimate:
    """Estimate the resources of `job` on a device with `capacity` bytes, which defaults to this machine's.

    On a GPU, the KV cache and the micro-batches grow to fit `capacity`.
    """
    args = job.args
    capacity = capacity or hardware.get_memory_capacity(args.device)
    model = build_meta_model(job.model_config, args)
    if job.peft_config is not None:
        with torch.device("meta"):
            model = add_adapter(model, deepcopy(job.peft_config), low_cpu_mem_usage=True)
    weight_bytes, optimizer_bytes = count_trainable_bytes(model), count_optimizer_bytes(model, args.optim)
    parameter_count, saved_bytes = _count_parameters(model), count_saved_bytes(model)
    frozen_bytes = _estimate_frozen_bytes(job, model)
    remove_towers(unwrap_model(model))  # only the policy has them, and no pass uses them
    tower_bytes = frozen_bytes - _estimate_frozen_bytes(job, model)
    resident_bytes, gradient_bytes, offloaded_bytes = _estimate_state_bytes(
        job, weight_bytes, optimizer_bytes, frozen_bytes - tower_bytes
    )
    shard_count = args.world_size if args.distributed in WEIGHT_SHARDING_MODES else 1
    resident_bytes += tower_bytes / shard_count
    teacher_bytes = job.trainer_class.count_frozen_bytes(args) / shard_count
    if args.offload and args.distributed in ("none", "zero3"):
        offloaded_bytes += teacher_bytes
    else:
        resident_bytes += teacher_bytes
    if args.use_cpu:
        resident_bytes, offloaded_bytes = resident_bytes + offloaded_bytes, 0
    free_bytes = capacity - _RUNTIME_OVERHEAD_BYTES - resident_bytes
    sampling_bytes = _estimate_sampling_bytes(job, model, free_bytes)
    update_bytes = _estimate_update_bytes(job, model, free_bytes - gradient_bytes)
    # A GPU frees the gradients before sampling, but the CPU heap retains their memory.
    retained_gradient_bytes = gradient_bytes if args.use_cpu else 0
    peak_bytes = (
        _RUNTIME_OVERHEAD_BYTES
        + resident_bytes
        + max(sampling_bytes + retained_gradient_bytes, update_bytes + gradient_bytes)
    )

    engine_bytes = _estimate_vllm_bytes(job, model) if args.use_vllm else 0
    min_update_bytes = gradient_bytes + (
        min(engine_bytes, _RUNTIME_OVERHEAD_BYTES) if args.vllm_enable_sleep_mode else engine_bytes
    )
    if not args.use_cpu and job.peft_config is None:
        min_update_bytes += 1.5 * _estimate_lm_head_bytes(job)
    training_state_bytes = optimizer_bytes + args.second_models * (weight_bytes + optimizer_bytes)
    checkpoint_bytes = saved_bytes + (0 if args.save_only_model else training_state_bytes)
    directory = RunDirectory(job.settings.output_dir)
    written_bytes = sum(map(get_used_bytes, directory.list_checkpoints()))
    if job.initial_model.is_deferrable(job.model_config, job.peft_config):
        loaded_bytes: float = FP32_BYTES * max(parameter.numel() for parameter in model.parameters())
    else:
        loaded_bytes = frozen_bytes + _count_models(job) * weight_bytes
    saves_optimizer = args.save_strategy != "no" and not args.save_only_model
    state_file_bytes = optimizer_bytes + (weight_bytes if args.second_models else 0) if saves_optimizer else 0
    return ResourceEstimate(
        parameter_count=parameter_count,
        trainable_parameter_count=int(weight_bytes / FP32_BYTES),
        state_bytes=resident_bytes + gradient_bytes,
        min_bytes=resident_bytes
        + max(min_update_bytes, engine_bytes)
        + (0 if args.use_cpu else _RUNTIME_OVERHEAD_BYTES),
        peak_bytes=peak_bytes * _CPU_FRAGMENTATION_FACTOR if args.use_cpu else peak_bytes,
        capacity_bytes=capacity,
        offloaded_bytes=offloaded_bytes,
        unsharded_host_bytes=loaded_bytes if args.distributed in WEIGHT_SHARDING_MODES else 0,
        gathered_host_bytes=max(saved_bytes, state_file_bytes) if args.distributed != "none" else 0,
        disk_bytes=max(_estimate_peak_disk_bytes(args, checkpoint_bytes, saved_bytes) - written_bytes, saved_bytes)
        + max(_estimate_rollout_bytes(args) - get_used_bytes(directory.rollouts_path), 0),
        free_disk_bytes=get_free_bytes(directory.path),
    )


def find_resource_errors(job: TrainingJob, estimate: ResourceEstimate) -> list[str]:
    """Return a message, with its remedies, for each resource in `estimate` that exceeds this machine's capacity."""
    errors, host_bytes = [], hardware.get_memory_capacity(torch.device("cpu"))
    if estimate.min_bytes > estimate.capacity_bytes:
        errors.append(
            f"Weights, gradients, optimizer state and the smallest step need {format_size(estimate.min_bytes)} of "
            f"memory in each process, but the {job.args.device.type} device has {format_size(estimate.capacity_bytes)} "
            f"per process. Choose {', '.join(_suggest_memory_overrides(job))}."
        )
    if estimate.unsharded_host_bytes > host_bytes:
        errors.append(
            f"Each process loads {format_size(estimate.unsharded_host_bytes)} of models before they are sharded, "
            f"but has {format_size(host_bytes)} of host memory. "
            "Choose fewer processes on each machine, peft=lora, or a smaller model."
        )
    if estimate.gathered_host_bytes > (machine_bytes := psutil.virtual_memory().total):
        errors.append(
            f"The main process gathers {format_size(estimate.gathered_host_bytes)} to write a checkpoint, but its "
            f"machine has {format_size(machine_bytes)} of host memory. "
            "Choose trainer.save_only_model=true, peft=lora, or a smaller model."
        )
    if estimate.offloaded_bytes > host_bytes:
        errors.append(
            f"Each process offloads {format_size(estimate.offloaded_bytes)}, but has {format_size(host_bytes)} of "
            "host memory. Choose peft=lora, more GPUs with trainer.offload=false, or a smaller model."
        )
    if estimate.disk_bytes > estimate.free_disk_bytes:
        errors.append(
            f"The run needs {format_size(estimate.disk_bytes)} of disk space, but output_dir={job.settings.output_dir} "
            f"has {format_size(estimate.free_disk_bytes)} free. Choose another output_dir, "
            "or keep fewer checkpoints with trainer.save_total_limit or save_every=0."
        )
    return errors


def find_resource_warnings(estimate: ResourceEstimate) -> list[str]:
    """Warn if only the peak memory in `estimate` exceeds the capacity. The peak is too uncertain to reject a run."""
    if estimate.min_bytes <= estimate.capacity_bytes < estimate.peak_bytes:
        return [
            f"The estimated peak memory of {format_size(estimate.peak_bytes)} exceeds the available "
            f"{format_size(estimate.capacity_bytes)}; lower trainer.token_budget and trainer.sampler_memory_gb."
        ]
    return []


def _suggest_memory_overrides(job: TrainingJob) -> list[str]:
    args, peft = job.args, job.settings.peft.name
    needs_more_gpus = args.distributed != "none" or args.world_size == 1
    sharding = "distributed=fsdp on more GPUs" if needs_more_gpus else "distributed=fsdp"
    remedies = {
        "rollout=local": args.use_vllm and args.vllm_mode == "colocate",
        "peft=lora": peft == "none",
        "peft=qlora": peft == "lora" and args.distributed == "none",
        "trainer.optim=adamw_8bit": peft == "none" and args.distributed == "none" and "8bit" not in args.optim,
        sharding: peft != "qlora" and not args.use_cpu,
        "distributed=zero3 with trainer.offload=true": peft != "qlora" and not args.use_cpu,
    }
    return [*(name for name, is_applicable in remedies.items() if is_applicable), "or a smaller model"]


def _count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _estimate_frozen_bytes(job: TrainingJob, model: Any) -> float:
    frozen_count = sum(parameter.numel() for parameter in model.parameters() if not parameter.requires_grad)
    itemsize = 2 if str((job.args.model_init_kwargs or {}).get("dtype")).endswith("16") else FP32_BYTES
    if job.settings.peft.name != "qlora":
        return itemsize * frozen_count
    lm_head = model.get_output_embeddings()
    layers = [module for module in model.modules() if type(module) is nn.Linear and module is not lm_head]
    quantized_count = sum(layer.weight.numel() for layer in layers if not layer.weight.requires_grad)
    return itemsize * frozen_count - (itemsize - _QUANTIZED_BYTES_PER_WEIGHT) * quantized_count


def _count_models(job: TrainingJob) -> int:
    """Count the policy, any second model, and any reference model that has its own weights."""
    args = job.args
    return 1 + args.second_models + (args.needs_reference or (args.max_beta != 0 and job.peft_config is None))


def _estimate_lm_head_bytes(job: TrainingJob) -> float:
    config = job.model_config.get_text_config()
    return config.vocab_size * config.hidden_size * FP32_BYTES


def _estimate_state_bytes(
    job: TrainingJob, weight_bytes: float, optimizer_bytes: float, frozen_bytes: float
) -> tuple[float, float, float]:
    """Return the resident, gradient and offloaded bytes. Only one model's gradients exist at a time."""
    args = job.args
    mode, world_size = args.distributed, args.world_size
    model_count, trained_count = _count_models(job), 1 + args.second_models
    if mode == "none":  # a copy of the policy shares its frozen weights, and DDP keeps a bucket for each gradient
        resident_bytes = frozen_bytes + trained_count * (weight_bytes * (2 if world_size > 1 else 1) + optimizer_bytes)
        reference_bytes = weight_bytes * (model_count - trained_count)
        return (
            (resident_bytes, weight_bytes, reference_bytes)
            if args.offload
            else (resident_bytes + reference_bytes, weight_bytes, 0)
        )
    if mode == "fsdp":
        return (
            (model_count * (weight_bytes + frozen_bytes) + trained_count * optimizer_bytes) / world_size,
            weight_bytes / world_size,
            0,
        )
    replicated_bytes = frozen_bytes + model_count * weight_bytes if mode == "zero2" else 0
    # DeepSpeed keeps a second copy of each trained weight, and a buffer for its gradient.
    shard_bytes = (
        trained_count * (2 * weight_bytes + optimizer_bytes)
        + (0 if replicated_bytes else model_count * (weight_bytes + frozen_bytes))
    ) / world_size
    return (replicated_bytes, 0, shard_bytes) if args.offload else (replicated_bytes + shard_bytes, 0, 0)


def _estimate_peak_disk_bytes(args: StepConfig, checkpoint_bytes: float, model_bytes: float) -> float:
    """Return the peak disk usage. A checkpoint is written before the oldest is pruned, and the model at the end."""
    if args.save_strategy == "no":
        return model_bytes
    keeps_best = args.eval_strategy != "no" and args.eval_steps < args.max_steps
    save_count = math.ceil(args.max_steps / args.save_steps) + keeps_best
    kept_count = min(save_count, args.save_total_limit + keeps_best) if args.save_total_limit else save_count
    return kept_count * checkpoint_bytes + (
        max(checkpoint_bytes, model_bytes) if save_count > kept_count else model_bytes
    )


def _estimate_rollout_bytes(args: StepConfig) -> float:
    """Return the size of the stored rollouts if each step samples one round, and no completion ends early."""
    token_count = args.max_steps * args.prompts_per_step * args.num_generations * args.max_completion_length
    token_count = min(token_count, args.max_generated_tokens or math.inf)
    return min(token_count * _STORED_BYTES_PER_TOKEN, args.rollout_storage_gb * 1e9)


def _get_prompt_length(job: TrainingJob) -> int:
    return max(len(job.tokenizer(source.first_prompt)["input_ids"]) for source in job.sources)


def _get_environment_tokens(job: TrainingJob) -> int:
    return job.args.max_environment_tokens if job.environment else 0


def _is_packed(job: TrainingJob) -> bool:
    return job.args.share_prompts and supports_packing(job.model_config)


def _estimate_weight_copy_bytes(job: TrainingJob, model: Any) -> float:
    """Return the size of a copy of `model`'s weights in the compute dtype, or 0 if no copy is needed."""
    args = job.args
    is_16_bit = "16" in str((args.model_init_kwargs or {}).get("dtype")) or job.settings.peft.name == "qlora"
    if args.distributed not in WEIGHT_SHARDING_MODES and (is_16_bit or not (args.bf16 or args.fp16 or args.use_cpu)):
        return 0
    return _count_parameters(model) * args.compute_dtype.itemsize


def _estimate_sampling_bytes(job: TrainingJob, model: Any, free_bytes: float) -> float:
    """Return the memory that a rollout uses given `free_bytes`, if every completion reaches its maximum length."""
    args, config, prompt_length = job.args, job.model_config.get_text_config(), _get_prompt_length(job)
    if args.use_vllm:
        return _estimate_vllm_bytes(job, model)
    dtype = args.compute_dtype
    copy_bytes = _estimate_weight_copy_bytes(job, model)
    is_automatic = args.sampler_memory_gb is None and not args.use_cpu
    max_bytes = FREE_MEMORY_FRACTION * max(free_bytes - copy_bytes, 0)
    max_bytes = max_bytes if is_automatic else get_sampler_memory(args.sampler_memory_gb, torch.device("cpu"))
    prompt_lengths = [prompt_length] * math.ceil(args.prompts_per_step / args.world_size)
    if _is_packed(job):
        sampling = Sampling(args.num_generations, args.max_completion_length, stop_ids=())
        has_kernels = hardware.has_cuda_kernels(args.device)
        limits = plan_sampler_limits(
            config, dtype, args.use_cpu, prompt_lengths, sampling, max_bytes, has_kernels, _get_environment_tokens(job)
        )
        return copy_bytes + limits.size_bytes
    row_count = min(len(prompt_lengths) * args.num_generations, MAX_EAGER_ROWS if args.use_cpu else math.inf)
    row_bytes = get_padded_row_bytes(
        config, dtype, prompt_length + _get_environment_tokens(job), args.max_completion_length
    )
    return copy_bytes + min(row_count * row_bytes, max_bytes)


def _estimate_vllm_bytes(job: TrainingJob, model: Any) -> float:
    return estimate_vllm_bytes(job.args, _count_parameters(model)) if job.args.vllm_mode == "colocate" else 0


def _estimate_update_bytes(job: TrainingJob, model: Any, free_bytes: float) -> float:
    """Return the memory that an update uses given `free_bytes`, if every completion reaches its maximum length."""
    args, config, prompt_length = job.args, job.model_config.get_text_config(), _get_prompt_length(job)
    row_length = prompt_length + args.max_completion_length + _get_environment_tokens(job)
    row_count = args.prompts_per_step * args.num_generations / args.world_size
    update_tokens = row_count * row_length / args.updates_per_step
    token_budget = args.get_default_token_budget(prompt_length)
    parameter_count, fixed_bytes = _count_parameters(model), 0.0
    if args.distributed in WEIGHT_SHARDING_MODES:  # the embeddings, the LM head and two layers are gathered at once
        fixed_bytes += 2 * _estimate_lm_head_bytes(job) + 4 * FP32_BYTES * parameter_count / config.num_hidden_layers
    if args.use_vllm:
        engine_bytes = _estimate_vllm_bytes(job, model)
        fixed_bytes += min(engine_bytes, _RUNTIME_OVERHEAD_BYTES) if args.vllm_enable_sleep_mode else engine_bytes
    if args.use_cpu:
        token_count = max(min(token_budget, update_tokens), row_length)
        return fixed_bytes + _estimate_cpu_activation_bytes(job, parameter_count, token_count)

    sampler_keeps_copy = not args.use_vllm and args.distributed not in WEIGHT_SHARDING_MODES
    copy_count = count_weight_copies(args, sampler_keeps_copy) if _is_packed(job) else 0
    copy_bytes = copy_count * _estimate_weight_copy_bytes(job, model)
    is_compiled = args.should_compile_layers(count_rows(job.datasets["train"]), job.settings.peft.name == "qlora")
    planner = make_memory_planner(config, args, is_compiled and _is_packed(job), job.peft_config is not None)
    plan = planner.update_plan(token_budget, row_length, free_bytes - fixed_bytes, copy_bytes)
    fixed_bytes += copy_bytes if plan.keeps_weight_copy else 0
    token_count = max(min(plan.token_budget, update_tokens), row_length)
    return fixed_bytes + planner.cost.get_bytes(token_count, plan.checkpointed_layers)


def _estimate_cpu_activation_bytes(job: TrainingJob, parameter_count: int, token_count: float) -> float:
    args, config = job.args, job.model_config.get_text_config()
    itemsize, layer_count = 2 if args.bf16 else FP32_BYTES, config.num_hidden_layers
    intermediate_size = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    is_memory_efficient = _is_packed(job) and args.uses_memory_efficient_layers
    # For its backward pass, a layer saves this many vectors of each size for each token.
    hidden_count, intermediate_count = (8, 2) if is_memory_efficient and job.peft_config is None else (16, 4)
    layer_bytes = (hidden_count * config.hidden_size + intermediate_count * intermediate_size) * itemsize
    layer_bytes += count_extra_layer_bytes(config, torch.bfloat16 if args.bf16 else torch.float32)
    logit_bytes = count_logit_copies(config) * itemsize * min(token_count * config.vocab_size, MAX_CPU_LOGITS)
    if args.checkpointing:  # the last term is the LM head's gradient and its 16-bit copy
        token_bytes = layer_bytes + layer_count * config.hidden_size * FP32_BYTES
        return logit_bytes + token_count * token_bytes + 1.5 * _estimate_lm_head_bytes(job)
    weight_copy_bytes = 0 if is_memory_efficient else parameter_count * itemsize
    return logit_bytes + token_count * layer_count * layer_bytes + weight_copy_bytes
