"""Splitting a rollout into one mini-batch for each update, and a mini-batch into micro-batches for each rank."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from grpo_ext.config.step_config import StepConfig
from grpo_ext.rollout.groups import Rollout
from grpo_ext.trainers.maths.losses import compute_token_weights


class MiniBatches:
    """The `updates_per_step` mini-batches of `rollout`. Rows with no True in `mask`, (B,) or (B, T), are skipped."""

    def __init__(self, rollout: Rollout, mask: Tensor, args: StepConfig) -> None:
        self.rollout, self._max_completion_length = rollout, args.max_completion_length
        is_computed = mask.view(len(mask), -1).any(dim=1)
        self._all_rows = torch.arange(len(mask)).tensor_split(args.updates_per_step)
        self.rows = [rows[is_computed[rows]].tolist() for rows in self._all_rows]  # of each mini-batch, over all ranks
        self.update_order = list(range(args.updates_per_step)) * args.num_iterations  # each optimizer step's mini-batch

    def compute_loss_weights(self, mask: Tensor, loss_type: str) -> Tensor:
        """Return each entry's weight in the loss of its own mini-batch. Skipped rows count in the denominator."""
        max_length = self._max_completion_length
        return torch.cat([compute_token_weights(mask[rows], loss_type, max_length) for rows in self._all_rows])


def plan_micro_batches(
    rollout: Rollout,
    rows: Sequence[int],
    token_budget: int,
    world_size: int,
    packed: bool,
    rope_length: float = math.inf,
) -> list[list[list[int]]]:
    """Return the `rows` of each micro-batch of each rank. A row that exceeds `token_budget` is a micro-batch alone.

    Collective operations need every rank in every pass, so a rank with fewer micro-batches gets empty ones. Rows of
    more than `rope_length` tokens change the RoPE of their whole micro-batch, so they share none with shorter rows.
    """
    split = _split_packed if packed else _split_padded
    plans = []
    for shard in _split_across_ranks(rollout, rows, world_size):
        short_rows = [row for row in shard if _count_input_tokens(rollout, row) <= rope_length]
        long_rows = [row for row in shard if _count_input_tokens(rollout, row) > rope_length]
        plans.append(split(rollout, short_rows, token_budget) + split(rollout, long_rows, token_budget))
    count = max(1, *map(len, plans))
    return [plan + [[] for _ in range(count - len(plan))] for plan in plans]


def _count_input_tokens(rollout: Rollout, row: int) -> int:
    return len(rollout.get_prompt_ids(row)) + len(rollout.sequences[row]) - 1


def _split_across_ranks(rollout: Rollout, rows: Sequence[int], world_size: int) -> list[list[int]]:
    """Give each rank about equally many tokens, in consecutive rows so that few groups are split."""
    lengths = [len(rollout.sequences[row]) for row in rows]
    shards: list[list[int]] = [[] for _ in range(world_size)]
    total, offset = sum(lengths), 0
    for row, length in zip(rows, lengths, strict=True):
        shards[int((offset + length / 2) * world_size / total)].append(row)
        offset += length
    return shards


def _split_packed(rollout: Rollout, rows: Sequence[int], token_budget: int) -> list[list[int]]:
    batches: list[list[int]] = []
    free_tokens = 0
    for members in rollout.group_rows_by_prompt(rows):
        lengths = {row: len(rollout.sequences[row]) for row in members}
        prefix_length = len(rollout.get_prompt_ids(members[0])) - 1
        if free_tokens < prefix_length + sum(lengths.values()) <= token_budget:
            free_tokens = 0  # start a new micro-batch, because splitting a group computes its prompt twice
        free_tokens -= prefix_length
        for row, length in lengths.items():
            if length > free_tokens:
                batches.append([])
                free_tokens = token_budget - prefix_length
            batches[-1].append(row)
            free_tokens -= length
    return batches


def _split_padded(rollout: Rollout, rows: Sequence[int], token_budget: int) -> list[list[int]]:
    lengths = {row: _count_input_tokens(rollout, row) for row in rows}
    remaining_rows, batches = sorted(rows, key=lambda row: -lengths[row]), []
    while remaining_rows:
        size = max(token_budget // lengths[remaining_rows[0]], 1)
        batches.append(remaining_rows[:size])
        remaining_rows = remaining_rows[size:]
    return batches
