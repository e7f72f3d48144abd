"""Conversion of problems to a dataset in TRL's conversational format. Prompts are tokenized later, on demand."""

import json
from functools import partial
from typing import Any
from uuid import uuid4

import pandas as pd
import pyarrow as pa
from datasets import Dataset

from grpo_ext.data import conversations
from grpo_ext.rewards.arguments import REWARD_ARGUMENTS

# These names would collide with a reward function's other arguments, or be treated as images.
_RESERVED_COLUMNS = {*REWARD_ARGUMENTS, "completion", "image", "images"}


def as_dataset(problems: pd.DataFrame, system_prompt: str | None) -> Dataset:
    """Convert `problems` to a trainer's dataset, adding `system_prompt` to the prompts that have no system message.

    The column `data_row` is each problem's 1-based row in its source. A column with a reserved name gets the prefix
    `data_`.
    """
    prompts = build_prompt_column(problems)
    if system_prompt:
        prompts = conversations.add_system_message(prompts, system_prompt)
    columns = {"prompt": prompts, "data_row": pa.array(problems.index + 1)}
    json_columns = set()
    for name, column in problems.drop(columns="prompt", errors="ignore").items():
        name = f"data_{name}" if name in _RESERVED_COLUMNS else str(name)
        # Arrow cannot hold JSON's mixed values, `datasets` has no maps, and its own JSON type reads "007" back as 7.
        if column.dtype == object or "map<" in str(column.dtype):
            json_columns.add(name)
            cells = column.astype(object).where(column.notna(), None)
            columns[name] = pa.array([json.dumps(cell, default=str) for cell in cells], pa.large_string())
        else:
            columns[name] = pa.array(column)
    dataset = Dataset(pa.table(columns), fingerprint=uuid4().hex)  # without a fingerprint, it hashes all data
    return dataset.with_transform(partial(_decode_json_columns, json_columns)) if json_columns else dataset


def _decode_json_columns(json_columns: set[str], batch: dict[str, list]) -> dict[str, list]:
    return {name: list(map(json.loads, cells)) if name in json_columns else cells for name, cells in batch.items()}


def build_prompt_column(problems: pd.DataFrame) -> pa.Array:
    if "prompt" in problems:
        return conversations.parse_column(problems["prompt"], "prompt")
    return conversations.build_from_questions(problems["question"])


def get_examples(dataset: Dataset, indices: Any) -> list[dict[str, Any]]:
    """Return the rows of `dataset` at `indices`, each with a `data_row` that identifies it in error messages."""
    return [{"data_row": index + 1} | dataset[index] for index in indices]
