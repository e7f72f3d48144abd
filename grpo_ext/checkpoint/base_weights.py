"""The identity of a run's initial weights, and the check that a resumed run has the same ones."""

from pathlib import Path
from typing import Any

import torch
from accelerate.utils import is_peft_model
from torch import nn

from grpo_ext.config.step_config import StepConfig
from grpo_ext.models.composite import read_processor_files, write_processor_files
from grpo_ext.models.identity import ADAPTER_KEY, SNAPSHOT_DIRECTORY, identify_base_model, read_base_identity
from grpo_ext.models.initial_weights import has_stored_weights, save_base_weights
from grpo_ext.models.preparation import unwrap_model
from grpo_ext.patches import restrict_hub_kernels
from grpo_ext.validation import InputError


class BaseWeights:
    """The initial weights of `model`. Only the main process creates an instance, directly after `model` is loaded.

    `is_preloaded` is true if the caller passed a model object, whose weights may differ from those at its path.
    `revision` is that of the base model, and `adapter_identity` that of an adapter from which the run starts.
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any,
        args: StepConfig,
        is_preloaded: bool,
        revision: str | None,
        adapter_identity: dict[str, str] | None,
    ) -> None:
        self._model, self._tokenizer, self._has_adapter = unwrap_model(model), tokenizer, is_peft_model(model)
        self._directory = Path(str(args.output_dir), SNAPSHOT_DIRECTORY).expanduser().absolute()
        self._options = {"revision": revision, "trust_remote_code": args.trust_remote_code}
        self._may_differ = is_preloaded and not getattr(self._model, "is_quantized", False)
        self.identity: dict[str, Any] = identify_base_model(self._model.name_or_path, revision)
        if adapter_identity:
            self.identity = {**self.identity, ADAPTER_KEY: adapter_identity}
        self.processor_files = read_processor_files(self._model.name_or_path, revision, self._model.config)

    def check_reference_weights(self, checkpoint: Path) -> None:
        """Reject a model without the initial weights of `checkpoint`'s run, since the reference model is its copy.

        Call this before `checkpoint` is loaded. It covers the weights that a program passed, in either run.
        """
        recorded = read_base_identity(checkpoint)
        if self._has_adapter or not recorded or ADAPTER_KEY in recorded:
            return
        if "path" in recorded:
            snapshots = (checkpoint.parent / SNAPSHOT_DIRECTORY, Path(recorded["path"]))
            source = next((str(path) for path in snapshots if path.is_dir()), None)
        else:
            source = self._model.name_or_path if self._may_differ else None
        if not source:
            return
        has_same_files = self.identity.items() <= recorded.items()
        if not (self._is_stored(source) if self._may_differ else has_same_files):
            raise InputError(
                f"The model's weights are not those that {checkpoint} started from, and the reference model is a copy "
                f"of them. Load the model again from {source}, or start a new run."
            )

    def record_identity(self, checkpoint: Path | None, has_reference: bool) -> None:
        """Set `identity` for a run that is new or resumes from `checkpoint`, whose weights are already loaded."""
        recorded, name = read_base_identity(checkpoint) if checkpoint else {}, self._model.name_or_path
        if checkpoint is not None and not self._has_adapter and ("path" in recorded or not has_reference):
            self.identity = recorded  # nothing is loaded from the model's path again
            return
        is_initial = self._has_adapter or (checkpoint is None and name)
        if self._may_differ and is_initial and not (name and self._is_stored(name)):
            if checkpoint is None or not self._directory.exists():
                save_base_weights(self._model, self._tokenizer, self._directory)
                write_processor_files(self.processor_files, self._directory)
            elif not self._is_stored(str(self._directory)):
                raise InputError(
                    f"The model's weights are not those that {checkpoint} started from. "
                    f"Load the model from {self._directory}, or start a new run."
                )
            self.identity = identify_base_model(str(self._directory), None) | {"path": str(self._directory)}
        if changed := [
            key for key, value in self.identity.items() if key != "path" and recorded.get(key, value) != value
        ]:
            if changed == [ADAPTER_KEY]:
                recorded, name = recorded[ADAPTER_KEY], self._model.config.name_or_path
            remedy = f"Set model_init_kwargs.revision={recorded['commit']}" if "commit" in recorded else "Restore them"
            raise InputError(
                f"{name} no longer holds the weights that {checkpoint} started from. {remedy}, or start a new run."
            )

    def _is_stored(self, name: str) -> bool:
        with restrict_hub_kernels(allowed=False), torch.random.fork_rng(devices=[]):
            return has_stored_weights(self._model, name, **self._options)
