"""The execution of a sweep's jobs. A failure is recorded, and the remaining jobs still run."""

import logging
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID, uuid4

from grpo_ext.config.fields import is_memory_setting
from grpo_ext.launch.subprocess_runner import JobFailedError, make_job_error, run_in_subprocess
from grpo_ext.runs.directory import compute_json_digest
from grpo_ext.validation import TrainingStoppedError

logger = logging.getLogger(__name__)

PRELOADED_MODULE = "grpo_ext.launch.training"
_PROCESS_UUID = uuid4()


def make_default_sweep_directory(arguments: list[str]) -> str:
    """Return a path that depends only on the command-line `arguments`, so that a repeated command finds its runs."""
    overrides = [
        argument
        for argument in arguments
        if argument not in ("-m", "--multirun") and not _is_excluded_from_sweep_name(argument)
    ]
    experiments = [override.partition("=")[2] for override in overrides if override.startswith("experiment=")]
    swept_keys = [override.partition("=")[0] for override in overrides if "," in override]
    name = re.sub(r"[^\w.]+", "-", " ".join(experiments + swept_keys)).strip("-")[:60] or "sweep"
    return f"multirun/{name}-{compute_json_digest(overrides)[:8]}"


def _is_excluded_from_sweep_name(argument: str) -> bool:
    key, _, value = argument.lstrip("+").partition("=")
    is_memory = is_memory_setting(key.rpartition(".")[2]) and "," not in value
    is_tracking = key.partition(".")[0] == "logger" and "," not in value
    return is_memory or is_tracking or key.startswith(("hydra.launcher", "hydra/launcher", "hydra.sweeper.n_trials"))


@dataclass
class Sweep:
    """Runs jobs, and records which of them failed."""

    outcomes: dict[str, JobFailedError | None] = field(default_factory=dict)  # by job label; None is a success
    _owner_process_uuid: UUID = field(default_factory=lambda: _PROCESS_UUID)

    def run_job(self, label: str, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            if self._is_in_launcher_process():
                result = _run_in_process(action, arguments, (Exception,))
            elif int(os.environ.get("WORLD_SIZE", 1)) > 1:
                # The ranks stay synchronized only after an error that all of them raise.
                result = _run_in_process(action, arguments, (TrainingStoppedError, FloatingPointError))
            else:
                result = run_in_subprocess(action, *arguments, imports=PRELOADED_MODULE)
        except JobFailedError as error:
            result = error
        return self.record_outcome(label, result)

    def record_outcome(self, label: str, result: Any) -> Any:
        """Record the `result` of the job `label`, which is a `JobFailedError` if it failed, and return its score."""
        if isinstance(result, JobFailedError):
            return self.record_failure(label, result)
        self.outcomes[label] = None
        return result

    def record_failure(self, label: str, error: JobFailedError) -> float:
        """Record that the job `label` failed with `error`, and return NaN, which Optuna treats as a failed trial."""
        if self._is_in_launcher_process():
            raise error
        logger.error("error: %s", error)
        self.outcomes[label] = error
        return math.nan

    def _is_in_launcher_process(self) -> bool:
        """Return whether a launcher such as submitit started this process, and so reports the job's failure itself."""
        return self._owner_process_uuid != _PROCESS_UUID

    def exit_on_failure(self) -> None:
        """Exit with a summary if any job failed."""
        labels_by_message: dict[str, list[str]] = {}
        for label, error in self.outcomes.items():
            if error is not None:
                labels_by_message.setdefault(str(error), []).append(label)
        if labels_by_message:
            lines = [f"- {'; '.join(labels)}: {message}" for message, labels in labels_by_message.items()]
            summary = f"{sum(map(len, labels_by_message.values()))} of {len(self.outcomes)} jobs failed"
            raise SystemExit("\n".join([f"error: {summary}. Repeating the command keeps the finished jobs.", *lines]))


def _run_in_process(
    action: Callable[..., Any], arguments: tuple[Any, ...], recoverable_errors: tuple[type[Exception], ...]
) -> Any:
    try:
        return action(*arguments)
    except recoverable_errors as error:
        job_error = make_job_error(error)
    raise job_error  # outside the handler, so that it does not reference the original traceback
