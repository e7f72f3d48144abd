"""Model sources: the weights that a path or Hub id refers to, each with the settings of the run that trained it."""

import json
import os
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from grpo_ext.config.defaults import DEFAULT_COMPLETION_LENGTH, DEFAULT_ENVIRONMENT_TIMEOUT, DEFAULT_ENVIRONMENT_TOKENS
from grpo_ext.config.fields import get_episode_field_names, get_sampling_field_names
from grpo_ext.config.groups import read_built_in_config
from grpo_ext.rewards.limits import CallLimits
from grpo_ext.runs.config import get_base_model_name, get_trainer_args, resolve_run_path
from grpo_ext.runs.directory import RunDirectory, check_format_version, find_runs, parse_step
from grpo_ext.validation import InputError

EXPORT_FILE = "grpo_ext.json"  # the metadata of an export, which may be used without its run directory
_MODEL_FILES = ("config.json", "adapter_config.json")
# `EXPORT_FILE` can set only these keys, so that it cannot cause any code to run.
_PROMPT_KEYS = ("prompt", "plain_prompts", "max_completion_length")
_GENERATION_KEYS = (*get_sampling_field_names(), "stop_strings", "chat_template_kwargs")


class InferenceArgs(BaseModel):
    """The fields of the trainer's config that also apply to inference, with the same defaults."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float | None = None
    stop_strings: list[str] | None = None
    bf16: bool = True  # applies only if the hardware supports bf16
    reward_timeout: float = CallLimits.timeout
    reward_retries: int = CallLimits.retries
    trust_remote_code: bool = False
    model_init_kwargs: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    max_turns: int | None = None
    max_environment_tokens: int = DEFAULT_ENVIRONMENT_TOKENS
    environment_timeout: float = DEFAULT_ENVIRONMENT_TIMEOUT
    max_concurrent_episodes: int | None = None
    environment_threads: bool = True
    full_determinism: bool = False


@dataclass(frozen=True)
class ModelSource:
    label: str
    weights: str | None  # a directory or a Hub id; None for a run that has none
    step: int | None  # 0 for a run's initial model
    run: RunDirectory | None
    config: dict[str, Any]  # as in config.yaml
    is_trusted: bool = False  # whether code that `config` names may run
    trained_weights: str | None = None  # for an untrained model, weights that were trained from it

    @property
    def args(self) -> dict[str, Any]:
        return get_trainer_args(self.config)

    def resolve_path(self, path: str) -> str:
        return resolve_run_path(self.config, path)

    def resolve_project_path(self, path: str) -> str:
        """Resolve `path`, a file that `config` names.

        If the run was moved or copied with its working directory, prefer the file at the new location.
        """
        working_directory, output_directory = (self.config.get(key) for key in ("working_dir", "output_dir"))
        if not working_directory or not output_directory:
            return self.resolve_path(path)
        run_path = (
            self.run.path if self.run else Path(self.trained_weights or self.require_weights()).parent
        )  # an export
        saved_run, saved_file = (
            Path(os.path.normpath(Path(working_directory, Path(name).expanduser())))
            for name in (output_directory, path)
        )
        if saved_run.is_relative_to(working_directory) and saved_file.is_relative_to(working_directory):
            run_parts, suffix = run_path.resolve().parts, saved_run.relative_to(working_directory).parts
            root_length = len(run_parts) - len(suffix)
            copied_file = Path(*run_parts[:root_length], saved_file.relative_to(working_directory))
            if root_length > 0 and run_parts[root_length:] == suffix and copied_file.exists():
                return str(copied_file)
        return self.resolve_path(path)

    def resolve_code_spec(self, spec: str) -> str:
        """Return `spec` with its path resolved if it has the form `file.py:name`."""
        location, _, name = spec.rpartition(":")
        return f"{self.resolve_project_path(location)}:{name}" if location.endswith(".py") else spec

    def describe_environment(self) -> str | None:
        """Return the names of the environment and the tools that the run trained with, or None if it had none."""
        if names := self.config.get("resolved", {}).get("environment"):
            return names
        is_from_python = "data" not in self.config
        if self.run and is_from_python and any("episodes/turns" in line for line in self.run.read_metrics()):
            return "a rollout_func"
        return None

    def require_weights(self) -> str:
        if self.weights is None:
            raise InputError(f"{self.label} has no model and no checkpoint; rerun its training command to finish it.")
        return self.weights

    def require_trust(self, code: str) -> None:
        """Raise `InputError` about the run's `code`, unless this user trained it at this path or has opted in."""
        if not self.is_trusted:
            raise InputError(
                f"Using {self.label} would execute {code}. The run was moved or belongs to another user, so it is not "
                "trusted. Review its config.yaml and that code, and then set trust_run_code=true."
            )

    def get_untrained_source(self) -> "ModelSource | None":
        """Return the initial model of this source's run, or None if it is unknown."""
        if not (name := get_base_model_name(self.config)):
            return None
        return replace(
            self,
            label=f"{name} (untrained)",
            weights=self.resolve_path(name),
            step=0,
            trained_weights=self.weights,
        )

    def get_prompt_settings(self) -> dict[str, Any]:
        return self.run.read_prompt_settings() if self.run else _select_keys(self.config, _PROMPT_KEYS)

    def get_export_settings(self) -> dict[str, Any]:
        """Return the settings to save in `EXPORT_FILE`: none if the run is unknown, since they are only defaults."""
        if not self.has_training_settings():
            return {}
        run_id = _select_keys(self.config, ("run_id",))
        settings = run_id | self.get_prompt_settings() | _select_keys(self.args, _GENERATION_KEYS)
        if names := self.describe_environment():
            settings |= {"environment": names} | _select_keys(self.args, get_episode_field_names())
        return settings

    def has_training_settings(self) -> bool:
        """Return whether `config` holds the settings that the weights were trained with, rather than defaults."""
        return self.run is not None or "prompt" in read_export_metadata(Path(self.require_weights()))


def resolve_model_name(name: str, trust_run_code: bool = False) -> list[ModelSource]:
    """Return a `ModelSource` for each model in the local directory `name`, or one if `name` is a Hub id."""
    if Path(name).expanduser().is_dir():
        return find_model_sources(name, trust_run_code)
    return [ModelSource(name, name, None, None, _load_default_config())]


def find_model_sources(directory: str, trust_run_code: bool = False) -> list[ModelSource]:
    """Return the sources in `directory`: one for a model, checkpoint, adapter, export or run, or a sweep's runs."""
    sources = _scan_model_directory(directory)
    return [replace(source, is_trusted=source.is_trusted or trust_run_code) for source in sources]


def has_model_files(directory: Path) -> bool:
    return any((directory / name).exists() for name in _MODEL_FILES)


def _scan_model_directory(directory: str) -> list[ModelSource]:
    path = Path(directory).expanduser()
    if not path.is_dir():
        raise InputError(
            f"run={path} is not a directory (relative to {Path.cwd()}). To evaluate a Hub id, set model.name."
        )
    root = RunDirectory(path)
    # `save_model` writes weights to a run's root, so model files there do not mean that `path` is a plain model.
    is_run = root.has_run() and (root.model_path.exists() or root.list_checkpoints())
    if not is_run and has_model_files(path):
        return [_build_source_from_weights(path.resolve() if path.name in ("", "..") else path)]
    if not (runs := find_runs(path)):
        raise InputError(
            f"{path} is not a run, sweep, checkpoint or model directory: it has no metrics.jsonl or config.json."
        )
    return [_build_source_from_run(run, run.model_path if run.model_path.exists() else None) for run in runs]


def find_single_model_source(directory: str, trust_run_code: bool = False) -> ModelSource:
    source, *other_sources = find_model_sources(directory, trust_run_code)
    if other_sources:
        raise InputError(
            f"run={directory} contains {len(other_sources) + 1} runs; select one, such as run={source.label}."
        )
    source.require_weights()
    return source


def read_export_metadata(directory: Path) -> dict[str, Any]:
    """Return the contents of `EXPORT_FILE` in `directory`, or an empty dict if it is not an export."""
    metadata = json.loads((directory / EXPORT_FILE).read_bytes()) if (directory / EXPORT_FILE).exists() else {}
    check_format_version(metadata, directory)
    return metadata


def _build_source_from_weights(path: Path) -> ModelSource:
    run, export_metadata = RunDirectory(path.parent), read_export_metadata(path)
    parent_config = run.read_config()
    if "format_version" in parent_config and re.fullmatch(r"model|(model|checkpoint)-\d+", path.name):
        return _build_source_from_run(run, path)
    args = _select_keys(export_metadata, (*_GENERATION_KEYS, *get_episode_field_names()))
    config = _load_default_config() | _select_keys(export_metadata, _PROMPT_KEYS)
    config["resolved"] = {"args": args} | _select_keys(export_metadata, ("environment",))
    if (
        export_metadata
        and "format_version" in parent_config
        and export_metadata.get("run_id") == parent_config.get("run_id")
    ):
        # An export shares its run's problems, scorer and initial model, but its weights are merged and may be rounded.
        config |= {key: value for key, value in parent_config.items() if key not in ("peft", "quantization")}
        config |= {"prompt": export_metadata["prompt"]} if "prompt" in export_metadata else {}
    return ModelSource(str(path), str(path), None, None, config, _is_own_run(run, parent_config))


def _build_source_from_run(run: RunDirectory, weights: Path | None) -> ModelSource:
    """Build the source for `weights` of `run`. If `weights` is None, use the unfinished run's newest checkpoint."""
    weights = weights or next(reversed(run.list_checkpoints()), None)
    config = run.read_config()
    if "prompt" not in config:
        config = _load_default_config() | config | run.read_prompt_settings()
    if weights is None:
        return ModelSource(str(run.path), None, None, run, config, _is_own_run(run, config))
    step = run.read_last_step() if weights.name == "model" else parse_step(weights.name)
    return ModelSource(str(weights), str(weights), step, run, config, _is_own_run(run, config))


def _is_own_run(run: RunDirectory, config: dict[str, Any]) -> bool:
    """Return whether `run` belongs to this user, and is at the absolute path that its `config` records."""
    output_directory = config.get("output_dir") or get_trainer_args(config).get("output_dir")
    if not output_directory or not run.config_path.is_file():
        return False
    recorded_path = Path(config.get("working_dir", ""), Path(output_directory).expanduser())
    # Links such as /proc/self/cwd would match any directory that the run was unpacked in.
    is_fixed = recorded_path.is_absolute() and {"self", "thread-self", "fd"}.isdisjoint(recorded_path.parts)
    is_owner = sys.platform == "win32" or run.config_path.stat().st_uid == os.getuid()
    return is_fixed and is_owner and recorded_path.resolve() == run.path.resolve()


def _load_default_config() -> dict[str, Any]:
    """Return training's default settings, so that a plain model's score is comparable with a run's."""
    defaults = {
        "prompt": read_built_in_config("prompt/boxed.yaml"),
        "reward": read_built_in_config("reward/accuracy.yaml"),
    }
    return defaults | {"max_completion_length": DEFAULT_COMPLETION_LENGTH}


def _select_keys(values: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: values[key] for key in keys if key in values}
