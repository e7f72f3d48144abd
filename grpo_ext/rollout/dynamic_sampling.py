"""Dynamic sampling: one loop that resamples until enough groups pass the filter of DAPO, GPG or PRIME."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from grpo_ext.rollout.groups import RolloutGroup


@dataclass(frozen=True)
class Refill:
    """An algorithm's rule for which groups to train on, and for when to stop sampling."""

    keeps: Callable[[RolloutGroup], bool]
    share: float  # sampling stops once the kept groups are this fraction of `prompts_per_step`
    max_rounds: int
    trains_on_rejected: bool  # whether the rejected groups that pad the batch enter the loss and its denominator


@dataclass(frozen=True)
class DynamicSamplingResult:
    groups: list[RolloutGroup]  # as many as one round has: kept ones, oldest first, then the last round's rejected ones
    trained_groups: int  # how many of the first `groups` enter the loss
    sampled: list[RolloutGroup]  # of every round, including the discarded groups
    rounds: int
    hit_limit: bool  # whether `max_rounds` or the token limit ended the loop


def select_groups(
    sample_round: Callable[[int], list[RolloutGroup]], rule: Refill | None, remaining_tokens: float = math.inf
) -> DynamicSamplingResult:
    """Call `sample_round(index)` until `rule` is met. If `rule` is None, the first round is the batch.

    No round starts once `remaining_tokens` are spent, so every algorithm exceeds a token limit by less than one round.
    """
    rule = rule or Refill(lambda group: True, share=1.0, max_rounds=1, trains_on_rejected=True)
    kept: list[RolloutGroup] = []
    sampled: list[RolloutGroup] = []
    for round_index in range(rule.max_rounds):
        new_groups = sample_round(round_index)
        sampled += new_groups
        rejected: list[RolloutGroup] = []
        for group in new_groups:
            (kept if rule.keeps(group) else rejected).append(group)
        has_enough = len(kept) / len(new_groups) >= rule.share  # in floating point 7 / 10 >= 0.7, but 7 < 0.7 * 10
        remaining_tokens -= sum(group.count_completion_tokens() for group in new_groups)
        if has_enough or remaining_tokens <= 0:
            break
    groups = (kept + rejected)[: len(new_groups)]
    trained_groups = len(groups) if rule.trains_on_rejected else min(len(kept), len(groups))
    return DynamicSamplingResult(groups, trained_groups, sampled, round_index + 1, hit_limit=not has_enough)
