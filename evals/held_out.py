"""Held-out splits and samples. They depend only on the questions, so they are equal for every seed and algorithm."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from grpo_ext.data.identity import compute_table_ids, find_first_occurrences
from grpo_ext.rewards.arguments import REWARD_ARGUMENTS
from grpo_ext.runs.directory import compute_json_digest
from grpo_ext.validation import InputError

# Version 1 splits by exact text and samples rows. Version 2 splits and samples by question ID.
SPLIT_VERSION = 2
_HELD_OUT_FRACTION, _MAX_HELD_OUT_COUNT = 0.1, 1000


def get_split_version(config: dict[str, Any]) -> int:
    """Return the split version of the run that saved `config`, or the current one if `config` is empty."""
    return config.get("split_version", 1) if config else SPLIT_VERSION


def split_held_out(problems: pd.DataFrame, version: int = SPLIT_VERSION) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Split off a tenth of the distinct questions, at most 1,000. All copies of a question go to the same split."""
    keys = _compute_sort_keys(problems)
    ids = keys if version == 1 else compute_table_ids(problems)
    distinct_ids = pd.unique(ids[keys.argsort(kind="stable")])
    if len(distinct_ids) < 2:
        raise InputError(
            "The data has only one distinct question, so none can be held out; add more, or set eval_every=0."
        )
    held_out_count = min(max(round(len(distinct_ids) * _HELD_OUT_FRACTION), 1), _MAX_HELD_OUT_COUNT)
    is_held_out = np.isin(ids, distinct_ids[:held_out_count])
    return problems[~is_held_out], problems[is_held_out]


def reproduce_split(
    problems: pd.DataFrame, expected_digest: str | None, version: int
) -> tuple[pd.DataFrame, pd.DataFrame] | None:
    """Return the training and held-out rows of `problems`, if the latter have the `expected_digest`."""
    if expected_digest is None:
        return None
    try:
        split = split_held_out(problems, version)
    except InputError:
        return None
    return split if compute_split_digest(split[1]) == expected_digest else None


def compute_split_digest(held_out: pd.DataFrame) -> str:
    return compute_json_digest(sorted(set(held_out["question"])))


def select_deterministic_sample(problems: pd.DataFrame, size: int | None, version: int = SPLIT_VERSION) -> pd.DataFrame:
    """Return `size` distinct questions, or all. They are in hash order, since files are often sorted by difficulty."""
    order = _compute_sort_keys(problems).argsort(kind="stable")
    if version > 1:
        order = order[find_first_occurrences(compute_table_ids(problems)[order])]
    return problems.iloc[order[:size]]


def _compute_sort_keys(problems: pd.DataFrame) -> np.ndarray:
    return pd.util.hash_pandas_object(problems["question"], index=False).to_numpy()


def compute_problems_digest(examples: Iterable[dict[str, Any]]) -> str:
    """Return a digest of the questions and reference answers of `examples`, in order, without any system prompt.

    In an example with no `answer`, any other column may hold the reference answer, so all of them are included.
    """

    def get_question(prompt: Any) -> Any:
        if isinstance(prompt, str):
            return prompt
        return [message["content"] for message in prompt if message["role"] != "system"]

    def get_reference(example: dict[str, Any]) -> Any:
        other_columns = {
            key: value for key, value in example.items() if key not in ("prompt", "question", *REWARD_ARGUMENTS)
        }
        return example.get("answer", other_columns or None)

    return compute_json_digest([(get_question(example["prompt"]), get_reference(example)) for example in examples])
