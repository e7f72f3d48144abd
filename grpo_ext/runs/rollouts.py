"""A run's training rollouts, as one Parquet file per step. docs/runs.md describes the columns."""

import logging
import os
import re
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from grpo_ext.runs import disk

logger = logging.getLogger(__name__)

ROLLOUTS_DIRECTORY = "rollouts"
REWARD_COLUMN_PREFIX = "rewards/"
ROLLOUT_FILE_NAME = re.compile(r"step-(\d+)\.parquet")


def list_rollout_files(directory: Path) -> dict[int, str]:
    """Return the name of each step's file in `directory`, in step order."""
    names = os.listdir(directory) if directory.is_dir() else []  # noqa: PTH208 (a Path for each step is slow)
    files = {int(match[1]): match[0] for match in map(ROLLOUT_FILE_NAME.fullmatch, names) if match}
    return {step: files[step] for step in sorted(files)}


def remove_later_rollouts(directory: Path, step: int) -> None:
    """Delete the files of the steps after `step`, and any partial file that a killed process left."""
    disk.remove_temporary_paths(directory)
    for file_step, name in list_rollout_files(directory).items():
        if file_step > step:
            (directory / name).unlink()


def get_verdict(record: dict[str, Any], correct: float | None) -> Any:
    """Return the verdict that a reward function logged in a completion's `record`, or else that of `correct`."""
    logged = (value for name, value in record.get("extra", {}).items() if name.endswith("_verdict") and value)
    return next(logged, None if correct is None else "right" if correct else "wrong")


class RolloutWriter:
    """Writes steps to `directory`, and keeps their total size within `max_bytes` by thinning the earlier steps."""

    def __init__(self, directory: Path, max_bytes: float) -> None:
        self._directory, self._max_bytes = directory, max_bytes
        self._sizes = {step: self._get_path(step).stat().st_size for step in list_rollout_files(directory)}
        self._total_bytes, self._has_reported_limit = sum(self._sizes.values()), False

    def write_step(self, step: int, table: pa.Table) -> None:
        """Write `table` as the file of `step`. It is renamed into place, and flushed only with the next checkpoint."""
        stream = pa.BufferOutputStream()
        pq.write_table(
            table, stream, compression="zstd", use_dictionary=False, write_statistics=["step"], store_schema=False
        )
        content = stream.getvalue()
        if content.size > self._max_bytes:
            self._report_limit(f"step {step} alone exceeds it, and such steps are not stored")
            return
        while self._total_bytes + content.size > self._max_bytes:
            self._report_limit("the stored steps are thinned evenly from now on")
            self._remove_step(min(self._sizes, key=_get_retention_priority))
        self._directory.mkdir(exist_ok=True)
        temporary_path = disk.get_temporary_path(self._get_path(step))
        temporary_path.write_bytes(content)
        temporary_path.replace(self._get_path(step))
        self._sizes[step] = content.size
        self._total_bytes += content.size

    def _remove_step(self, step: int) -> None:
        self._get_path(step).unlink(missing_ok=True)
        self._total_bytes -= self._sizes.pop(step)

    def _report_limit(self, consequence: str) -> None:
        if not self._has_reported_limit:
            self._has_reported_limit = True
            logger.warning(f"{self._directory} has reached rollout_storage_gb={self._max_bytes / 1e9:g}: {consequence}")

    def _get_path(self, step: int) -> Path:
        return self._directory / f"step-{step:06d}.parquet"


def _get_retention_priority(step: int) -> tuple[bool, int, int]:
    """Return a key that sorts the odd steps first, then the odd multiples of 2, of 4 and so on, and step 1 last."""
    return step == 1, step & -step, step
