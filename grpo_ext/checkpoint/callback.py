"""The life cycle of a run: where it resumes, when it saves, and what it saves when it fails."""

import errno
import logging
import math
import random
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler
from transformers import TrainerCallback, TrainerControl, TrainerState

from grpo_ext.checkpoint.branch import is_branch_point
from grpo_ext.checkpoint.manager import CheckpointManager, CheckpointSaveError
from grpo_ext.checkpoint.resume import ResumeState, format_finished_message
from grpo_ext.checkpoint.store import RunStore
from grpo_ext.config.step_config import StepConfig
from grpo_ext.processes import run_on_main_process
from grpo_ext.report.page import write_run_page
from grpo_ext.runs import disk
from grpo_ext.runs.counters import RunCounters
from grpo_ext.runs.directory import parse_step
from grpo_ext.runs.secrets import redact_secrets
from grpo_ext.runs.trackers.visibility import reject_public_destination
from grpo_ext.signals import SignalHandler, SignalInterruptError
from grpo_ext.training.model_set import ModelSet
from grpo_ext.training.run_logger import RunLoggerCallback
from grpo_ext.validation import DivergenceError, InputError, TrainingStoppedError

logger = logging.getLogger(__name__)

_RAISED_IN_EVERY_PROCESS = TrainingStoppedError | FloatingPointError
_TASK_SECTIONS = ("data", "prompt", "reward", "env")  # of the command line's settings; a branch records their changes


@dataclass(frozen=True)
class _StepSnapshot:
    """The state between two steps. It can be restored as long as no optimizer step has followed it."""

    optimizer_step_count: int
    counters: dict[str, Any]
    random_states: tuple[Any, Any, torch.Tensor]  # of Python, NumPy and PyTorch


class CheckpointCallback(TrainerCallback):
    """`load_random_state(checkpoint)` restores the generators, and `on_checkpoint()` is called after each save."""

    saving_enabled = True  # benchmarks disable it
    run_store: RunStore  # only in the main process, inside `manage_run`
    _state: TrainerState  # these two exist from `on_train_begin` on
    _scheduler: LRScheduler

    def __init__(
        self,
        manager: CheckpointManager,
        models: ModelSet,
        args: StepConfig,
        counters: RunCounters,
        run_logger: RunLoggerCallback,
        signal_handler: SignalHandler,
        load_random_state: Callable[[Path], None],
        on_checkpoint: Callable[[], None],
    ) -> None:
        self._manager, self._models, self._args, self._counters = manager, models, args, counters
        self._run_logger, self._run_directory = run_logger, run_logger.run_directory
        self._signal_handler = signal_handler
        self._load_random_state, self._on_checkpoint = load_random_state, on_checkpoint
        self._is_training, self._saved_step = False, 0
        self._snapshot: _StepSnapshot | None = None

    @contextmanager
    def manage_run(
        self, resume: str | bool | None, build_identity: Callable[[], dict[str, Any]]
    ) -> Iterator[ResumeState]:
        """Lock the run directory, and yield where training starts. After the block, save the model in `model/`."""

        def open_run() -> tuple[ResumeState, int | None]:
            reject_public_destination(vars(self._args))
            self.run_store = RunStore(self._args)
            sections = {key: value for key, value in self._run_logger.settings.items() if key in _TASK_SECTIONS}
            settings = redact_secrets(sections) | {"resolved": build_identity()}
            resume_state = stack.enter_context(self.run_store.acquire_run(resume, settings))
            return resume_state, self.run_store.retention.checkpoint_limit

        with ExitStack() as stack:
            resume_state, self._args.save_total_limit = run_on_main_process(open_run)
            if resume_state.is_finished:
                raise InputError(format_finished_message(self._run_directory.path))
            if resume_state.checkpoint is None and self._models.count_optimizer_steps():
                raise InputError(
                    "This trainer has already updated its weights, and there is no checkpoint; make a new trainer."
                )
            self._checkpoint = resume_state.checkpoint
            stack.callback(self._end_training)
            with self._finalize_run(), self._signal_handler.catch_signals(), self._save_on_failure():
                yield resume_state
                self._snapshot = None  # the best model may have been loaded
                if self.saving_enabled:
                    self._save_final_model()
                self._signal_handler.raise_if_pending()

    def save_checkpoint(self) -> None:
        step = self._state.global_step
        if step == self._saved_step:  # the Trainer asks again at the end of an epoch
            return
        self._update_best_checkpoint()
        self._run_logger.show_phase("saving")
        run_on_main_process(lambda: self.run_store.wait_for_disk_space(self._manager.estimate_checkpoint_bytes()))
        self._manager.save_checkpoint(self._run_directory.get_checkpoint_path(step), self._scheduler)
        self._saved_step = step
        run_on_main_process(lambda: self.run_store.handle_new_checkpoint())
        self._on_checkpoint()

    # The Trainer's events

    def on_train_begin(self, args: StepConfig, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._state, self._scheduler = state, kwargs["lr_scheduler"]
        self._is_training, self._saved_step = True, state.global_step
        if self._checkpoint is not None:
            self._load_random_state(self._checkpoint)
            if is_branch_point(self._checkpoint, args.output_dir):  # `state` has the parent's intervals and best score
                state.compute_steps(args, state.max_steps)
                state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        self._update_best_checkpoint()
        # A killed run may have left checkpoints that are not pruned or not uploaded.
        run_on_main_process(lambda: self.run_store.handle_new_checkpoint())
        has_tokens_left = self._counters.get_remaining_tokens(args.max_generated_tokens) > 0
        if self.saving_enabled and state.global_step < state.max_steps and has_tokens_left:
            self._check_disk_space()

    def on_step_begin(self, args: StepConfig, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._take_snapshot()  # again, because an evaluation's reward functions may have drawn random numbers

    def on_step_end(self, args: StepConfig, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._take_snapshot()

    def on_evaluate(self, args: StepConfig, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """Save a new best checkpoint, whether or not a save is due."""
        step = state.global_step
        if self._get_valid_snapshot() and args.save_strategy in ("steps", "epoch"):
            control.should_save |= run_on_main_process(lambda: self.run_store.find_best_step(step)) == step
        elif self._is_training and step == self._saved_step:  # the evaluation that was pending in a resumed checkpoint
            self._update_best_checkpoint()

    # Saving

    def _check_disk_space(self) -> None:
        manager, path = self._manager, self._run_directory.path
        saves_checkpoints = self._args.save_strategy != "no"
        size_bytes = manager.estimate_checkpoint_bytes() if saves_checkpoints else manager.estimate_model_bytes()
        run_on_main_process(lambda: self.run_store.wait_for_disk_space(size_bytes))
        if (free_bytes := run_on_main_process(lambda: disk.get_free_bytes(path))) < size_bytes:
            raise CheckpointSaveError(
                f"One save takes {disk.format_size(size_bytes)}, and {path} has {disk.format_size(free_bytes)} free. "
                "Free up disk space, or choose another output_dir."
            )

    def _save_final_model(self) -> None:
        run_on_main_process(lambda: self._write_report(is_finished=True))  # first, because `model/` marks the end
        run_on_main_process(lambda: self.run_store.wait_for_disk_space(self._manager.estimate_model_bytes()))
        self._manager.save_final_model(self._run_directory.model_path)
        run_on_main_process(lambda: self._run_directory.write_status(is_finished=True))

    def _update_best_checkpoint(self) -> None:
        """Set the path for `load_best_model_at_end`. The one in a checkpoint's state may be another machine's."""
        if self._args.metric_for_best_model and (
            best_step := run_on_main_process(lambda: self.run_store.find_best_step(self._state.global_step))
        ):
            self._state.best_model_checkpoint = str(self._run_directory.get_checkpoint_path(best_step))

    def _write_report(self, is_finished: bool) -> None:
        try:
            if self.saving_enabled and self._run_directory.has_run():
                write_run_page(self._run_directory, is_finished)
        except OSError as error:  # a full disk must not hide why the run ended, or delay its upload
            logger.warning("%s could not be written: %s", self._run_directory.report_path, error)

    # Failures

    @contextmanager
    def _save_on_failure(self) -> Iterator[None]:
        """Save the last finished step after an error, if no optimizer step followed it and all ranks raised."""
        try:
            yield
        except Exception as error:
            can_save = self.saving_enabled and not isinstance(error, CheckpointSaveError | DivergenceError)
            is_collective = isinstance(error, _RAISED_IN_EVERY_PROCESS) or self._args.world_size == 1
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                error.add_note(f"The disk that holds {self._run_directory.path} is full; free up disk space.")
            elif can_save and is_collective and (snapshot := self._get_valid_snapshot()):
                self._restore_snapshot(snapshot)
                try:
                    self.save_checkpoint()
                except CheckpointSaveError as save_error:
                    error.add_note(str(save_error))
            raise

    @contextmanager
    def _finalize_run(self) -> Iterator[None]:
        """Finish the upload however the block ends. A deferred signal then ends the process with its usual status."""
        try:
            yield
        except Exception as error:
            if isinstance(error, _RAISED_IN_EVERY_PROCESS):
                # The other ranks wait, because a launcher kills every rank as soon as one exits.
                run_on_main_process(partial(self._finalize_failed_run, error))
            elif self._args.process_index == 0:
                self._finalize_failed_run(error)
            if isinstance(error, SignalInterruptError):
                number = error.signal_number
                raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number) from None
            raise
        run_on_main_process(lambda: self.run_store.finish_upload())

    def _finalize_failed_run(self, error: Exception) -> None:
        self._run_logger.close(failed=True)
        max_step = self._state.global_step - isinstance(error, DivergenceError) if self._is_training else math.inf
        usable = [path for path in self._run_directory.list_checkpoints() if parse_step(path.name) <= max_step]
        if self.saving_enabled and not self._run_directory.model_path.exists():
            error.add_note(f"The last good checkpoint is {usable[-1]}." if usable else "There is no checkpoint yet.")
        if isinstance(error, SignalInterruptError):  # it is replaced by an exception that has no message
            logger.error(" ".join([str(error), *getattr(error, "__notes__", ())]))
        self._write_report(is_finished=False)
        try:
            self.run_store.finish_upload()
        except TrainingStoppedError as upload_error:
            logger.error(upload_error)

    def _end_training(self) -> None:
        self._is_training, self._snapshot = False, None
        self._run_logger.close()

    def _take_snapshot(self) -> None:
        random_states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._snapshot = _StepSnapshot(self._models.count_optimizer_steps(), self._counters.state_dict(), random_states)

    def _get_valid_snapshot(self) -> _StepSnapshot | None:
        snapshot = self._snapshot
        return snapshot if snapshot and snapshot.optimizer_step_count == self._models.count_optimizer_steps() else None

    def _restore_snapshot(self, snapshot: _StepSnapshot) -> None:
        self._counters.load_state_dict(snapshot.counters)
        python_state, numpy_state, torch_state = snapshot.random_states
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
