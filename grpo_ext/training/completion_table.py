"""The table of a step's completions that TRL prints and saves if `log_completions` is set."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from grpo_ext.rollout.groups import Rollout, RolloutGroup
from grpo_ext.runs.secrets import redact_secrets
from grpo_ext.trainers.maths.losses import compute_row_mean
from grpo_ext.training.metrics import build_completion_records
from grpo_ext.validation import escape_control_characters


def build_completion_table(groups: Sequence[RolloutGroup], rollout: Rollout, advantages: Tensor) -> dict[str, Any]:
    """Return TRL's columns for the `groups` of `rollout`, with each row's mean of the (B, T) `advantages`."""
    records = redact_secrets(list(build_completion_records(groups)))
    extras = [record.get("extra", {}) for record in records]
    return {
        "prompt": [_format_cell(record["prompt"]) for record in records],
        "completion": [_format_cell(record["completion"]) for record in records],
        "rewards": dict(zip(rollout.reward_names, rollout.scores.T.tolist(), strict=True)),
        "advantages": compute_row_mean(advantages, rollout.scored_mask)[:, 0].tolist(),
        "extra": {name: [_format_cell(extra.get(name)) for extra in extras] for name in sorted(set().union(*extras))},
    }


def _format_cell(value: Any) -> str:
    """Return `value`, which may be a conversation, as text that a terminal does not interpret."""
    if isinstance(value, list) and all(isinstance(message, dict) and "role" in message for message in value):
        value = "\n".join(f"{message['role']}: {message.get('content')}" for message in value)
    return escape_control_characters(str(value))
