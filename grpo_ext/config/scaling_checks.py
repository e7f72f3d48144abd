"""Checks of the vLLM, sharding and remote storage settings, against each other and against this machine."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Protocol

from accelerate.utils import parse_flag_from_env
from trl.import_utils import is_vllm_available

from grpo_ext import hardware
from grpo_ext.config.defaults import DISTRIBUTED_MODES
from grpo_ext.config.fields import FIELDS
from grpo_ext.config.schedule import list_field_values
from grpo_ext.validation import InputError, check_choice, check_no_password

if TYPE_CHECKING:
    from grpo_ext.config.step_config import StepConfig

_SHARDABLE_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd")  # their state is shaped like the weights
_ROLLOUT_BY_VLLM_MODE = {"colocate": "vllm", "server": "vllm_server"}


def check_scaling(config: "StepConfig") -> None:
    """Reject the vLLM, sharding and URL settings in `config` that conflict with each other."""
    _check_vllm(config)
    mode = config.distributed
    check_choice("distributed", mode, DISTRIBUTED_MODES)
    if mode != "none" and config.optim not in _SHARDABLE_OPTIMIZERS:
        raise InputError(f"optim={config.optim} cannot be sharded by distributed={mode}; use adamw_torch_fused.")
    if mode != "none" and config.load_best_model_at_end:
        raise InputError(
            f"load_best_model_at_end does not work with distributed={mode}; unset it. "
            "The best checkpoint is kept regardless."
        )
    if mode != "none" and config.fp16:
        raise InputError(f"fp16=true does not work with distributed={mode}; use bf16, or distributed=none for DDP.")
    if mode == "fsdp" and config.offload:
        raise InputError("offload does not work with distributed=fsdp; use zero3.")
    if config.sync_ref_model and (mode == "zero3" or (mode == "none" and config.offload)):
        raise InputError(
            "sync_ref_model cannot update a reference model that is offloaded or sharded by zero3; use fsdp or zero2."
        )
    for url in filter(None, (config.remote_dir, config.vllm_server_base_url)):
        check_no_password(url)


def _check_vllm(config: "StepConfig") -> None:
    check_choice("vllm_mode", config.vllm_mode, _ROLLOUT_BY_VLLM_MODE)
    mode = config.vllm_mode if config.use_vllm else None
    for name, spec in sorted(FIELDS.items()):
        if spec.vllm_modes and mode not in spec.vllm_modes and getattr(config, name) != getattr(type(config), name):
            required_mode = spec.vllm_modes[0]
            raise InputError(
                f"{name} has no effect without rollout={_ROLLOUT_BY_VLLM_MODE[required_mode]} (in Python, "
                f"use_vllm=True, vllm_mode={required_mode!r})."
            )
    if config.use_vllm:
        get_logprobs_mode(config, *list_field_values(config, "temperature"))
    if config.vllm_enable_sleep_mode and config.use_cpu:
        raise InputError("vllm_enable_sleep_mode needs a GPU; leave it unset.")
    sets_cache_size = config.sampler_memory_gb not in (None, hardware.DEFAULT_SAMPLER_MEMORY_GB)
    if sets_cache_size and (mode == "server" or config.vllm_gpu_memory_utilization is not None):
        raise InputError(
            f"sampler_memory_gb={config.sampler_memory_gb} has no effect on a server (rollout=vllm_server), or "
            "if vllm_gpu_memory_utilization is set; unset sampler_memory_gb."
        )


def check_machine(args: "StepConfig") -> None:
    """Reject the settings in `args` that the launcher, the devices or the installed packages do not support."""
    for name, modes in (("DEEPSPEED", "zero2 or zero3"), ("FSDP", "fsdp")):
        if parse_flag_from_env(f"ACCELERATE_USE_{name}"):
            raise InputError(
                f"The launcher's {name} settings would not apply to the second model or the checkpoints. Launch with "
                f"torchrun or `accelerate launch --multi_gpu`, and set distributed to {modes}."
            )
    if args.n_gpu > 1:
        raise InputError(
            f"This one process sees {args.n_gpu} GPUs. Use them all with `torchrun --nproc_per_node {args.n_gpu}`, "
            "or one with CUDA_VISIBLE_DEVICES=0."
        )
    if args.device.type == "cuda" and find_spec("triton") is not None and not hardware.has_c_compiler():
        raise InputError("Training on a GPU uses Triton, which needs a C compiler. Install gcc, or set CC to one.")
    if args.compile_layers and not (args.share_prompts and hardware.has_cuda_kernels(args.device)):
        raise InputError("compile_layers=true needs share_prompts=true and an Ampere or newer NVIDIA GPU; unset it.")
    if args.distributed.startswith("zero") and find_spec("deepspeed") is None:
        raise InputError(f"distributed={args.distributed} needs DeepSpeed: pip install -e '.[deepspeed]', or use fsdp.")
    if args.use_vllm and not is_vllm_available():
        raise InputError("vLLM is not installed: pip install -e '.[vllm]', or use rollout=local.")
    if args.world_size % args.vllm_tensor_parallel_size:
        raise InputError(
            f"vllm_tensor_parallel_size={args.vllm_tensor_parallel_size} must divide the number of processes, which "
            f"is {args.world_size}; start one for each GPU with torchrun."
        )


def check_merged_adapter(args: "StepConfig", is_merged: bool) -> None:
    """Reject a vLLM sync that merges an adapter into 16-bit weights, where rounding removes most of its change."""
    if is_merged and args.use_vllm and (precision := args.precision) != "fp32":
        raise InputError(
            f"With {precision}=true, vLLM would receive the adapter merged into {precision} weights, where "
            "rounding removes most of its update. Use rollout=local (use_vllm=False in Python), or "
            "rollout=vllm_server with a server that has --enable-lora."
        )


def check_sharded_model(args: "StepConfig", is_quantized: bool) -> None:
    if is_quantized and args.distributed != "none":
        raise InputError(
            f"Quantized weights cannot be sharded by distributed={args.distributed}. Use distributed=none, which is "
            "DDP under a launcher, or peft=lora."
        )


class SamplingSettings(Protocol):
    """The settings that `StepConfig` and `Sampling` share."""

    @property
    def temperature(self) -> float: ...
    @property
    def top_k(self) -> int: ...
    @property
    def top_p(self) -> float: ...
    @property
    def min_p(self) -> float | None: ...


def get_logprobs_mode(sampling: SamplingSettings, *other_temperatures: float) -> str | None:
    """Return the `logprobs_mode` in which vLLM's log-probs equal the trainer's, or None if both modes do.

    No mode does if `sampling` combines a filter with a temperature other than 1, which raises `InputError`. An engine
    has one mode, which must also suit a schedule's `other_temperatures`.
    """
    has_filter = sampling.top_k or sampling.top_p < 1 or sampling.min_p
    has_temperature = {sampling.temperature, *other_temperatures} != {1}
    if has_filter and has_temperature:
        raise InputError(
            "vLLM reports log-probs before both the temperature and top_k, top_p and min_p, or after both, and the "
            "trainer needs them in between. Use a temperature of 1, or no filter, or the local sampler."
        )
    if has_filter:
        return "raw_logprobs"
    return "processed_logprobs" if has_temperature else None
