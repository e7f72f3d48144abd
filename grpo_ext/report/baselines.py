"""Detection of scorers that differ despite equal identities, from the scores of the untrained model."""

import math
from functools import cache
from itertools import combinations

import numpy as np

from grpo_ext.config.fields import get_field_spec
from grpo_ext.report.results import RunResults
from grpo_ext.report.scores import EvalKey
from grpo_ext.report.statistics import compute_difference_interval

# Keys of config.yaml, outside the trainer's config, that can change the completions of an untrained model.
_GENERATION_KEYS = ("model", "model.name", "peft.name", "held_out_sample", "processes")
_GENERATION_PREFIXES = ("quantization.", "prompt.", "env.")


def find_baseline_conflict(groups: list[list[RunResults]], eval_key: EvalKey) -> tuple[RunResults, RunResults] | None:
    """Return one run from each of two `groups` whose identical untrained model scored differently on `eval_key`."""
    groups = [runs for group in groups if (runs := [run for run in group if eval_key in run.untrained_scores])]
    for first, second in combinations(groups, 2):
        if _has_conflict(first, second, eval_key, math.comb(len(groups), 2)):
            return first[0], second[0]
    return None


def _has_conflict(first: list[RunResults], second: list[RunResults], eval_key: EvalKey, comparison_count: int) -> bool:
    """Return whether the untrained scores differ by more than a stochastic scorer or GPU rounding can explain."""
    runs = first + second
    scores = np.array([run.untrained_scores[eval_key] for run in runs])
    is_comparable = np.isfinite(scores).all(axis=0)
    digests = np.array(
        [run.untrained_completion_digests[eval_key] for run in runs if eval_key in run.untrained_completion_digests]
    )
    if len(digests) == len(runs):
        is_comparable &= (digests == digests[0]).all(axis=0)
        is_deterministic = True
    elif all(_get_generation_settings(run) == _get_generation_settings(runs[0]) for run in runs):
        is_deterministic = not len(digests) and runs[0].settings.get("args.use_cpu") != "false"
    else:
        return False
    if not is_comparable.any():
        return False
    first_scores, second_scores = np.split(scores[:, is_comparable], [len(first)])
    if is_deterministic and all(
        np.allclose(group_scores, group_scores[0]) for group_scores in (first_scores, second_scores)
    ):
        return not np.allclose(first_scores[0], second_scores[0])
    interval = compute_difference_interval(first_scores, second_scores, eval_key.is_fraction, comparison_count)
    return interval.low > 0 or interval.high < 0


def _get_generation_settings(run: RunResults) -> dict[str, str]:
    return {key: value for key, value in run.settings.items() if _affects_greedy_output(key)}


@cache
def _affects_greedy_output(key: str) -> bool:
    if key.startswith("args."):
        return get_field_spec(key.removeprefix("args.")).affects_greedy_output
    return key in _GENERATION_KEYS or key.startswith(_GENERATION_PREFIXES)
