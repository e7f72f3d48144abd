"""Synchronization of a run directory with its remote copy: a download before training, and uploads during it."""

import logging
import re
import shutil
import threading
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from grpo_ext.checkpoint.lease import LeaseLostError, RemoteLease
from grpo_ext.checkpoint.remote import REMOTE_MARKER_FILE, ChecksumError, RemoteStorage
from grpo_ext.checkpoint.resume import validate_setting_changes
from grpo_ext.checkpoint.retention import RetentionPolicy
from grpo_ext.checkpoint.rollout_sync import RolloutSync
from grpo_ext.runs import disk
from grpo_ext.runs.directory import STATUS_FILE, parse_finished_step, parse_step
from grpo_ext.runs.integrity import find_corruption, find_newest_intact_checkpoint
from grpo_ext.validation import InputError, TrainingStoppedError

logger = logging.getLogger(__name__)

_MAX_RETRY_DELAY = 60  # seconds between retries during an outage


class CheckpointUploader:
    """Uploads in a background thread.

    A local or remote checkpoint is pruned only after every retained checkpoint has been verified in the remote copy.
    """

    def __init__(self, url: str, retention: RetentionPolicy, timeout: float) -> None:
        """Connect to `url`. `wait_for_upload` tolerates failing uploads for `timeout` seconds."""
        self.retention, self.run_directory, self.timeout = retention, retention.run_directory, timeout
        self._lease = RemoteLease(url, self.run_directory.path)
        self.remote = RemoteStorage(url, self._lease.verify)
        self._rollout_sync = RolloutSync(self.remote, self.run_directory.rollouts_path)
        self._condition = threading.Condition()
        self._requested_sync_count = self._completed_sync_count = 0
        self._last_error: Exception | None = None  # None if the latest attempt succeeded
        self._failure_count = 0
        self._thread: threading.Thread | None = None

    def validate_remote(self, settings: dict[str, Any], compare_inputs: bool) -> dict[str, Any]:
        """Return the remote config.yaml, if any. Raise InputError if the URL holds anything but a copy of this run."""
        setting = f"remote_dir={self.remote.url}"
        if isinstance(self.remote.fs, LocalFileSystem):
            remote_path, local_path = Path(self.remote.root).resolve(), self.run_directory.path.resolve()
            if remote_path.is_relative_to(local_path) or local_path.is_relative_to(remote_path):
                raise InputError(
                    f"{setting} must lie outside output_dir={self.run_directory.path}, and must not contain it. "
                    "Choose another remote_dir."
                )
        with self.remote.translate_errors():
            names = self.remote.list_names()
            if REMOTE_MARKER_FILE not in names and any(not name.startswith(".") for name in names):
                raise InputError(
                    f"{setting} holds files that no run has uploaded. Choose an empty remote_dir. To resume a run "
                    "directory that was copied manually, make it the output_dir."
                )
            config = self.remote.read_config()
        validate_setting_changes(config, settings, setting, compare_inputs)
        return config

    def restore_run(self) -> None:
        """Lease the remote copy. If it is newer, download its records, newest and best checkpoints, and model."""
        directory, remote = self.run_directory, self.remote
        with remote.translate_errors():
            self._lease.acquire()
            remote.write_marker()
            remote_steps = remote.list_complete_directories()
            finished_step = parse_finished_step(remote.read_bytes(STATUS_FILE))
            if not self._has_later_weights(remote_steps) and (finished_step or 0) <= directory.read_last_step():
                return
            logger.info(f"downloading the run from {remote.url}")
            directory.archive_final_model()  # the run was extended on another machine
            directory.write_status(is_finished=False)
            names = remote.list_names()
            for path in reversed(directory.record_paths):
                if path.name in names:
                    remote.download_file(path, path.name)
            self._rollout_sync.download_changes()
            corrupt_names = self._download_directories(remote_steps)
            if (
                remote_steps
                and not directory.list_models()
                and find_newest_intact_checkpoint(directory.list_checkpoints())[0] is None
            ):
                raise InputError(
                    f"Every checkpoint and model in remote_dir={remote.url} is damaged. To train from the start, "
                    "choose another remote_dir."
                )
            for name in corrupt_names:
                remote.delete_manifest(name)
            directory.write_status(is_finished=not corrupt_names and finished_step == directory.read_last_step())

    def _has_later_weights(self, remote_steps: dict[str, int]) -> bool:
        """Return whether any of `remote_steps` is later than every local model and intact checkpoint."""
        step = max(remote_steps.values(), default=0)
        if step <= max(self.run_directory.list_models().values(), default=0):
            return False
        checkpoints = [path for path in self.run_directory.list_checkpoints() if parse_step(path.name) >= step]
        return find_newest_intact_checkpoint(checkpoints)[0] is None

    def _download_directories(self, remote_steps: dict[str, int]) -> list[str]:
        """Download the best checkpoint, the newest intact one and the model, and return the names of corrupt ones.

        The newest come last, so that an interrupted download is repeated at the next start.
        """
        corrupt_names = []

        def try_download(path: Path) -> bool:
            try:
                if not path.exists() or (path != self.run_directory.model_path and find_corruption(path)):
                    self.remote.download_directory(path)
            except ChecksumError as error:
                logger.warning(f"in remote_dir={self.remote.url}, {error}; skipping {path.name}")
                corrupt_names.append(path.name)
            return path.name not in corrupt_names

        steps = sorted(step for name, step in remote_steps.items() if name.startswith("checkpoint-"))
        if (best_step := self.retention.find_best_step(steps)) is not None and best_step != steps[-1]:
            try_download(self.run_directory.get_checkpoint_path(best_step))
        for step in reversed(steps):
            if try_download(self.run_directory.get_checkpoint_path(step)):
                break
        if remote_steps.get("model") == max(remote_steps.values(), default=0):
            try_download(self.run_directory.model_path)
        return corrupt_names

    def request_upload(self) -> None:
        """Schedule an upload of the directory's current state, without waiting for it."""
        with self._condition:
            self._raise_if_lease_lost()
            self._requested_sync_count += 1
            self._condition.notify_all()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run_upload_loop, daemon=True)
                self._thread.start()

    def wait_for_upload(self) -> None:
        """Block until the requested uploads are complete. `timeout` limits failing uploads, not slow ones."""
        deadline = time.monotonic() + self.timeout
        with self._condition:
            previous_failure_count = self._failure_count
            while self._completed_sync_count < self._requested_sync_count:
                self._raise_if_lease_lost()
                if self._failure_count > previous_failure_count and time.monotonic() > deadline:
                    raise TrainingStoppedError(
                        f"The upload to remote_dir={self.remote.url} keeps failing: {self._last_error!r}. The files in "
                        f"{self.run_directory.path} are intact. Repeat the command to retry the upload."
                    )
                previous_failure_count = self._failure_count
                self._condition.wait()

    def _raise_if_lease_lost(self) -> None:
        if isinstance(self._last_error, LeaseLostError):
            raise LeaseLostError(*self._last_error.args)

    def close(self) -> None:
        """Stop retrying uploads and release the lease."""
        with self._condition:
            self._requested_sync_count = self._completed_sync_count
            self._condition.notify_all()
        self._lease.release()

    def _run_upload_loop(self) -> None:
        retry_delay = 1
        while True:
            with self._condition:
                requested_count = self._requested_sync_count
                if self._completed_sync_count >= requested_count or isinstance(self._last_error, LeaseLostError):
                    self._thread = None
                    return
            try:
                self._sync_remote()
                error = None
            except Exception as failure:  # each storage client has its own exception types
                error = failure
            if error is not None and self._last_error is None and not isinstance(error, LeaseLostError):
                logger.warning(f"the upload to remote_dir={self.remote.url} failed, and will be retried: {error!r}")
            with self._condition:
                self._last_error = error
                if error is None:
                    self._completed_sync_count = requested_count
                else:
                    self._failure_count += 1
                self._condition.notify_all()
                if error is not None:
                    self._condition.wait(retry_delay)
            retry_delay = 1 if error is None else min(2 * retry_delay, _MAX_RETRY_DELAY)

    def _sync_remote(self) -> None:
        # The status is read before the model is listed and written after it, so it never claims a missing model.
        status = self.run_directory.status_path.read_bytes() if self.run_directory.status_path.exists() else None
        remote, (retained, prunable) = self.remote, self.retention.partition_checkpoints()
        expected_steps = {path: parse_step(path.name) for path in reversed(retained)} | self.run_directory.list_models()
        remote_steps = remote.list_complete_directories()
        archived_model = self.run_directory.path / f"model-{remote_steps.get('model')}"
        if (
            archived_model in expected_steps
            and expected_steps.get(self.run_directory.model_path) != remote_steps["model"]
        ):
            # The run is being extended. Together with the new config.yaml, `model/` would mark it as finished.
            if archived_model.name not in remote_steps:
                remote.upload_directory(archived_model, remote_steps["model"])
            remote.delete_file(STATUS_FILE)
            remote.delete_directory("model")
            remote_steps[archived_model.name] = remote_steps.pop("model")
        with TemporaryDirectory() as staging_directory:
            # Each record file is copied first, because training keeps appending to it.
            for path in filter(Path.exists, reversed(self.run_directory.record_paths)):
                remote.upload_file(Path(shutil.copy(path, staging_directory)), path.name)
        self._rollout_sync.upload_changes()
        for path, step in expected_steps.items():
            if remote_steps.get(path.name) != step:
                remote.upload_directory(path, step)
                remote_steps[path.name] = step
        if status is not None:
            remote.write_bytes(STATUS_FILE, status)
        for path in prunable:
            if path.exists():
                disk.remove_atomically(path)
        steps = {step for name, step in remote_steps.items() if name.startswith("checkpoint-")}
        retained_steps = steps - self.retention.find_prunable_steps(steps)
        for name in remote.list_names():  # includes incomplete checkpoints that an outage left
            if re.fullmatch(r"checkpoint-\d+", name) and parse_step(name) not in retained_steps:
                remote.delete_directory(name)
