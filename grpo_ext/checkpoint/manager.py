"""The contents of a checkpoint, and writing it atomically so that a failure damages no earlier file."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object, is_peft_model
from safetensors import SafetensorError
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from grpo_ext.checkpoint.base_weights import BaseWeights
from grpo_ext.checkpoint.branch import is_branch_point
from grpo_ext.config.step_config import StepConfig
from grpo_ext.distributed import gather_full_state_dict
from grpo_ext.models.composite import write_processor_files
from grpo_ext.models.deferred import copy_weights
from grpo_ext.models.identity import BASE_IDENTITY_FILE
from grpo_ext.models.memory import count_optimizer_bytes, count_saved_bytes
from grpo_ext.processes import run_on_main_process
from grpo_ext.runs import disk
from grpo_ext.runs.counters import RunCounters
from grpo_ext.runs.directory import STATE_FILE, RunDirectory
from grpo_ext.runs.integrity import write_checksums
from grpo_ext.training.model_set import ModelSet
from grpo_ext.validation import InputError, TrainingStoppedError

Writer = Callable[[], None]

_OPTIMIZER_FILE, _SCHEDULER_FILE, _REFERENCE_FILE = "optimizer.pt", "scheduler.pt", "reference.pt"
_COUNTERS_KEY = "RunCounters"  # in the `stateful_callbacks` of trainer_state.json
_SIZE_MARGIN = 1.02  # for the tokenizer and other small files


class CheckpointSaveError(TrainingStoppedError):
    pass


@dataclass(frozen=True)
class Serializers:
    """The functions for the files whose format transformers' Trainer defines. Each takes a path."""

    save_pretrained: Callable[[Path, dict[str, Tensor] | None], None]  # with the state dict, unless it is the model's
    save_random_state: Callable[[Path], None]
    save_trainer_state: Callable[[Path, dict[str, Any]], None]  # with more entries for `stateful_callbacks`


class CheckpointManager:
    """Every process calls these methods. Sharded tensors are gathered, and the main process writes them.

    Only the main process has `base_weights`.
    """

    def __init__(
        self,
        models: ModelSet,
        args: StepConfig,
        counters: RunCounters,
        serializers: Serializers,
        base_weights: BaseWeights | None,
    ) -> None:
        self._models, self._args, self._counters = models, args, counters
        self._serializers, self._base_weights = serializers, base_weights
        self._weight_bytes = count_saved_bytes(models.policy)  # measured before the policy is sharded
        self._optimizer_bytes = count_optimizer_bytes(models.policy, args.optim)

    # Sizes

    def estimate_model_bytes(self) -> float:
        return _SIZE_MARGIN * self._weight_bytes

    def estimate_checkpoint_bytes(self) -> float:
        if self._args.save_only_model:
            return self.estimate_model_bytes()
        other_bytes = sum(second_model.state_bytes for second_model in self._models.second_models)
        other_bytes += self._weight_bytes if self._args.sync_ref_model else 0
        return _SIZE_MARGIN * (self._weight_bytes + self._optimizer_bytes + other_bytes)

    # Saving

    def save_checkpoint(self, path: Path, scheduler: LRScheduler) -> None:
        writers = self._iterate_checkpoint_writers(disk.get_temporary_path(path), scheduler)
        self._save_atomically(path, self.estimate_checkpoint_bytes(), writers)

    def save_final_model(self, path: Path) -> None:
        self._save_atomically(
            path, self.estimate_model_bytes(), [self._make_model_writer(disk.get_temporary_path(path))]
        )

    def save_model(self, directory: Path) -> None:
        """Write the policy into `directory`, which may already hold other files."""
        self._make_model_writer(directory)()

    def _save_atomically(self, path: Path, size_bytes: float, writers: Iterable[Writer]) -> None:
        """Call `writers`, which write into the temporary path of `path`, and then rename that to `path`."""
        temporary_path = disk.get_temporary_path(path)

        def create_directory() -> None:
            if disk.get_free_bytes(path) < size_bytes:
                raise OSError(f"it needs {disk.format_size(size_bytes)}")
            RunDirectory(path.parent).flush_records()
            temporary_path.mkdir()

        try:
            self._write_and_propagate_errors(path, self._restrict_to_main(create_directory))
            for write in writers:  # each has gathered its tensors, which are freed before the next one gathers
                self._write_and_propagate_errors(path, write)
            self._write_and_propagate_errors(path, self._restrict_to_main(lambda: disk.commit_temporary_path(path)))
        except CheckpointSaveError:
            run_on_main_process(lambda: disk.remove_path(temporary_path))
            raise

    def _iterate_checkpoint_writers(self, directory: Path, scheduler: LRScheduler) -> Iterator[Writer]:
        models, serializers = self._models, self._serializers

        def make_writer(file_name: str, state: Any) -> Writer:
            return self._restrict_to_main(lambda: torch.save(state, directory / file_name))

        yield self._make_model_writer(directory)
        if not self._args.save_only_model:
            yield make_writer(_OPTIMIZER_FILE, models.get_policy_engine().get_optimizer_state())
            yield make_writer(_SCHEDULER_FILE, scheduler.state_dict())
            for second_model in models.second_models:
                yield make_writer(f"{second_model.name}.pt", second_model.state_dict())
            if self._args.sync_ref_model and models.reference is not None:
                yield make_writer(_REFERENCE_FILE, gather_full_state_dict(models.reference, lambda name, tensor: True))
            yield lambda: serializers.save_random_state(directory)
        counters = {_COUNTERS_KEY: self._counters.state_dict()}
        yield self._restrict_to_main(lambda: serializers.save_trainer_state(directory / STATE_FILE, counters))
        yield self._restrict_to_main(lambda: write_checksums(directory))

    def _make_model_writer(self, directory: Path) -> Writer:
        """Gather the policy's weights if they are sharded, and return the function that writes them."""
        policy, weights = self._models.policy, None
        if self._args.distributed != "none":
            prefix = str(policy.prefix) if is_peft_model(policy) else ""
            weights = gather_full_state_dict(policy, lambda name, tensor: prefix in name or tensor.requires_grad)

        def write_model() -> None:
            self._serializers.save_pretrained(directory, weights)
            if self._base_weights is None:
                return
            write_processor_files(self._base_weights.processor_files, directory)
            if identity := self._base_weights.identity:
                (directory / BASE_IDENTITY_FILE).write_text(json.dumps(identity) + "\n", encoding="utf-8")
            # A copy of the weights must not be scored on the run's training questions either.
            questions_path = RunDirectory(str(self._args.output_dir)).questions_path
            if questions_path.exists():
                with suppress(shutil.SameFileError):
                    shutil.copyfile(questions_path, RunDirectory(directory).questions_path)

        return write_model

    def _restrict_to_main(self, write: Writer) -> Writer:
        return write if self._args.process_index == 0 else lambda: None

    def _write_and_propagate_errors(self, path: Path, write: Writer) -> None:
        """Call `write`, and raise `CheckpointSaveError` in every process if it fails in any."""
        errors = []
        try:
            write()
        except (OSError, RuntimeError, SafetensorError) as error:  # PyTorch reports a full disk as a RuntimeError
            errors.append(str(error))
        if errors := gather_object(errors):
            free_space = disk.format_size(disk.get_free_bytes(path))
            raise CheckpointSaveError(f"{path} could not be written: {errors[0]}. The disk has {free_space} free.")

    # Loading

    def check_reference_weights(self, checkpoint: Path) -> None:
        """If the reference model is a copy of the policy's weights as they are now, check them against `checkpoint`."""
        args = self._args

        def check_weights() -> None:
            assert self._base_weights is not None
            self._base_weights.check_reference_weights(checkpoint)

        is_copy = (args.max_beta != 0 or args.needs_reference) and not args.sync_ref_model
        if is_copy and self._models.policy_engine is None:
            run_on_main_process(check_weights)

    def record_base_weights(self, checkpoint: Path | None) -> None:
        """Record the weights that a new run starts from, or check that those of `checkpoint`'s run are unchanged."""

        def record_identity() -> None:
            assert self._base_weights is not None
            self._base_weights.record_identity(checkpoint, has_reference=self._models.reference is not None)

        run_on_main_process(record_identity)

    def load_counters(self, checkpoint: Path | None) -> None:
        """Restore the counters from `checkpoint`, or reset them if it is None."""
        state = {} if checkpoint is None else json.loads((checkpoint / STATE_FILE).read_bytes())
        self._counters.load_state_dict(state.get("stateful_callbacks", {}).get(_COUNTERS_KEY, {}))

    def read_second_model_state(self, checkpoint: Path, name: str) -> dict[str, Any]:
        if not (checkpoint / f"{name}.pt").is_file():
            raise InputError(f"{checkpoint} has no {name}.pt; start a new run with that checkpoint as the model.")
        return self._load_torch_file(checkpoint / f"{name}.pt")

    def load_reference(self, checkpoint: Path) -> None:
        """Load reference.pt, which `checkpoint` has only if `sync_ref_model` updates the reference model."""
        if self._models.reference is not None and (checkpoint / _REFERENCE_FILE).exists():
            copy_weights(self._models.reference, self._load_torch_file(checkpoint / _REFERENCE_FILE))

    def load_optimizer(self, checkpoint: Path, scheduler: LRScheduler) -> None:
        """Restore the optimizer and `scheduler`. A branch keeps its own hyperparameters, which may have changed."""
        # Any other type of scheduler is a program's own, and may compute each rate from the previous one.
        keeps_settings = is_branch_point(checkpoint, self._args.output_dir) and isinstance(scheduler, LambdaLR)
        own_state = {"base_lrs": scheduler.base_lrs} if keeps_settings else {}
        engine = self._models.get_policy_engine()
        engine.load_optimizer_state(self._load_torch_file(checkpoint / _OPTIMIZER_FILE), keeps_settings)
        scheduler.load_state_dict(self._load_torch_file(checkpoint / _SCHEDULER_FILE) | own_state)
        if isinstance(scheduler, LambdaLR):
            # The saved rate was computed for the earlier `max_steps`, at which a decaying schedule is 0.
            scheduler.last_epoch -= 1
            scheduler.step()

    def _load_torch_file(self, path: Path) -> Any:
        """Load `path`, memory-mapped in a sharded mode, where each process copies only its own shard."""
        return torch.load(path, map_location="cpu", weights_only=True, mmap=self._args.distributed != "none")
