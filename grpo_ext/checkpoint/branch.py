"""A branch: a run that starts from a checkpoint of another run, possibly with other settings."""

import json
import math
from pathlib import Path
from typing import Any

from grpo_ext.config.fields import get_field_spec
from grpo_ext.runs.directory import STATE_FILE, RunDirectory
from grpo_ext.validation import InputError

# The keys of config.yaml, outside the trainer's config, that determine what a checkpoint's weights mean.
_WEIGHT_KEYS = ("model", "peft", "adapter")
# The `settings` of a parent that has no config.yaml. They keep its branches apart from other runs in a comparison.
UNKNOWN_SETTINGS = {"settings": "unknown"}


def is_in_directory(checkpoint: Path, output_directory: Any) -> bool:
    return checkpoint.resolve().parent == RunDirectory(output_directory).path.resolve()


def has_run_config(checkpoint: Path) -> bool:
    """Return whether the directory of `checkpoint` has its run's config.yaml. That of a copy may not."""
    return "resolved" in RunDirectory(checkpoint.parent).read_config()


def is_branch_point(checkpoint: Path, output_directory: Any) -> bool:
    """Return whether another run than the one in `output_directory` wrote `checkpoint`, which may be a copy."""
    if not (is_in_directory(checkpoint, output_directory) and has_run_config(checkpoint)):
        return True
    parent = read_parent_record(checkpoint)
    return parent is not None and parent["step"] == _read_step(checkpoint)


def can_change_in_branch(key: str) -> bool:
    """Return whether a checkpoint remains valid if `key`, a dotted key of config.yaml, changes."""
    name = key.partition(".")[0]
    return name not in _WEIGHT_KEYS and not get_field_spec(name).is_in_checkpoint


def check_second_models(checkpoint: Path, expected_count: int) -> None:
    """Reject a `checkpoint` of an algorithm with fewer second models than `expected_count`."""
    names = {path.stem for path in checkpoint.glob("*.pt")} - {"optimizer", "scheduler", "reference"}
    if len(names) < expected_count:
        raise InputError(
            f"{checkpoint} has no second model, such as a critic, and this algorithm needs one. Keep the checkpoint's "
            "algorithm, or start a new run whose model is that checkpoint."
        )


def check_epochs_remain(parent: dict[str, Any], epoch_count: float, steps_per_epoch: int) -> None:
    """Reject a branch that would train nothing, because its `epoch_count` epochs end by the step of its `parent`."""
    if (last_step := math.ceil(epoch_count * steps_per_epoch)) <= parent["step"]:
        raise InputError(
            f"{parent['checkpoint']} has completed {parent['step']} steps already, and num_train_epochs={epoch_count} "
            f"ends at step {last_step}. Raise it, or set max_steps."
        )


def build_parent_record(checkpoint: Path, changed_values: dict[str, Any]) -> dict[str, Any]:
    """Return `resolved.parent` for a branch's config.yaml. `changed_values` has the parent's values, by key."""
    directory, step = RunDirectory(checkpoint.parent), _read_step(checkpoint)
    run_id = directory.read_config().get("run_id")
    record = {"run_id": run_id, "checkpoint": str(checkpoint.resolve()), "step": step, "settings": changed_values}
    if lines := directory.read_metrics():
        record["seconds"] = sum(line.get("step_time", 0) for line in lines if line["step"] <= step)
    grandparent = read_parent_record(checkpoint)
    return record | ({"parent": grandparent} if grandparent else {})


def read_parent_record(checkpoint: Path) -> dict[str, Any] | None:
    """Return the parent of the run that wrote `checkpoint`, or None if that run is not a branch."""
    return RunDirectory(checkpoint.parent).read_config().get("resolved", {}).get("parent")


def _read_step(checkpoint: Path) -> int:
    return json.loads((checkpoint / STATE_FILE).read_bytes())["global_step"]
