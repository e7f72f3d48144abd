"""The metrics, scores and completion records of sampled groups, which are written to the run directory."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from grpo_ext.envs.episode import compute_episode_metrics
from grpo_ext.evals.scores import digest_completions
from grpo_ext.rewards.accuracy import VERDICT_COLUMN
from grpo_ext.rewards.arguments import NO_SOURCE
from grpo_ext.rewards.verifier import Verdict
from grpo_ext.rollout.dynamic_sampling import DynamicSamplingResult
from grpo_ext.rollout.groups import RolloutGroup, split_by_source

_SOURCE_METRICS = ("reward", "accuracy", "scored", "truncated", "completions/mean_length")


def compute_outcome_metrics(groups: Sequence[RolloutGroup], reward_names: Sequence[str]) -> dict[str, float]:
    """Return metrics over all completions of the training or held-out `groups`, and over each source of a mixture."""
    metrics = _summarize_outcomes(groups, reward_names)
    for source, source_groups in split_by_source(groups).items():
        if source != NO_SOURCE:
            values = _summarize_outcomes(source_groups, reward_names)
            metrics |= {f"{name}/{source}": values[name] for name in _SOURCE_METRICS if name in values}
    return metrics


def count_trained_groups(result: DynamicSamplingResult) -> dict[str, float]:
    """Return how many groups of each source of a mixture enter the loss, which dynamic sampling can skew."""
    counts = Counter(group.source for group in result.groups[: result.trained_groups])
    return {f"trained_groups/{source}": counts[source] for source in split_by_source(result.sampled) if source}


def _summarize_outcomes(groups: Sequence[RolloutGroup], reward_names: Sequence[str]) -> dict[str, float]:
    """Return the metrics of `groups`. The means omit missing scores."""
    completions = [completion for group in groups for completion in group.completions]
    token_count = sum(len(completion.ids) for completion in completions)
    metrics = {"reward": torch.cat([group.rewards for group in groups]).nanmean().item()}
    correct = torch.cat([group.correct for group in groups])
    metrics["accuracy"] = correct.nanmean().item()
    metrics["scored"] = int(_get_scores(groups)[1].isfinite().sum())
    metrics["truncated"] = sum(completion.truncated for completion in completions) / len(completions)
    metrics["generated_tokens"] = token_count
    metrics["completions/mean_length"] = token_count / len(completions)
    lengths = torch.tensor([len(completion.ids) for completion in completions], dtype=torch.float64)
    metrics["completions/mean_length_correct"] = lengths[correct == 1].mean().item()
    metrics["completions/mean_length_incorrect"] = lengths[correct == 0].mean().item()
    means = torch.cat([group.scores for group in groups]).nanmean(dim=0).tolist()
    metrics |= {f"rewards/{name}/mean": mean for name, mean in zip(reward_names, means, strict=True)}
    metrics |= compute_episode_metrics([completion.episode for completion in completions if completion.episode])
    if verdicts := [verdict for group in groups for verdict in group.extras.get(VERDICT_COLUMN, []) if verdict]:
        metrics |= {f"verdicts/{verdict}": verdicts.count(verdict) / len(verdicts) for verdict in Verdict}
    return drop_nan_metrics(metrics)


def get_problem_scores(groups: Sequence[RolloutGroup]) -> dict[str, Any]:
    """Return the score of each held-out problem in `groups`, or None if it has none, for paired comparisons."""
    metric, scores = _get_scores(groups)
    return {"metric": metric, "scores": [None if math.isnan(score) else score for score in scores.tolist()]}


def digest_groups(groups: Sequence[RolloutGroup]) -> list[str]:
    return [digest_completions(group.prompt_ids, [row.ids for row in group.completions]) for group in groups]


def _get_scores(groups: Sequence[RolloutGroup]) -> tuple[str, torch.Tensor]:
    """Return the accuracy of each completion, or its reward if none has an accuracy, with the name of that metric."""
    correct = torch.cat([group.correct for group in groups])
    if correct.isnan().all():
        return "reward", torch.cat([group.rewards for group in groups])
    return "accuracy", correct


def drop_nan_metrics(metrics: dict[str, float]) -> dict[str, float]:
    """Return `metrics` as Python numbers, without the NaN values."""
    return {
        name: value if isinstance(value, int) else float(value)
        for name, value in metrics.items()
        if not math.isnan(value)
    }


def compute_exploration_metrics(groups: Sequence[RolloutGroup]) -> dict[str, float]:
    logps = [logp for group in groups for completion in group.completions for logp in completion.logps]
    zero_std_fraction = sum(not group.has_signal() for group in groups) / len(groups)
    return {
        "frac_reward_zero_std": zero_std_fraction if len(groups[0].completions) > 1 else math.nan,
        # The mean surprisal of sampled tokens estimates the entropy, and covers the rows that the update skips.
        "entropy": -sum(logps) / len(logps),
    }


def get_no_signal_remedy(metrics: dict[str, float]) -> str:
    if metrics["truncated"] > 0.5:
        limits = ("max_turns", "max_environment_tokens")
        limit = next(
            (name for name in limits if metrics.get(f"episodes/finish/{name}", 0) > 0.25), "max_completion_length"
        )
        return f"{metrics['truncated']:.0%} of the completions were truncated: raise {limit}."
    if metrics.get("accuracy") == 1:
        return "Every answer was correct: choose harder problems."
    return "Check the completions, reference answers and rewards, or try a stronger model or easier problems."


def build_completion_records(groups: Sequence[RolloutGroup]) -> Iterator[dict[str, Any]]:
    for group in groups:
        rewards = group.rewards.tolist()
        for row, (completion, text) in enumerate(zip(group.completions, group.texts, strict=True)):
            extra = {name: values[row] for name, values in group.extras.items() if row < len(values)}
            if completion.episode:
                extra |= {"finish_reason": str(completion.episode.finish_reason), **completion.episode.events}
            yield {
                "prompt": completion.episode.prompt if completion.episode else group.example["prompt"],
                "answer": group.example.get("answer"),
                "completion": text,
                "reward": rewards[row],
                "truncated": completion.truncated,
            } | {key: value for key, value in (("source", group.source), ("extra", extra)) if value}
