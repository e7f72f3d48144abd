"""Reading and writing the files of a run directory. docs/runs.md describes their format."""

import hashlib
import json
import math
import os
import re
import secrets
from collections.abc import Callable, Container, Iterable
from contextlib import AbstractContextManager, suppress
from importlib.metadata import version
from itertools import chain, count
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from pydantic_core import from_json

from grpo_ext import __version__
from grpo_ext.runs import disk
from grpo_ext.runs.config import get_trainer_args, has_ended
from grpo_ext.runs.rollouts import ROLLOUTS_DIRECTORY, list_rollout_files, remove_later_rollouts
from grpo_ext.validation import InputError

FORMAT_VERSION = 1
_LIBRARIES = ("torch", "transformers", "trl", "accelerate", "peft", "datasets")
TUNING_DIRECTORY = "tuning"  # holds the trials of a learning-rate search, in a run or a sweep
STATE_FILE = "trainer_state.json"  # a checkpoint without this file is incomplete
STATUS_FILE = "run_status.json"  # records that a run finished, even after its weights are deleted
_SUPERSEDED_DIRECTORY = "superseded"  # under evaluations/; holds the results of steps that were retrained
_HEAD_TAIL_BYTES = 2**20
_COMPLETE_LINE = re.compile(r'\{"step": (\d+),.*\}\r?\n', re.DOTALL)  # DOTALL skips the scan of the line
_HELD_OUT_LINE = re.compile(r'\{"step": \d+, ("eval_|"split": "held_out")')


def parse_step(name: str) -> int:
    """Return N from a directory `name` of the form `checkpoint-N` or `model-N`."""
    return int(name.rpartition("-")[2])


def parse_finished_step(status: bytes | None) -> int | None:
    """Return the step at which a run finished, given the content of its `STATUS_FILE`."""
    with suppress(ValueError):
        return json.loads(status or b"")["finished_step"]
    return None


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config_path = self.path / "config.yaml"
        self.metrics_path = self.path / "metrics.jsonl"
        self.completions_path = self.path / "completions.jsonl"
        self.rollouts_path = self.path / ROLLOUTS_DIRECTORY
        self.model_path = self.path / "model"  # exists only after the run has finished
        self.status_path = self.path / STATUS_FILE
        self.scores_path = self.path / "held_out_scores.jsonl"
        self.report_path = self.path / "report.html"
        self.card_path = self.path / "README.md"
        self.evaluations_path = self.path / "evaluations"
        self.questions_path = self.path / "trained_questions.bin"
        self.record_paths = [self.report_path, self.scores_path, self.completions_path, self.metrics_path]
        self.record_paths += [self.questions_path, self.config_path]

    def get_checkpoint_path(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def list_checkpoints(self) -> list[Path]:
        """Return the complete checkpoints, oldest first."""
        return [path for path in self._list_numbered_paths("checkpoint") if (path / STATE_FILE).is_file()]

    def list_models(self) -> dict[Path, int]:
        """Return the step of each final model by its path, oldest first."""
        archived = {path: parse_step(path.name) for path in self._list_numbered_paths("model")}
        return archived | ({self.model_path: self.read_last_step()} if self.model_path.exists() else {})

    def _list_numbered_paths(self, prefix: str) -> list[Path]:
        paths = [path for path in self.path.glob(f"{prefix}-*") if re.fullmatch(rf"{prefix}-\d+", path.name)]
        return sorted(paths, key=lambda path: parse_step(path.name))

    def read_last_step(self) -> int:
        return max((line["step"] for line in self.read_metrics()), default=0)

    def has_run(self) -> bool:
        """Return whether the directory holds a run with at least one recorded step or checkpoint."""
        return "format_version" in self.read_config() and bool(self.read_last_step() or self.list_checkpoints())

    def is_finished(self) -> bool:
        """Return whether the run has written its final model, which may have been deleted since."""
        if self.model_path.exists():
            return True
        if self.status_path.exists():
            return parse_finished_step(self.status_path.read_bytes()) == self.read_last_step()
        # The status file is optional in format version 1.
        return self.has_run() and not self.list_checkpoints() and has_ended(self.read_config(), self.read_metrics())

    def write_status(self, is_finished: bool) -> None:
        text = json.dumps({"finished_step": self.read_last_step() if is_finished else None}) + "\n"
        if not self.status_path.exists() or self.status_path.read_bytes() != text.encode():
            disk.write_text(self.status_path, text)

    def require_unused(self) -> None:
        reserved_paths = [self.model_path, self.card_path, *self.path.glob("checkpoint-*")]
        if self.has_run() or "format_version" not in self.read_config():
            reserved_paths += [*self.record_paths, self.rollouts_path]
        if names := [path.name for path in reserved_paths if path.exists()]:
            raise InputError(
                f"output_dir={self.path} already holds {', '.join(names)}, which a new run would overwrite. "
                "Choose another output_dir."
            )

    def acquire_lock(self) -> AbstractContextManager[Any]:
        """Lock the directory until the returned context exits or this process ends, even by a crash."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another run is using output_dir={self.path}. Stop that run, or choose another output_dir."
            ) from None
        disk.remove_temporary_paths(self.path)
        return lock

    def initialize_run(self, settings: dict[str, Any], step: int, evaluates: bool) -> None:
        """Write `settings` to config.yaml, and drop the records that a run resumed at `step` will write again.

        `evaluates` is True if the run starts with an evaluation, which replaces the held-out records of `step`.
        """
        self.write_status(is_finished=False)
        self.archive_final_model()
        self._supersede_evaluations(step)
        versions = {"grpo_ext": __version__} | {name: version(name) for name in _LIBRARIES}
        run_id = (self.read_config().get("run_id") if self.has_run() else None) or secrets.token_hex(4)
        config = convert_to_json_types(
            {"format_version": FORMAT_VERSION, "run_id": run_id, "versions": versions} | settings
        )
        disk.write_text(self.config_path, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))

        def should_keep_line(line_step: int, line: str) -> bool:
            is_repeated_evaluation = evaluates and _HELD_OUT_LINE.match(line)
            return step > 0 and (line_step < step or (line_step == step and not is_repeated_evaluation))

        for path in (self.metrics_path, self.completions_path, self.scores_path):
            disk.write_text(path, "".join(_read_lines(path, should_keep_line)))
        remove_later_rollouts(self.rollouts_path, step)

    def _supersede_evaluations(self, step: int) -> None:
        """Move the evaluations of steps after `step` out of the run's results, since those weights get replaced."""
        for result in list(self.evaluations_path.glob("[!.]*/result.json")):
            if (json.loads(result.read_bytes()).get("step") or 0) > step:
                (self.evaluations_path / _SUPERSEDED_DIRECTORY).mkdir(exist_ok=True)
                rename_without_overwriting(
                    result.parent, self.evaluations_path / _SUPERSEDED_DIRECTORY / result.parent.name
                )

    def archive_final_model(self) -> None:
        """Rename `model/` to `model-STEP/` before a finished run is extended."""
        if self.model_path.exists():
            rename_without_overwriting(self.model_path, self.path / f"model-{self.read_last_step()}")

    def flush_records(self) -> None:
        """Flush the record files to disk, so that a checkpoint is never persisted before the records of its steps."""
        flushed_step = max((parse_step(path.name) for path in self.list_checkpoints()), default=0)
        names = [name for step, name in list_rollout_files(self.rollouts_path).items() if step > flushed_step]
        rollout_paths = [self.rollouts_path / name for name in names]
        if names and os.name == "posix":
            rollout_paths.append(self.rollouts_path)
        for path in [*filter(Path.exists, self.record_paths), *rollout_paths]:
            disk.fsync_path(path)

    def read_config(self) -> dict[str, Any]:
        """Return the content of config.yaml, or an empty dict if the file is missing or is not a YAML mapping."""
        try:
            config = yaml.load(self.config_path.read_bytes(), yaml.CSafeLoader)
        except (FileNotFoundError, yaml.YAMLError):
            return {}
        return config if isinstance(config, dict) else {}

    def read_args(self) -> dict[str, Any]:
        """Return the trainer's arguments as config.yaml records them."""
        return get_trainer_args(self.read_config())

    def read_metrics(self) -> list[dict[str, Any]]:
        return list(map(from_json, _read_lines(self.metrics_path)))  # several times faster than `json.loads`

    def read_held_out_score(self) -> float | None:
        """Return the last evaluation's accuracy, or its reward if no reward function measures accuracy."""
        last_line: dict[str, Any] = next(
            (line for line in reversed(self.read_metrics()) if "eval_problems" in line), {}
        )
        return last_line.get("eval_accuracy", last_line.get("eval_reward"))

    def read_scores(self) -> list[dict[str, Any]]:
        return list(map(from_json, _read_lines(self.scores_path)))

    def read_completions(self, steps: Container[int]) -> list[dict[str, Any]]:
        return [json.loads(line) for line in _read_lines(self.completions_path, lambda step, line: step in steps)]

    def read_head_and_tail_completions(self, held_out_only: bool = False) -> list[dict[str, Any]]:
        """Return the records near the start and the end of completions.jsonl, which can be very large."""
        if not self.completions_path.exists():
            return []
        with self.completions_path.open("rb") as file:
            lines = file.readlines(_HEAD_TAIL_BYTES)
            file.seek(max(file.tell(), self.completions_path.stat().st_size - _HEAD_TAIL_BYTES))
            texts = [line.decode(errors="replace") for line in lines + file.readlines()]
        if held_out_only:
            texts = list(filter(_HELD_OUT_LINE.match, texts))
        return json.loads(f"[{','.join(filter(_COMPLETE_LINE.fullmatch, texts))}]")

    def read_prompt_settings(self) -> dict[str, Any]:
        """Return the run's prompt format and completion length, under the keys that config.yaml uses.

        A system message that all recorded prompts share takes precedence over `prompt.system`, because dataset rows may
        contain their own, and a run started from Python has no other record of it.
        """
        config, prompts = self.read_config(), [record["prompt"] for record in self.read_head_and_tail_completions()]
        chats = [prompt for prompt in prompts if not isinstance(prompt, str)]
        system_prompts = {
            next((str(message["content"]) for message in chat if message["role"] == "system"), None) for chat in chats
        }
        system = system_prompts.pop() if len(system_prompts) == 1 else config.get("prompt", {}).get("system")
        args = get_trainer_args(config)
        length_setting = {name: value for name, value in args.items() if name == "max_completion_length"}
        return {"prompt": {"system": system}, "plain_prompts": len(chats) < len(prompts)} | length_setting

    def add_scores(self, line: dict[str, Any]) -> None:
        _append_records(self.scores_path, [line])

    def add_metrics(self, line: dict[str, Any]) -> None:
        _append_records(self.metrics_path, [line])

    def add_completions(self, lines: Iterable[dict[str, Any]]) -> None:
        _append_records(self.completions_path, lines)


def rename_without_overwriting(source: Path, target: Path) -> Path:
    """Rename `source` to `target`, with a numeric suffix if that exists, and return the new path."""
    paths = chain([target], (target.with_name(f"{target.name}.{index}") for index in count(2)))
    return source.rename(next(path for path in paths if not path.exists()))


def find_runs(path: Path) -> list[RunDirectory]:
    """Return the run at `path`, or else all runs below it, excluding the trials of learning-rate searches."""
    directory = RunDirectory(path)
    if directory.metrics_path.is_file():
        return [directory]
    subdirectories = [
        child for child in directory.path.glob("[!.]*") if child.is_dir() and child.name != TUNING_DIRECTORY
    ]
    return [
        run
        for child in sorted(subdirectories, key=lambda child: (len(child.name), child.name))
        for run in find_runs(child)
    ]


def check_format_version(record: dict[str, Any], path: Path) -> None:
    if record.get("format_version", 0) > FORMAT_VERSION:
        raise InputError(
            f"{path} was written by a newer grpo_ext: its format_version is {record['format_version']}, and this "
            f"version reads up to {FORMAT_VERSION}. Upgrade grpo_ext."
        )


def compute_json_digest(value: Any) -> str:
    """Return a 16-digit hexadecimal digest of the JSON encoding of `value`."""
    return hashlib.sha256(json.dumps(value, default=str, sort_keys=True).encode()).hexdigest()[:16]


def convert_to_json_types(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with only JSON types, as they would be read back from config.yaml."""
    return json.loads(json.dumps(settings, default=str))


def replace_non_finite_values(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` with None in place of NaN and infinity, which JSON cannot represent."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in values.items()
    }


def _read_lines(path: Path, predicate: Callable[[int, str], bool] = lambda step, line: True) -> list[str]:
    """Return the lines of `path` for which `predicate(step, line)` is true, skipping malformed or truncated ones."""
    if not path.exists():
        return []
    with path.open(encoding="utf-8") as lines:
        return [line for line in lines if (match := _COMPLETE_LINE.fullmatch(line)) and predicate(int(match[1]), line)]


def _append_records(path: Path, lines: Iterable[dict[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        for line in lines:
            file.write(json.dumps(replace_non_finite_values(line), default=str) + "\n")
