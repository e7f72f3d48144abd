"""`hydra/launcher=parallel`, which runs a sweep's jobs at the same time, one for each GPU or group of cores.

Hydra's basic launcher composes each job, whose task function returns a `DeferredJob`. This launcher then runs those.
"""

import logging
import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from hydra._internal.core_plugins.basic_launcher import BasicLauncher
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn

from grpo_ext.config.schema import TrainConfig
from grpo_ext.launch.subprocess_runner import JobFailedError, SubprocessPool
from grpo_ext.launch.sweep import PRELOADED_MODULE, Sweep
from grpo_ext.validation import Count, InputError, validate_value

logger = logging.getLogger(__name__)

_LOG_DIRECTORY = "logs"


@dataclass
class ParallelLauncherConfig:
    _target_: str = f"{__name__}.ParallelLauncher"
    cores_per_job: int | None = None  # by default 1, or with GPUs an equal fraction of the cores
    max_jobs: int | None = None  # by default as many as there are GPUs, or else groups of cores


class Slot(NamedTuple):
    """The resources of one running job."""

    gpu: str | None  # its entry of CUDA_VISIBLE_DEVICES
    thread_count: int


@dataclass
class DeferredJob:
    sweep: Sweep
    label: str
    action: Callable[[], Any]
    log_path: Path
    environment: dict[str, str]  # Hydra sets this and the next only while the task function runs
    working_directory: Path


class ParallelLauncher(BasicLauncher):
    def __init__(self, cores_per_job: int | None, max_jobs: int | None) -> None:
        super().__init__()
        self._cores_per_job, self._max_jobs = cores_per_job, max_jobs

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        returns = super().launch(job_overrides, initial_job_idx)
        if deferred := [each for each in returns if isinstance(each.return_value, DeferredJob)]:
            slots = plan_slots(_list_gpus(), os.process_cpu_count() or 1, self._cores_per_job)[: self._max_jobs]
            results = _run_jobs([each.return_value for each in deferred], slots)
            for job_return, result in zip(deferred, results, strict=True):
                job_return.return_value = result
        return returns


@cache
def register_parallel_launcher() -> None:
    Plugins.instance().register(ParallelLauncher)
    ConfigStore.instance().store("parallel", ParallelLauncherConfig, group="hydra/launcher")


def is_parallel_launcher(launcher_config: Any) -> bool:
    return launcher_config.get("_target_") == ParallelLauncherConfig._target_


def defer_job(
    hydra_config: Any, sweep: Sweep, label: str, action: Callable[[TrainConfig], Any], settings: TrainConfig
) -> DeferredJob:
    for name in ("cores_per_job", "max_jobs"):
        validate_value(f"hydra.launcher.{name}", hydra_config.launcher[name], Count | None)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("hydra/launcher=parallel gives each job one process; remove it, or do not use torchrun.")
    if settings.rollout.name == "vllm_server" and hydra_config.launcher.max_jobs != 1:
        raise InputError(
            "With hydra/launcher=parallel and rollout=vllm_server, jobs would sample from each other's weights. Set "
            "rollout=vllm or rollout=local, or hydra.launcher.max_jobs=1."
        )
    log_path = Path(hydra_config.runtime.cwd, hydra_config.sweep.dir, _LOG_DIRECTORY, f"{hydra_config.job.num}.log")
    return DeferredJob(sweep, label, partial(action, settings), log_path, dict(os.environ), Path.cwd())


def plan_slots(gpus: Sequence[str], core_count: int, cores_per_job: int | None) -> list[Slot]:
    if gpus:
        return [Slot(gpu, cores_per_job or max(core_count // len(gpus), 1)) for gpu in gpus]
    thread_count = cores_per_job or 1
    return [Slot(None, thread_count)] * max(core_count // thread_count, 1)


def _list_gpus() -> list[str]:
    import torch

    gpu_count, visible_gpus = torch.accelerator.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible_gpus.split(",")[:gpu_count] if visible_gpus else list(map(str, range(gpu_count)))


def _run_jobs(jobs: list[DeferredJob], slots: list[Slot]) -> list[Any]:
    """Start `jobs` in their order, each when one of `slots` is free, and return their results in that order."""
    waiting, free_slots, used_slots, results = deque(enumerate(jobs)), deque(slots), dict[int, Slot](), {}
    with SubprocessPool(PRELOADED_MODULE) as pool:
        while waiting or used_slots:
            if waiting and free_slots:
                index, job = waiting.popleft()
                slot = used_slots[index] = free_slots.popleft()
                logger.info("%s started, with its output in %s", job.label, job.log_path)
                pool.start_job(index, _run_job, job, slot)
            else:
                index, result = pool.wait_for_job()
                job = jobs[index]
                free_slots.append(used_slots.pop(index))
                logger.info("%s %s", job.label, "failed" if isinstance(result, JobFailedError) else "finished")
                results[index] = job.sweep.record_outcome(job.label, result)
    return [results[index] for index in range(len(jobs))]


def _run_job(job: DeferredJob, slot: Slot) -> Any:
    os.chdir(job.working_directory)
    os.environ |= job.environment | {"OMP_NUM_THREADS": str(slot.thread_count)}
    if slot.gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = slot.gpu
    job.log_path.parent.mkdir(exist_ok=True)
    with job.log_path.open("a") as log_file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log_file.fileno(), stream.fileno())
    import torch

    torch.set_num_threads(slot.thread_count)  # a preloaded PyTorch has already read OMP_NUM_THREADS
    return job.action()
