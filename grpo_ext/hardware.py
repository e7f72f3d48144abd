"""Queries of the machine's devices, memory and compilers."""

import os
import shutil
from functools import cache
from importlib.util import find_spec

import psutil
import torch
from accelerate.utils import get_int_from_env

DEFAULT_SAMPLER_MEMORY_GB = 4.0  # for vLLM, and for the local sampler on any device but a CUDA one


def has_accelerator() -> bool:
    return torch.accelerator.is_available()


def has_cuda_and_vllm() -> bool:
    """Return whether this machine meets the conditions under which `rollout=auto` can select vLLM."""
    return torch.cuda.is_available() and find_spec("vllm") is not None


def get_memory_capacity(device: torch.device) -> float:
    """Return the total bytes of `device`'s memory that this process may use."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        return total * torch.cuda.get_per_process_memory_fraction(device.index)
    return psutil.virtual_memory().total / get_int_from_env(["LOCAL_WORLD_SIZE"], 1)


def get_free_memory(device: torch.device) -> float:
    """Return the bytes that PyTorch can still allocate on a CUDA `device`, including the blocks that it has cached."""
    statistics = torch.cuda.memory_stats(device)
    reserved, allocated, fragmented = (
        statistics.get(f"{name}_bytes.all.current", 0) for name in ("reserved", "allocated", "inactive_split")
    )
    unreserved: float = torch.cuda.mem_get_info(device)[0]
    if torch.cuda.get_per_process_memory_fraction(device.index) < 1:
        unreserved = min(unreserved, get_memory_capacity(device) - reserved)
    return unreserved + reserved - allocated - fragmented


@cache
def has_cuda_kernels(device: torch.device) -> bool:
    """Return whether `device` runs the Triton kernels and FlashAttention, which need an NVIDIA GPU from Ampere on."""
    return (
        device.type == "cuda"
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and find_spec("triton") is not None
        and has_c_compiler()
    )


def has_c_compiler() -> bool:
    """Return whether Triton finds the compiler with which it builds its kernel launchers."""
    return bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))


def has_native_bf16(use_cpu: bool) -> bool:
    """Return whether the hardware multiplies bf16 natively. Emulated bf16 is slower than fp32."""
    if use_cpu:
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
