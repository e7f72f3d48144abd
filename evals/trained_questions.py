"""The record of the questions that a run and its ancestors trained on, and their exclusion from scores."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset

from grpo_ext.data.columns import ColumnMapping
from grpo_ext.data.identity import compute_table_ids, find_known_rows
from grpo_ext.data.preprocessing import VERIFIED_REWARDS, PreprocessingOptions, preprocess_table
from grpo_ext.data.sources import DATASET_GENERATORS, read_training_split
from grpo_ext.evals.held_out import get_split_version, reproduce_split
from grpo_ext.models.files import ADAPTER_CONFIG_FILE
from grpo_ext.runs import disk
from grpo_ext.runs.config import get_base_model_name, resolve_run_path
from grpo_ext.runs.directory import RunDirectory
from grpo_ext.validation import InputError

NO_IDS = np.empty(0, np.uint64)
_RECORD_DTYPE = "<u8"


def find_excluded_indices(dataset: Dataset, trained_ids: np.ndarray) -> list[int]:
    """Return the indices of `dataset` that must not be scored, because their questions are among `trained_ids`."""
    return np.flatnonzero(find_known_rows(dataset, trained_ids)).tolist()


def write_trained_ids(directory: Path, ids: np.ndarray) -> None:
    with disk.write_atomically(RunDirectory(directory).questions_path) as temporary_path:
        temporary_path.write_bytes(ids.astype(_RECORD_DTYPE).tobytes())


def load_model_ids(model: str, notes: list[str], descendants: tuple[Path, ...] = ()) -> np.ndarray:
    """Return the IDs that the weights at the path `model` were trained on; empty if they are not from a known run."""
    path = Path(model).expanduser().resolve()
    if not model or not path.is_dir():
        return NO_IDS
    if (run := _find_owning_run(path)) is not None:
        return load_run_ids(run, notes, descendants)
    if RunDirectory(path).questions_path.exists():
        return _read_record(path)
    if (path / ADAPTER_CONFIG_FILE).exists() and path not in descendants:  # trained elsewhere, perhaps on a run's model
        base_name = json.loads((path / ADAPTER_CONFIG_FILE).read_bytes()).get("base_model_name_or_path")
        return load_model_ids(base_name or "", notes, (*descendants, path))
    return NO_IDS


def load_run_ids(run: RunDirectory, notes: list[str], descendants: tuple[Path, ...] = ()) -> np.ndarray:
    """Return the IDs that `run` and its ancestors trained on. Without a record, they are read from its data source."""
    if run.questions_path.exists():
        return _read_record(run.path)
    if (path := run.path.resolve()) in descendants:
        return NO_IDS
    config = run.read_config()
    model = get_base_model_name(config)
    inherited_ids = load_model_ids(resolve_run_path(config, model), notes, (*descendants, path)) if model else NO_IDS
    try:
        return np.union1d(inherited_ids, _read_source_ids(config))
    except InputError as error:
        notes.append(f"{run.questions_path} is missing, and the run's training questions cannot be excluded: {error}")
        return inherited_ids


def _read_record(directory: Path) -> np.ndarray:
    return np.fromfile(RunDirectory(directory).questions_path, _RECORD_DTYPE)


def _find_owning_run(weights: Path) -> RunDirectory | None:
    """Return the run that saved `weights` in its root, as a model or checkpoint, or as an export in its directory."""
    root, parent = RunDirectory(weights), RunDirectory(weights.parent)
    if "format_version" in root.read_config():
        return root
    config, export_file = parent.read_config(), weights / "grpo_ext.json"
    if "format_version" not in config:
        return None
    if re.fullmatch(r"model|(model|checkpoint)-.+", weights.name):
        return parent
    is_export = export_file.exists() and json.loads(export_file.read_bytes()).get("run_id") == config.get("run_id")
    return parent if is_export else None


def _read_source_ids(config: dict[str, Any]) -> np.ndarray:
    data = config.get("data", {})
    columns = ColumnMapping(data.get("question_column", "question"), data.get("answer_column", "answer"))
    if path := data.get("path"):
        if path not in config["from_hub"] and not Path(resolve_run_path(config, path)).expanduser().exists():
            raise InputError(f"data.path={path} no longer exists.")
        table = read_training_split(resolve_run_path(config, path), data.get("subset"), columns)
    elif data.get("name") in DATASET_GENERATORS:
        table = DATASET_GENERATORS[data["name"]]()[0]
    else:
        raise InputError("its config.yaml names no data source.")
    uses_verifier = any(
        name in VERIFIED_REWARDS and not reward.get("function") for name, reward in config["reward"].items()
    )
    options = PreprocessingOptions(
        columns,
        uses_verifier,
        drop_unusable=True,
        decimal_comma=bool(data.get("decimal_comma")),
        template=config.get("prompt", {}).get("template"),
    )
    problems, _ = preprocess_table(table, options, path or data["name"])
    # If the source no longer reproduces the recorded split, any of its questions may have been trained on.
    split = reproduce_split(problems, config.get("held_out_split"), get_split_version(config))
    return np.unique(compute_table_ids(split[0] if split else problems))
