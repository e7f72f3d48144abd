"""Every process-wide patch of another library, each with the upstream behavior that requires it.

Importing this module changes nothing, and loads none of those libraries.
"""

import csv
import ctypes
import logging
import os
import platform
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_MAX_POLL_SECONDS = 2**31 // 1000 - 1  # `poll` takes a 32-bit count of milliseconds, which is 24 days


# Network access


def restrict_hub_kernels(allowed: bool) -> AbstractContextManager[Any]:
    """Return a context for `from_pretrained`, which on a GPU downloads and runs kernels from the Hub by default.

    The kernels stay enabled if `allowed` is true, or if the user has set `USE_HUB_KERNELS`.
    """
    from accelerate.utils import patch_environment

    return nullcontext() if allowed or "USE_HUB_KERNELS" in os.environ else patch_environment(USE_HUB_KERNELS="NO")


@cache
def import_bitsandbytes_offline() -> None:
    """Import bitsandbytes with `kernels` hidden, because on some CPUs its import runs a kernel from the Hub.

    Call this before TRL's trainer is imported or a quantized model is loaded, since both import bitsandbytes.
    """
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    with suppress(ModuleNotFoundError):  # it is a dependency only on Linux
        import_module("bitsandbytes")
    del sys.modules["kernels"]
    if kernels is not None:
        sys.modules["kernels"] = kernels


def disable_hub_telemetry() -> None:
    """Stop huggingface_hub from reporting usage, which it does by default. It reads the variable on import."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def limit_hub_timeouts() -> None:
    """Reduce a timeout that overflows `poll` in huggingface_hub's HTTP client. It reads the variables on import."""
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        if int(os.environ.get(name) or 0) > _MAX_POLL_SECONDS:
            os.environ[name] = str(_MAX_POLL_SECONDS)


def disable_vllm_telemetry() -> None:
    """Stop vLLM from reporting usage, which it does by default when an engine starts."""
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")


def disable_dataset_download_counts() -> None:
    """Stop `datasets.load_dataset` from reporting each download to a host other than the Hub."""
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False


def set_wandb_defaults(defaults: dict[str, str]) -> None:
    """Set `WANDB_NAME` for each name in `defaults`, because wandb's arguments would override the user's variables."""
    for name, value in defaults.items():
        os.environ.setdefault(f"WANDB_{name}", value)


# Data


def raise_csv_field_limit() -> None:
    """Let the `csv` module read cells of over 131,072 characters. Its limit is global, not an option of a reader."""
    csv.field_size_limit(2**31 - 1)


# Training


def suppress_deepspeed_cpu_warning() -> None:
    """Hide DeepSpeed's warning about a missing GPU, because accelerate imports it even in runs that do not use it."""
    logging.getLogger("DeepSpeed").addFilter(lambda record: "Setting accelerator to CPU" not in record.getMessage())


def configure_cpu_allocator() -> None:
    """Make glibc reuse freed memory, and limit oneDNN's kernel cache.

    By default glibc returns every large tensor to the OS, and a CPU step then spends much of its time on page faults.
    Each cached oneDNN kernel takes about 0.7 MB and fragments the heap, and a packed batch's shape is seldom repeated.
    oneDNN reads its limit before the first matmul.
    """
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "96")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "32")  # PyTorch's own cache of oneDNN kernels
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def replace_trl_model_loader(
    load_model: Callable[..., Any], add_adapter: Callable[..., Any]
) -> AbstractContextManager[Any]:
    """Return a context in which `trl.GRPOTrainer` calls `load_model` and `add_adapter`. It has no such arguments."""
    return patch.multiple("trl.trainer.grpo_trainer", create_model_from_path=load_model, get_peft_model=add_adapter)


@contextmanager
def override_fused_head_temperature(models: Iterable[Any], temperature: float) -> Iterator[None]:
    """Set the `temperature` of TRL's fused LM head in `models`, inside the block. TRL keeps it only in a closure."""
    forwards = [vars(module).get("forward") for model in models for module in model.modules()]
    cells = [
        forward.__closure__[forward.__code__.co_freevars.index("temperature")]
        for forward in forwards
        if forward and getattr(getattr(forward, "__code__", None), "co_name", None) == "_fused_forward"
    ]
    assert cells, "TRL's fused LM head has moved"
    with ExitStack() as stack:
        for cell in cells:
            stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
            cell.cell_contents = temperature
        yield


def wrap_modeling_functions(modeling: Any, wrappers: dict[str, Callable[..., Any]]) -> AbstractContextManager[Any]:
    """Return a context in which each function of the module `modeling` in `wrappers` is its wrapper's first argument.

    transformers has an interface for replacing attention, but none for the functions of its recurrent layers.
    """
    functions = vars(modeling)
    wrapped = {name: partial(wrapper, functions[name]) for name, wrapper in wrappers.items() if name in functions}
    return patch.multiple(modeling, **cast(dict[str, Any], wrapped))


def add_vllm_engine_arguments(arguments: dict[str, Any]) -> AbstractContextManager[Any]:
    """Return a context in which TRL's `VLLMGeneration` passes `arguments` to `vllm.LLM`. It forwards only a few."""
    from trl.generation import vllm_generation

    make_engine = vllm_generation.LLM
    return patch.object(vllm_generation, "LLM", lambda **trl_arguments: make_engine(**trl_arguments | arguments))


def preserve_process_group() -> AbstractContextManager[Any]:
    """Return a context for shutting down a vLLM engine, which would destroy the trainer's process group as well."""
    return patch("vllm.distributed.parallel_state.destroy_distributed_environment")


# Hydra


@contextmanager
def omit_multirun_file() -> Iterator[None]:
    """Stop Hydra's sweeper from saving multirun.yaml, which it has no option for.

    It would save the overrides unredacted, before any job can reject them. Each run's config.yaml is the record.
    """
    from omegaconf import OmegaConf

    save = OmegaConf.save

    def save_other_files(config: Any, file: Any, *arguments: Any, **options: Any) -> None:
        if isinstance(file, Path) and file.name == "multirun.yaml":
            file.unlink(missing_ok=True)  # Hydra would have overwritten it
        else:
            save(config, file, *arguments, **options)

    with patch.object(OmegaConf, "save", staticmethod(save_other_files)):
        yield


# lighteval 0.13


@contextmanager
def isolate_lighteval_import() -> Iterator[None]:
    """Import lighteval inside this block, which undoes the side effects of that import."""
    import torch

    os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # otherwise the import fails where git is not installed
    with torch.enable_grad():  # the import disables autograd for the process, and leaving this context restores it
        yield
    logging.getLogger("lighteval").setLevel(logging.ERROR)  # it warns about each completion that has no answer


@contextmanager
def register_lighteval_task(task: Any, examples: list[dict[str, Any]]) -> Iterator[None]:
    """Make the `LightevalTaskConfig` in `task` the only registered task, with `examples` as its test split."""
    import git
    from lighteval.tasks.lighteval_task import LightevalTask
    from lighteval.tasks.registry import Registry

    with (
        # The registry would import every built-in task, of which some download files and one fails.
        patch.object(Registry, "load_all_task_configs", lambda **options: {task.name: task}),
        patch.object(LightevalTask, "download_dataset_worker", lambda *task: {"test": list(map(dict, examples))}),
        # lighteval looks for its repository at its own path up to the first "src", and fails if that is no directory.
        patch.object(git, "Repo", side_effect=git.InvalidGitRepositoryError),
    ):
        yield
