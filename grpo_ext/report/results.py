"""The settings, metric series and final scores that a comparison reads from a run directory."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from grpo_ext.report.learning_rates import LearningRateTrials
from grpo_ext.report.scores import (
    TRAINING_EVALUATIONS,
    EvalKey,
    ScoreRecord,
    read_evaluation_scores,
    read_held_out_scores,
)
from grpo_ext.report.series import build_series, has_learning_signal
from grpo_ext.report.settings import flatten_settings, list_ancestors
from grpo_ext.runs.config import get_trainer_args, has_ended
from grpo_ext.runs.directory import RunDirectory, check_format_version

_MIN_DISTINCT_FRACTION = 0.8
_SEED_KEYS = ("seed", "data_seed")


@dataclass(eq=False)
class RunResults:
    directory: RunDirectory
    settings: dict[str, str]  # formatted values, by dotted key
    seed: tuple[Any, ...]  # the values of `_SEED_KEYS`, followed by any other values that its ancestors had
    lineage: list[str]  # the ID of each run that it was branched from, oldest first, followed by its own
    series: dict[str, np.ndarray]  # steps and values, (2, points), of each metric and each curve axis
    is_finished: bool
    final_scores: dict[EvalKey, np.ndarray]  # one score per problem; the preferred evaluation comes first
    untrained_scores: dict[EvalKey, np.ndarray]
    scores_by_step: dict[EvalKey, dict[int, np.ndarray]]  # of the evaluations during training, not split by source
    excluded_indices: dict[EvalKey, Sequence[int]]  # of training questions, which are NaN in `final_scores`
    untrained_completion_digests: dict[EvalKey, np.ndarray]  # one per problem, if the run recorded them
    episode_means: dict[EvalKey, dict[str, float]]  # of the final scores that come from episodes
    reward_edit_steps: list[int]
    has_duplicate_questions: bool  # whether the evaluations during training scored the same questions repeatedly
    learning_rate_trials: LearningRateTrials | None  # None if the learning rate was given
    has_learning_signal: bool

    def find_training_key(self) -> EvalKey | None:
        """Return the key of the last evaluation during training. That of a mixture covers all its sources."""
        return next((key for key in self.final_scores if key.name in TRAINING_EVALUATIONS), None)

    def count_inherited_tokens(self) -> float:
        """Return the tokens that were generated before the run was branched, or 0 if it is not a branch."""
        return self.series["tokens"][1, 0] if len(self.lineage) > 1 and "tokens" in self.series else 0

    def get_last_value(self, name: str) -> float:
        return self.series[name][1, -1] if name in self.series else np.nan


def read_run(directory: RunDirectory, metric: str | None, scored_step: int | None = None) -> RunResults:
    """Read the run in `directory`, including the series of every logged metric.

    `metric` selects among the metrics of `evaluate`. The final scores are those of `scored_step`, which defaults to the
    last step.
    """
    config, lines = directory.read_config(), directory.read_metrics()
    check_format_version(config, directory.path)
    args, step = get_trainer_args(config), lines[-1]["step"] if lines else 0
    records = [*read_held_out_scores(directory, config, lines), *read_evaluation_scores(directory, config, metric)]
    final_records, untrained_records = (
        dict(reversed({record.eval_key: record for record in records if record.step == expected_step}.items()))
        for expected_step in (scored_step or step, 0)
    )
    ancestors = list_ancestors(config)
    is_finished = step > 0 and (has_ended(config, lines) or directory.is_finished())
    parent_seeds = [record["settings"][key] for record in ancestors for key in _SEED_KEYS if key in record["settings"]]
    return RunResults(
        directory=directory,
        settings=flatten_settings(config),
        seed=(args.get("seed", config.get("seed", str(directory.path))), args.get("data_seed"), *parent_seeds),
        lineage=[record["run_id"] or str(Path(record["checkpoint"]).parent) for record in ancestors]
        + [config.get("run_id") or str(directory.path.resolve())],
        series=build_series(lines, ancestors),
        is_finished=is_finished,
        final_scores={eval_key: record.align_scores() for eval_key, record in final_records.items()},
        untrained_scores={eval_key: record.align_scores() for eval_key, record in untrained_records.items()},
        scores_by_step=_collect_training_scores(records),
        excluded_indices={eval_key: record.excluded_indices for eval_key, record in final_records.items()},
        untrained_completion_digests={
            eval_key: record.align_values(record.completion_digests, "")
            for eval_key, record in untrained_records.items()
            if record.completion_digests
        },
        episode_means={key: record.episode_means for key, record in final_records.items() if record.episode_means},
        reward_edit_steps=[edit["from_step"] for edit in config.get("resolved", {}).get("reward_history", [])[1:]],
        has_duplicate_questions="reward_history" not in config.get("resolved", {})
        and _has_repeated_prompts(directory, step),
        learning_rate_trials=LearningRateTrials.from_config(config),
        has_learning_signal=has_learning_signal(lines, is_finished),
    )


def _collect_training_scores(records: list[ScoreRecord]) -> dict[EvalKey, dict[int, np.ndarray]]:
    scores: dict[EvalKey, dict[int, np.ndarray]] = {}
    for record in records:
        if record.eval_key.name in TRAINING_EVALUATIONS:
            scores.setdefault(record.eval_key, {})[record.step] = record.align_scores()
    return scores


def _has_repeated_prompts(directory: RunDirectory, step: int) -> bool:
    """Return whether the held-out completions of `step` repeat their prompts.

    A run without `reward_history` scored every row, not every distinct question, and has no other record of that.
    """
    records = directory.read_head_and_tail_completions(held_out_only=True)
    prompts = [json.dumps(record.get("prompt")) for record in records if record["step"] == step]
    return len(set(prompts)) < _MIN_DISTINCT_FRACTION * len(prompts)
