"""The choice between starting a run and resuming it. Nothing is overwritten, and no changed setting is ignored."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from grpo_ext.checkpoint import branch
from grpo_ext.config.fields import JUDGE_CONNECTION_KEYS, format_cli_name, get_field_spec
from grpo_ext.runs.config import get_trainer_args
from grpo_ext.runs.directory import STATE_FILE, RunDirectory, convert_to_json_types, parse_step
from grpo_ext.runs.integrity import find_corruption, find_newest_intact_checkpoint
from grpo_ext.runs.secrets import is_equal_after_redaction
from grpo_ext.validation import InputError

# Without `resume_from_checkpoint`, these keys must also match, to show that it is the same run.
_INPUT_KEYS = ("model", "data_sample", "held_out_sample")
_DIGEST_LABELS = {"data_sample": "problems", "held_out_sample": "held-out problems"}
# The sections whose keys the user chooses.
_OPEN_SECTION = re.compile(
    r"(_kwargs|\.task_args|^source_weights|^schedule(\.reward_weights)?|^env\.args|reward\.[^.]+\.args)\.$"
)
_RUN_LENGTH_FIELDS = ("max_steps", "num_train_epochs", "max_generated_tokens")


@dataclass(frozen=True)
class ResumeState:
    """The starting point of a run. `checkpoint` is None for a new run and for a finished one."""

    checkpoint: Path | None = None
    changes: list[str] = field(default_factory=list)  # descriptions of the allowed changes to the saved settings
    has_pending_evaluation: bool = False  # the checkpoint was saved before the evaluation of its step
    is_finished: bool = False  # the directory already holds this run, with no steps left to train
    corrupt_checkpoints: dict[Path, str] = field(default_factory=dict)  # the later checkpoints, each with its error
    parent: dict[str, Any] | None = None  # if the run is a branch, the record of where it started


@dataclass(frozen=True)
class SettingChange:
    """A key of config.yaml whose new value differs from the saved one."""

    key: str
    saved_value: Any
    new_value: Any

    def describe(self, name: str | None = None) -> str:
        """Return the change as a clause that refers to the setting as `name`, by default its key."""
        if self.key in _DIGEST_LABELS:
            return f"the {_DIGEST_LABELS[self.key]} are not the same"
        return f"{name or self.key} was {self.saved_value!r} and is now {self.new_value!r}"


class NoIntactCheckpointError(InputError):
    """Every local checkpoint of the run is corrupt."""


def resolve_resume_state(directory: RunDirectory, resume: str | bool | None, settings: dict[str, Any]) -> ResumeState:
    """Return the starting point of the run in `directory`, or raise `InputError` if it cannot start there.

    `resume` is True for the newest checkpoint, or the path of one. `settings` is all or part of the new config.yaml.
    """
    checkpoints = directory.list_checkpoints()
    is_repeated = isinstance(resume, str) and resume == directory.read_args().get("resume_from_checkpoint")
    if is_repeated and (checkpoints or directory.is_finished()):
        resume = None  # the same command is repeated, and its run has passed the checkpoint that it names
    if resume is None and directory.has_run():
        changes = validate_setting_changes(
            directory.read_config(), settings, f"output_dir={directory.path}", compare_inputs=True
        )
        if directory.is_finished():
            return _resolve_finished_run(directory, changes, settings)
        if checkpoints:
            return _resume_from_newest_intact(directory, changes, settings)
        return ResumeState(changes=[change.describe() for change in changes])
    if not resume:
        directory.require_unused()
        return ResumeState()
    resume_name = _format_setting_name("resume_from_checkpoint", settings)
    if resume is True and not checkpoints:
        if directory.is_finished() and directory.has_run():
            return resolve_resume_state(directory, None, settings)
        raise InputError(f"{directory.path} has no checkpoint to resume from; leave {resume_name} unset.")
    checkpoint = checkpoints[-1] if resume is True else Path(resume).expanduser()
    if not (checkpoint / STATE_FILE).is_file():
        raise InputError(f"{resume_name}={resume} is not a checkpoint directory: it has no {STATE_FILE}.")
    is_in_directory = branch.is_in_directory(checkpoint, directory.path)
    if not is_in_directory and not is_repeated:
        directory.require_unused()
    elif is_in_directory and checkpoints and _has_intact_successor(checkpoint, checkpoints):
        raise InputError(
            f"{directory.path} has continued to {checkpoints[-1].name}; to branch from {resume}, use a new output_dir."
        )
    changes = []
    if is_in_directory or directory.has_run():  # the latter is a branch that has yet to save a checkpoint
        changes = validate_setting_changes(directory.read_config(), settings, str(directory.path), compare_inputs=False)
    if is_in_directory and directory.is_finished() and not _filter_run_length_changes(changes):
        return _resolve_finished_run(directory, changes, settings)
    if resume is not True and (corruption := find_corruption(checkpoint)):
        raise InputError(f"{resume_name}={resume} cannot be resumed: {corruption}. Choose another checkpoint.")
    if not is_in_directory:
        return _branch_from_checkpoint(checkpoint, settings)
    if checkpoints:
        return _resume_from_newest_intact(directory, changes, settings)
    return _resume_from_checkpoint(checkpoint, changes, settings, allow_last_step=not directory.is_finished())


def _branch_from_checkpoint(checkpoint: Path, settings: dict[str, Any]) -> ResumeState:
    """Return the state that starts from another run's `checkpoint`, whose files must suit the new `settings`."""
    parent_config = RunDirectory(checkpoint.parent).read_config()
    changes = _list_setting_changes(parent_config, settings)
    branch_changes = [change for change in changes if _get_resume_policy(change.key) == "reject"]
    # From Python the model may have moved. `BaseWeights` compares the weights themselves, where they are used.
    if rejected := [
        each for each in branch_changes if each.key != "model" and not branch.can_change_in_branch(each.key)
    ]:
        raise InputError(
            f"A branch from {checkpoint} must keep its model, adapter and type of optimizer, but "
            f"{_describe_changes(rejected, settings)}. Restore them, or start a new run whose model is that checkpoint."
        )
    state = _resume_from_checkpoint(checkpoint, changes, settings, allow_last_step=False)
    if not branch.has_run_config(checkpoint):
        return state
    parent_values = {change.key: change.saved_value for change in branch_changes}
    if "class" in parent_values:  # the parent's algorithm may have fields that this one lacks
        new_args = settings["resolved"]["args"]
        parent_values |= {key: value for key, value in get_trainer_args(parent_config).items() if key not in new_args}
    return replace(state, parent=branch.build_parent_record(checkpoint, parent_values))


def _has_intact_successor(checkpoint: Path, checkpoints: list[Path]) -> bool:
    """Return whether an intact one of `checkpoints` follows `checkpoint`. The newest needs no verification."""
    if checkpoint.samefile(checkpoints[-1]):
        return False
    _, corrupt_checkpoints = find_newest_intact_checkpoint(checkpoints)
    return not any(map(checkpoint.samefile, checkpoints[-len(corrupt_checkpoints) - 1 :]))


def _resume_from_newest_intact(
    directory: RunDirectory, changes: list[SettingChange], settings: dict[str, Any]
) -> ResumeState:
    checkpoint, corrupt_checkpoints = find_newest_intact_checkpoint(directory.list_checkpoints())
    if checkpoint is None:
        raise NoIntactCheckpointError(
            f"{directory.path} has no intact checkpoint: {'; '.join(corrupt_checkpoints.values())}. Restore one from a "
            "backup, or choose another output_dir to train from the start."
        )
    state = _resume_from_checkpoint(checkpoint, changes, settings, allow_last_step=not directory.is_finished())
    return replace(state, corrupt_checkpoints=corrupt_checkpoints)


def _resolve_finished_run(
    directory: RunDirectory, changes: list[SettingChange], settings: dict[str, Any]
) -> ResumeState:
    """Return the state of a finished run, which resumes only to rewrite a deleted model/ from its last checkpoint."""
    checkpoints = directory.list_checkpoints()
    if length_changes := _filter_run_length_changes(changes):
        remedy = "Choose another output_dir"
        if checkpoints:
            remedy += f", or extend it by setting {_format_setting_name('resume_from_checkpoint', settings)} to true"
        description = length_changes[0].describe(_format_setting_name(length_changes[0].key, settings))
        raise InputError(f"{directory.path} holds a finished run, and {description}. {remedy}.")
    last_checkpoint = next((path for path in checkpoints if parse_step(path.name) == directory.read_last_step()), None)
    if (
        not directory.model_path.exists()
        and last_checkpoint is not None
        and (last_checkpoint / "optimizer.pt").is_file()
        and not find_corruption(last_checkpoint)
    ):
        return _resume_from_checkpoint(last_checkpoint, changes, settings, allow_last_step=True)
    return ResumeState(is_finished=True)


def _resume_from_checkpoint(
    checkpoint: Path, changes: list[SettingChange], settings: dict[str, Any], allow_last_step: bool
) -> ResumeState:
    """Return the state that resumes from `checkpoint`.

    `allow_last_step` accepts a checkpoint with nothing left to train, for a run that has yet to write its model.
    """
    args = settings["resolved"]["args"]
    state = json.loads((checkpoint / STATE_FILE).read_text(encoding="utf-8"))
    step, callback_states = state["global_step"], state["stateful_callbacks"]
    if 0 < args["max_steps"] < (step if allow_last_step else step + 1):
        raise InputError(
            f"{checkpoint} has completed {step} steps already; raise "
            f"{_format_setting_name('max_steps', settings)}={args['max_steps']} to continue it."
        )
    token_count = callback_states.get("RunCounters", {}).get("generated_tokens", 0)
    if not allow_last_step and 0 < (args["max_generated_tokens"] or 0) <= token_count:
        raise InputError(
            f"{checkpoint} has generated {token_count:,} tokens already; raise "
            f"max_generated_tokens={args['max_generated_tokens']} to continue it."
        )
    if not (checkpoint / "optimizer.pt").is_file():
        raise InputError(
            f"{checkpoint} has no optimizer state, which save_only_model omits, so the run cannot resume from it. "
            "Start a new run with that checkpoint as its model."
        )
    has_pending_evaluation = callback_states["TrainerControl"]["args"]["should_evaluate"]
    descriptions = [change.describe() for change in changes]
    parent = branch.read_parent_record(checkpoint)
    if not branch.has_run_config(checkpoint):
        descriptions.append("it has no config.yaml beside it, so its settings, such as the adapter's, are not compared")
        parent = branch.build_parent_record(checkpoint, branch.UNKNOWN_SETTINGS)
    return ResumeState(checkpoint, descriptions, has_pending_evaluation, parent=parent)


def format_finished_message(directory: str | Path) -> str:
    deletion_note = "" if RunDirectory(directory).model_path.exists() else " Its model has been deleted."
    return (
        f"{directory} holds this run, finished, and stays as it is.{deletion_note} To train again, choose another "
        "output_dir, and another remote_dir if it has one."
    )


def validate_setting_changes(
    saved_config: dict[str, Any], settings: dict[str, Any], location: str, compare_inputs: bool
) -> list[SettingChange]:
    """Return the allowed changes from `saved_config` to `settings`, and raise `InputError` for any other change.

    `location` names the saved run in the error. With `compare_inputs`, the model and the problems must also match.
    """
    allowed, rejected = list[SettingChange](), list[SettingChange]()
    for change in _list_setting_changes(saved_config, settings):
        if compare_inputs or change.key not in _INPUT_KEYS:
            (allowed if _get_resume_policy(change.key) == "allow" else rejected).append(change)
    if rejected:
        descriptions = _describe_changes(rejected, settings)
        directory_key = "remote_dir" if location.startswith("remote_dir") else "output_dir"
        raise InputError(
            f"{location} holds a run with other settings: {descriptions}. Restore them to resume it, or choose "
            f"another {directory_key} for a new run, which may branch from one of its checkpoints."
        )
    return allowed


def _list_setting_changes(saved_config: dict[str, Any], settings: dict[str, Any]) -> list[SettingChange]:
    """Return the changes from `saved_config` to `settings`, except for those that a resumed run ignores."""
    if "resolved" in saved_config:  # an older run may lack these keys, and must not gain a value for one
        resolved = {"environment": None} | saved_config["resolved"] | {"args": get_trainer_args(saved_config)}
        saved_config = {"env": None} | saved_config | {"resolved": resolved}
    changes = _find_changes(saved_config, convert_to_json_types(settings))
    return [change for change in changes if _get_resume_policy(change.key) != "ignore"]


def _describe_changes(changes: list[SettingChange], settings: dict[str, Any]) -> str:
    return "; ".join(change.describe(_format_setting_name(change.key, settings)) for change in changes)


def _find_changes(saved: dict[str, Any], new: dict[str, Any], prefix: str = "") -> Iterator[SettingChange]:
    """Yield the differences between the nested dicts `saved` and `new`.

    A key that only one of them has comes from another version and is skipped, unless the user chose the keys.
    """
    for key in sorted(saved.keys() | new.keys() if _OPEN_SECTION.search(prefix) else saved.keys() & new.keys()):
        saved_value, new_value = saved.get(key), new.get(key)
        if is_open := bool(_OPEN_SECTION.search(f"{prefix}{key}.")):
            saved_value, new_value = saved_value or {}, new_value or {}
        if (
            isinstance(saved_value, dict)
            and isinstance(new_value, dict)
            and (is_open or saved_value.keys() & new_value.keys())
        ):
            yield from _find_changes(
                saved_value, new_value, "" if prefix + key in ("resolved", "args") else f"{prefix}{key}."
            )
        elif not is_equal_after_redaction(saved_value, new_value):
            yield SettingChange(f"{prefix}{key}", saved_value, new_value)


def _get_resume_policy(key: str) -> str:
    """Return `FieldSpec.on_resume` for `key`: a config field, an entry of one, or another key of config.yaml."""
    if key.endswith(".device_map"):
        return "ignore"
    if key == "model_init_kwargs.dtype" or key.endswith(JUDGE_CONNECTION_KEYS):
        return "allow"
    return get_field_spec(key.partition(".")[0]).on_resume


def _filter_run_length_changes(changes: list[SettingChange]) -> list[SettingChange]:
    return [change for change in changes if change.key in _RUN_LENGTH_FIELDS]


def _format_setting_name(key: str, settings: dict[str, Any]) -> str:
    """Return `key` as the user spells it. Only the `settings` of a command-line job have a `data` section."""
    return format_cli_name(key) if "data" in settings else key
