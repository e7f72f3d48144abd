"""One interface to a run's directory and its remote copy, used only by the main process."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpo_ext.checkpoint.resume import NoIntactCheckpointError, ResumeState, resolve_resume_state
from grpo_ext.checkpoint.retention import RetentionPolicy
from grpo_ext.checkpoint.uploader import CheckpointUploader
from grpo_ext.config.defaults import DEFAULT_CHECKPOINT_LIMIT
from grpo_ext.runs import disk
from grpo_ext.runs.directory import RunDirectory, parse_step, rename_without_overwriting
from grpo_ext.validation import InputError, TrainingStoppedError

if TYPE_CHECKING:
    from grpo_ext.config.step_config import StepConfig

logger = logging.getLogger(__name__)


class RunStore:
    def __init__(self, args: "StepConfig") -> None:
        assert args.output_dir is not None  # the config fills in a default when it is created
        self.run_directory = RunDirectory(args.output_dir)
        limit, lower_is_better = args.save_total_limit, args.greater_is_better is False
        self.retention = RetentionPolicy(self.run_directory, limit, args.metric_for_best_model, lower_is_better)
        self._remote_url, self._resumed_checkpoint = args.remote_dir, args.resume_from_checkpoint
        self._uploader: CheckpointUploader | None = None
        if args.remote_dir is not None:
            self._uploader = CheckpointUploader(args.remote_dir, self.retention, args.remote_timeout)

    def read_saved_config(self) -> dict[str, Any]:
        """Return the local config.yaml, or else that of the remote copy, or else an empty dict."""
        return self.run_directory.read_config() or (
            self._uploader.validate_remote({}, compare_inputs=False) if self._uploader else {}
        )

    def read_resumed_config(self) -> dict[str, Any]:
        """Return the config.yaml of the run that is resumed or branched from, or else an empty dict."""
        config, resume = self.read_saved_config(), self._resumed_checkpoint
        if not config and isinstance(resume, str):
            return RunDirectory(Path(resume).expanduser().parent).read_config()
        return config

    def find_resume_state(self, resume: str | bool | None, settings: dict[str, Any]) -> ResumeState:
        """Return where the run would start, based on the local checkpoints. Nothing is downloaded or written."""
        remote_config = self._uploader.validate_remote(settings, compare_inputs=not resume) if self._uploader else {}
        if remote_config and resume and not self.run_directory.list_checkpoints():
            if resume not in (True, remote_config["resolved"]["args"]["resume_from_checkpoint"]):
                raise InputError(
                    f"remote_dir={self._remote_url} already holds a run. To branch from "
                    f"resume_from_checkpoint={resume}, choose another remote_dir."
                )
            resume = None  # the run's checkpoints may all be in the remote copy
        try:
            return resolve_resume_state(self.run_directory, resume, settings)
        except NoIntactCheckpointError:
            if not remote_config:
                raise
            return ResumeState()  # the remote copy may have intact checkpoints

    @contextmanager
    def acquire_run(self, resume: str | bool | None, settings: dict[str, Any]) -> Iterator[ResumeState]:
        """Lock the directory, lease the remote copy, download any newer state, and yield where the run starts."""
        self.find_resume_state(resume, settings)
        with self.run_directory.acquire_lock():
            try:
                if self._uploader is not None:
                    self._uploader.restore_run()
                resume_state = resolve_resume_state(self.run_directory, resume, settings)
                for checkpoint, corruption in resume_state.corrupt_checkpoints.items():
                    path = rename_without_overwriting(checkpoint, checkpoint.with_name(f"{checkpoint.name}.damaged"))
                    logger.warning(f"{corruption}; {checkpoint.name} is renamed to {path.name} and not used")
                self._restore_retention_limit(resume_state)
                if resume_state.is_finished:
                    self.run_directory.write_status(is_finished=True)
                    self.finish_upload()
                yield resume_state
            finally:
                if self._uploader is not None:
                    self._uploader.close()

    def _restore_retention_limit(self, resume_state: ResumeState) -> None:
        """Keep the stored `save_total_limit` of a finished run, and a stored `None` against the default limit."""
        stored_limit = self.run_directory.read_args().get("save_total_limit", DEFAULT_CHECKPOINT_LIMIT)
        is_default = self.retention.checkpoint_limit == DEFAULT_CHECKPOINT_LIMIT
        if resume_state.is_finished or (stored_limit is None and is_default and self.run_directory.list_checkpoints()):
            self.retention.checkpoint_limit = stored_limit
            resume_state.changes[:] = [text for text in resume_state.changes if "save_total_limit" not in text]

    def find_best_step(self, current: int) -> int | None:
        """Return the step with the best held-out score among the checkpoints and the `current` step."""
        return self.retention.find_best_step(
            {current, *(parse_step(path.name) for path in self.run_directory.list_checkpoints())}
        )

    def wait_for_disk_space(self, size: float) -> None:
        """If fewer than `size` bytes are free, wait for the upload, after which old checkpoints are pruned."""
        if self._uploader is not None and disk.get_free_bytes(self.run_directory.path) < size:
            with suppress(TrainingStoppedError):  # the save itself then reports the lack of disk space
                self._uploader.wait_for_upload()

    def handle_new_checkpoint(self) -> None:
        if self._uploader is None:
            self.retention.prune_checkpoints()
        else:
            self._uploader.request_upload()

    def finish_upload(self) -> None:
        if self._uploader is not None and self.run_directory.config_path.exists():
            self._uploader.request_upload()
            self._uploader.wait_for_upload()
