"""Loading of the training and test tables from a file, a directory or a Hub dataset."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pandas as pd

from grpo_ext.data.arithmetic import arithmetic
from grpo_ext.data.columns import ColumnMapping
from grpo_ext.data.countdown import generate_countdown_splits
from grpo_ext.data.files import DATA_FILE_SUFFIXES, convert_arrow_table, read_file
from grpo_ext.data.testbed import TESTBED_PRESET, generate_testbed_splits, generate_testbed_validation_split
from grpo_ext.patches import disable_dataset_download_counts
from grpo_ext.validation import HUB_ID_PATTERN, InputError

DATASET_GENERATORS = {
    "arithmetic": arithmetic,
    "countdown": generate_countdown_splits,
    TESTBED_PRESET: generate_testbed_splits,
}
# The generated datasets that have their own validation split. The others give up a part of their training split.
VALIDATION_GENERATORS = {TESTBED_PRESET: generate_testbed_validation_split}
_SHARD_SUFFIX = re.compile(r"-(\d+)-of-(\d+)(?:-[0-9a-fA-F]+)?")  # as in `train-00000-of-00002-8c1f.parquet`
_DEFAULT_SUBSETS = {"openai/gsm8k": "main", "open-r1/DAPO-Math-17k-Processed": "all", "deepmind/aqua_rat": "raw"}


def read_splits(path: str, subset: str | None, columns: ColumnMapping) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """Return the training table at `path`, and the test table or None. A single file is the training table."""
    read_split = _make_split_reader(path, subset, columns, "train")
    return read_split("train", required=True), read_split("test", required=False)


def read_training_split(path: str, subset: str | None, columns: ColumnMapping) -> pd.DataFrame:
    return _make_split_reader(path, subset, columns, "train")("train", required=True)


def read_test_split(path: str, subset: str | None, columns: ColumnMapping, fallback_split: str) -> pd.DataFrame:
    """Return the single file at `path`, or else its `test` split, or else its `fallback_split`.

    Some benchmarks store their test data in a split with another name.
    """
    read_split = _make_split_reader(path, subset, columns, "test")
    table = read_split("test", required=fallback_split == "test")
    return read_split(fallback_split, required=True) if table is None else table


def is_hub_id(name: str) -> bool:
    """Return whether `name` has the syntax of a Hub id, without checking that it exists."""
    return bool(HUB_ID_PATTERN.fullmatch(name)) and Path(name).suffix.lower() not in DATA_FILE_SUFFIXES


def _make_split_reader(
    path: str, subset: str | None, columns: ColumnMapping, single_file_split: str
) -> Callable[..., Any]:
    """Return a function `(split, required)` that reads a split, or returns None if an optional one is missing.

    If `path` is a single file or a saved `Dataset`, it is the split `single_file_split`.
    """
    local_path = Path(path).expanduser()
    if local_path.is_dir():
        directory = local_path / subset if subset else local_path
        if _is_saved_dataset(directory):
            return lambda split, required: _read_saved_dataset(directory) if split == single_file_split else None
        return partial(_read_split, directory, columns)
    if local_path.is_file():
        if subset:
            raise InputError(f"data.subset={subset} does not apply to the single file {path}; leave it unset.")
        return lambda split, required: read_file(local_path, columns) if split == single_file_split else None
    if not is_hub_id(path) or local_path.parent.is_dir():
        raise InputError(
            f"data.path={path} does not exist (working directory: {Path.cwd()}). Set it to a file, directory or Hub id."
        )
    return _make_hub_reader(path, subset or _DEFAULT_SUBSETS.get(path))


def _read_split(directory: Path, columns: ColumnMapping, split: str, required: bool) -> pd.DataFrame | None:
    """Read `split` from one file such as `train.jsonl`, from its shards, or from a saved `DatasetDict`."""
    if _is_saved_dataset(directory / split):
        return _read_saved_dataset(directory / split)
    stem_pattern = re.compile(rf"{split}({_SHARD_SUFFIX.pattern})?", re.IGNORECASE)
    matching_files = sorted(
        file for file in directory.glob("*") if stem_pattern.fullmatch(file.stem) and file.is_file()
    )
    # If no file has a supported format, the others are kept, so that `read_file` names one in its error.
    files = [file for file in matching_files if file.suffix.lower() in DATA_FILE_SUFFIXES] or matching_files
    if len({file.suffix for file in files}) > 1:
        raise InputError(f"{directory} holds {split} in several formats: {[file.name for file in files]}. Keep one.")
    if required and not files:
        entries = sorted(entry.name for entry in directory.glob("*"))[:10]
        raise InputError(
            f"{directory} has no {split} file ({', '.join(DATA_FILE_SUFFIXES)}). It contains {entries}. "
            "Add the file, or select a subdirectory with data.subset."
        )
    if not files:
        return None
    _check_shards(directory, split, files)
    return pd.concat([read_file(file, columns) for file in files], ignore_index=True)


def _check_shards(directory: Path, split: str, files: list[Path]) -> None:
    """Raise `InputError` unless `files` are one unsharded file, or every shard of one export."""
    shards = [shard for file in files if (shard := _SHARD_SUFFIX.search(file.stem))]
    if not shards and len(files) == 1:
        return
    indices, totals = {int(shard[1]) for shard in shards}, {int(shard[2]) for shard in shards}
    first_index = 1 if indices & totals and 0 not in indices else 0
    expected = set(range(first_index, first_index + max(totals, default=0)))
    if len(totals) != 1 or len(indices) != len(files) or not indices <= expected:
        raise InputError(
            f"{directory} holds conflicting exports of {split}: {[file.name for file in files]}. Keep one export."
        )
    if missing := sorted(expected - indices):
        names = [f"{split}-{index:0{len(shards[0][1])}}-of-{shards[0][2]}" for index in missing[:10]]
        raise InputError(f"{directory} is missing {len(missing)} of the shards of {split}: {names}. Add them.")


def _is_saved_dataset(directory: Path) -> bool:
    names = (datasets.config.DATASET_STATE_JSON_FILENAME, datasets.config.DATASET_INFO_FILENAME)
    return all((directory / name).is_file() for name in names)


def _read_saved_dataset(directory: Path) -> pd.DataFrame:
    try:
        return _convert_dataset(datasets.load_from_disk(str(directory.resolve())))
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{directory} cannot be read: {error}. Save it again with save_to_disk.") from error


def _convert_dataset(dataset: datasets.Dataset) -> pd.DataFrame:
    return convert_arrow_table(dataset.with_format("arrow")[:])


def _make_hub_reader(name: str, subset: str | None) -> Callable[..., Any]:
    disable_dataset_download_counts()
    try:
        splits = datasets.load_dataset(name, subset)
    except Exception as error:  # the Hub client's errors share no narrower base
        raise InputError(
            f"The dataset {name} could not be loaded from the Hub: {error}\n"
            "Check its id and your connection, log in if it is gated, or use a local copy with data.path=DIRECTORY."
        ) from error

    def read_split(split: str, required: bool) -> pd.DataFrame | None:
        if required and split not in splits:
            raise InputError(f"The dataset {name} has no {split} split, only {list(splits)}.")
        return _convert_dataset(splits[split]) if split in splits else None

    return read_split
