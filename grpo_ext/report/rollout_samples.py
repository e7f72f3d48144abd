"""The training rollouts that a report reads, and the sample of them that the page embeds."""

import random
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from grpo_ext.report.results import RunResults
from grpo_ext.rewards.arguments import get_message_text
from grpo_ext.rewards.verifier import extract_reference_answer
from grpo_ext.runs.directory import replace_non_finite_values
from grpo_ext.runs.rollouts import REWARD_COLUMN_PREFIX, get_verdict, list_rollout_files

Row = dict[str, Any]

_SHOWN_COLUMNS = "step group status question answer completion tokens truncated verdict reward advantage extra".split()  # noqa: SIM905
_MAX_TEXT_LENGTH = 4000
_MAX_CHARACTERS, _ROW_OVERHEAD_CHARACTERS = 4_000_000, 250  # of the whole sample, and of each row's numbers and keys
_MAX_STEPS, _MAX_STEPS_PER_RUN = 144, 50


def read_rollout_file(path: Path, columns: Sequence[str]) -> pa.Table | None:
    """Return `columns` and each function's reward, or None if a run has just deleted the file, or it is damaged."""
    try:
        with pq.ParquetFile(path) as file:
            score_columns = [name for name in file.schema_arrow.names if name.startswith(REWARD_COLUMN_PREFIX)]
            return file.read([*columns, *score_columns], use_threads=False)
    except (OSError, pa.ArrowInvalid):
        return None


def select_evenly[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Return at most `count` evenly spaced `items`, including the first and the last."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]


def truncate_middle(text: str, max_length: int = _MAX_TEXT_LENGTH) -> str:
    half = max_length // 2
    return text if len(text) <= max_length else f"{text[:half]}\n…\n{text[-half:]}"


def sample_rollouts(labels: dict[RunResults, str], step_range: Sequence[int] | None) -> list[dict[str, Any]]:
    """Return rows from evenly spaced steps of each run in `labels`, within the inclusive `step_range` if it is set."""
    step_count = min(_MAX_STEPS // len(labels), _MAX_STEPS_PER_RUN)
    first_step, last_step = step_range or (1, np.inf)
    samples = []
    for run, label in labels.items():
        files = list_rollout_files(run.directory.rollouts_path)
        stored_steps = files or range(1, int(run.series["step"][1, -1]) + 1 if "step" in run.series else 0)
        steps = select_evenly([step for step in stored_steps if first_step <= step <= last_step], step_count)
        if files:
            rows_by_step = [_iterate_stored_rows(run.directory.rollouts_path / files[step]) for step in steps]
        else:
            records = (record for record in run.directory.read_completions(set(steps)) if record["split"] == "train")
            rows_by_step = [
                iter(list(map(_convert_record, step_records)))
                for _, step_records in groupby(records, lambda record: record["step"])
            ]
        max_characters = _MAX_CHARACTERS / len(labels) / max(len(steps), 1)
        if rows := [row for step_rows in rows_by_step for row in _take_rows(step_rows, max_characters)]:
            samples.append({"label": label, "rows": rows})
    return samples


def _iterate_stored_rows(path: Path) -> Iterator[Row]:
    """Yield the rows of one step by group. The groups are shuffled, because the file has the discarded ones last."""
    if (table := read_rollout_file(path, _SHOWN_COLUMNS)) is not None:
        _, offsets, sizes = np.unique(table["group"].to_pylist(), return_index=True, return_counts=True)
        for index in random.Random(0).sample(range(len(offsets)), len(offsets)):
            yield from table.slice(offsets[index], sizes[index]).to_pylist()


def _convert_record(record: dict[str, Any]) -> Row:
    """Return a line of completions.jsonl as a row, for a run that has no stored rollouts."""
    row = {name: record.get(name) for name in ("step", "answer", "completion", "reward", "truncated")}
    return row | {"group": 0, "question": get_message_text(record["prompt"]), "verdict": get_verdict(record, None)}


def _take_rows(rows: Iterator[Row], max_characters: float) -> list[Row]:
    """Return the first `rows` with their text truncated, up to about `max_characters`, in the order of their groups."""
    taken = []
    for row in rows:
        row["answer"] = None if row["answer"] is None else extract_reference_answer(row["answer"])
        texts = {name: truncate_middle(value) for name, value in row.items() if isinstance(value, str)}
        taken.append(replace_non_finite_values(row) | texts)
        max_characters -= _ROW_OVERHEAD_CHARACTERS + sum(map(len, texts.values()))
        if max_characters <= 0:
            break
    return sorted(taken, key=lambda row: row["group"])
