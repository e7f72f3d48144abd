"""The table of one step's sampled completions, with their rewards and advantages, that a run directory stores."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from grpo_ext.rewards.arguments import get_message_text
from grpo_ext.rollout.dynamic_sampling import DynamicSamplingResult
from grpo_ext.rollout.groups import Rollout, RolloutGroup
from grpo_ext.runs.directory import replace_non_finite_values
from grpo_ext.runs.rollouts import REWARD_COLUMN_PREFIX, get_verdict
from grpo_ext.runs.secrets import redact_secrets
from grpo_ext.training.metrics import build_completion_records

_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


def build_rollout_table(step: int, result: DynamicSamplingResult, rollout: Rollout, advantages: Tensor) -> pa.Table:
    """Return a row for each completion of `result`: the rows of `rollout`, and then the discarded groups.

    `advantages` is (B, T). Every column has a fixed type, so that the files of all steps can be read as one table.
    """
    selected_ids = set(map(id, result.groups))
    groups = result.groups + [group for group in result.sampled if id(group) not in selected_ids]
    records = redact_secrets(list(build_completion_records(groups)))
    group_indices = [index for index, group in enumerate(groups) for _ in group.completions]
    is_trained = rollout.scored_mask.any(dim=1).tolist()
    correct = _build_floats(torch.cat([group.correct for group in groups]))
    columns = {
        "step": pa.array([step] * len(records), pa.int32()),
        "group": pa.array(group_indices, pa.int32()),
        "status": _build_strings(
            "discarded" if group_index >= result.trained_groups else "trained" if is_trained[row] else "masked"
            for row, group_index in enumerate(group_indices)
        ),
        "source": _build_strings(record.get("source") for record in records),
        "question": _build_strings(get_message_text(record["prompt"] or "") for record in records),
        "answer": _build_strings(record["answer"] for record in records),
        "completion": _build_strings(record["completion"] for record in records),
        "tokens": pa.array([len(row.ids) for group in groups for row in group.completions], pa.int32()),
        "truncated": pa.array([record["truncated"] for record in records], pa.bool_()),
        "correct": correct,
        "verdict": _build_strings(map(get_verdict, records, correct.to_pylist())),
        "reward": _build_floats(torch.cat([group.rewards for group in groups])),
        **dict(_build_score_columns(groups)),
        **_build_advantage_columns(rollout, advantages, len(records)),
        "prompt": _build_strings(record["prompt"] for record in records),
        "extra": _build_strings(replace_non_finite_values(record.get("extra", {})) or None for record in records),
    }
    return pa.table(columns)


def _build_score_columns(groups: Sequence[RolloutGroup]) -> Iterator[tuple[str, pa.Array]]:
    """Yield each reward function's column. The second function with a name gets the suffix `#2`."""
    names, scores = list(groups[0].reward_names), torch.cat([group.scores for group in groups])
    for index, name in enumerate(names):
        suffix = f"#{names[: index + 1].count(name)}" if name in names[:index] else ""
        yield f"{REWARD_COLUMN_PREFIX}{name}{suffix}", _build_floats(scores[:, index])


def _build_advantage_columns(rollout: Rollout, advantages: Tensor, row_count: int) -> dict[str, pa.Array]:
    """Return each row's mean advantage and, if the tokens of any row differ, each token with its advantage.

    The columns are null for rows outside the loss, and are padded with nulls to `row_count`.
    """
    mask, advantages = rollout.scored_mask, advantages.detach().double()
    means = torch.full((row_count,), torch.nan, dtype=torch.float64)
    token_ids: list[Any] = [None] * row_count
    token_advantages: list[Any] = [None] * row_count
    if ((advantages != advantages[:, :1]) & mask).any():
        means[: len(mask)] = advantages.sum(dim=1) / mask.sum(dim=1)
        values = advantages.float().numpy()
        for row in mask.any(dim=1).nonzero()[:, 0].tolist():
            token_ids[row] = rollout.completion_ids[row]
            token_advantages[row] = values[row, : len(token_ids[row])]
    else:  # not a mean, whose rounding would depend on the length
        means[: len(mask)] = torch.where(mask.any(dim=1), advantages[:, 0], torch.nan)
    return {
        "advantage": _build_floats(means),
        "token_ids": pa.array(token_ids, pa.list_(pa.int32())),
        "token_advantages": pa.array(token_advantages, pa.list_(pa.float32())),
    }


def _build_floats(values: Tensor) -> pa.Array:
    return pa.array(values.double().contiguous().numpy(), pa.float64(), from_pandas=True)  # NaN becomes null


def _build_strings(values: Iterable[Any]) -> pa.Array:
    """Return a string column with JSON for any value that is not a string. Arrow rejects unpaired surrogates."""
    texts = (value if isinstance(value, str | None) else _JSON_ENCODER.encode(value) for value in values)
    return pa.array([text and text.encode(errors="backslashreplace") for text in texts], pa.string())
