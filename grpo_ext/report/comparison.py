"""Rankings of run groups on each evaluation, and the statistical significance of their differences.

A run group holds the runs that differ only in their seed. Reports call it an arm.
"""

import math
from dataclasses import dataclass, field
from functools import cache
from itertools import combinations
from pathlib import Path

import numpy as np

from grpo_ext.report.baselines import find_baseline_conflict
from grpo_ext.report.results import RunResults, read_run
from grpo_ext.report.run_groups import (
    RunGroup,
    find_differing_settings,
    find_run_groups,
    group_by_key,
    label_run_groups,
)
from grpo_ext.report.scores import EvalKey, is_training_evaluation
from grpo_ext.report.statistics import (
    Interval,
    SampleSize,
    compute_difference_interval,
    compute_mean_interval,
    estimate_sample_size,
)
from grpo_ext.report.targets import compute_score_curve
from grpo_ext.report.verdicts import Evidence, Outcome, Tuning, assess_tuning, decide_outcome
from grpo_ext.runs.directory import RunDirectory, find_runs
from grpo_ext.validation import InputError

_MAX_TOKEN_RATIO = 1.1  # above it, the budgets of two arms are unequal
_DEFAULT_GAP_POINTS = 5
_DEFAULT_GAP_STD = 0.1  # of a reward across problems. For an accuracy of 50%, it is `_DEFAULT_GAP_POINTS`
_MAX_LISTED_RUNS = 5
_EVALUATE_COMMAND = "python -m grpo_ext.evaluate run=[RUN,RUN] tasks=[TASK]"


@dataclass
class RankingEntry:
    group: RunGroup
    runs: list[RunResults]  # the group's runs that have a score on this evaluation
    scores: np.ndarray  # (seeds, problems)
    curves: list[np.ndarray]  # each run's steps and mean scores; empty unless this is the evaluation during training
    mean: Interval
    untrained_mean: float | None
    gain: Interval | None
    evidence: Evidence
    token_count: float  # the mean over `runs`; NaN if it was not logged


@dataclass
class Difference:
    first: RankingEntry  # the entry with the higher mean
    second: RankingEntry
    interval: Interval
    outcome: Outcome
    sample_size: SampleSize | None = None  # to detect the ranking's `gap`, if there is no detectable difference

    @property
    def verdict(self) -> str:
        """Return the outcome as text, followed by any inequality between the budgets of the two arms."""
        if self.outcome not in (Outcome.BETTER, Outcome.NO_DIFFERENCE):
            return str(self.outcome)
        text = f"{self.first.group.label} {self.outcome}" if self.outcome is Outcome.BETTER else str(self.outcome)
        entries = [self.first, self.second]
        caveats = ", and ".join(filter(None, [describe_unequal_budgets(entries), describe_missing_runs(entries)]))
        return f"{text}, but {caveats}" if caveats else text


def describe_missing_runs(entries: list[RankingEntry]) -> str:
    """Return a clause that counts the runs of `entries` that are unfinished or unscored, or an empty string."""
    counts = [
        f"{len(entry.runs)} of the {len(entry.group.runs)} runs of {entry.group.label}"
        for entry in entries
        if len(entry.runs) < len(entry.group.runs)
    ]
    return f"there are final scores for only {'; '.join(counts)}" if counts else ""


def describe_unequal_tokens(entries: list[RankingEntry]) -> str:
    """Return a clause that compares the extreme token counts of `entries`, or an empty string if they are similar.

    If all runs are branches, the tokens that all of them inherited are omitted, since they would hide a difference.
    """
    counted = sorted((entry for entry in entries if entry.token_count > 0), key=lambda entry: entry.token_count)
    if not counted:
        return ""
    fewest, most = counted[0], counted[-1]
    inherited_count = min(run.count_inherited_tokens() for entry in counted for run in entry.runs)
    if (ratio := (most.token_count - inherited_count) / (fewest.token_count - inherited_count)) <= _MAX_TOKEN_RATIO:
        return ""
    clause = f"{most.group.label} generated {ratio:.1f} times as many tokens as {fewest.group.label}"
    return f"{clause} after the first {inherited_count:,.0f}" if inherited_count else clause


def describe_unequal_budgets(entries: list[RankingEntry]) -> str:
    """Return a clause that says how the training or tuning budgets of `entries` differ, or an empty string."""
    clauses = [describe_unequal_tokens(entries)]
    untuned_labels = [entry.group.label for entry in entries if entry.evidence.tuning is None]
    if 0 < len(untuned_labels) < len(entries):
        clauses.append(f"the learning rate was not searched for {'; '.join(untuned_labels)}")
    return ", and ".join(filter(None, clauses))


@dataclass
class Ranking:
    eval_key: EvalKey
    entries: list[RankingEntry]  # best first
    excluded_count: int  # questions that some run trained on, which are excluded from every run
    differences: list[Difference] = field(default_factory=list)
    gap: float = math.nan  # the true difference that the sample sizes of `differences` would detect
    target: float | None = None  # the score whose cost is reported; only for the evaluation during training

    @property
    def problem_count(self) -> int:
        return self.entries[0].scores.shape[1]


@dataclass
class Comparison:
    groups: list[RunGroup]
    differing_keys: list[str]  # the settings that differ between runs
    axes: list[str]  # the differing settings that appear in the group labels
    notes: list[str]
    rankings: list[Ranking] = field(default_factory=list)
    ranking_errors: list[str] = field(default_factory=list)

    def list_groups_best_first(self) -> list[RunGroup]:
        ranked = [entry.group for ranking in self.rankings for entry in ranking.entries]
        return list({group.label: group for group in ranked + self.groups}.values())


def compare_runs(
    paths: list[Path],
    metric: str | None = None,
    all_finished: bool = False,
    gap: float | None = None,
    target: float | None = None,
) -> Comparison:
    """Compare the runs in `paths`, each of which is a run directory or contains some.

    `metric` selects among the metrics of `evaluate`. `all_finished` ranks every run as if it had finished. `gap` and
    `target` are those of `Ranking`, but in percent for an accuracy.
    """
    if gap is not None and not 0 < gap < math.inf:
        raise InputError(f"--gap={gap:g} is invalid; give a positive number, in percentage points for an accuracy.")
    if target is not None and not math.isfinite(target):
        raise InputError(f"--target={target:g} is invalid; give a finite number, in percent for an accuracy.")
    notes: list[str] = []
    all_runs = [read_run(directory, metric) for directory in _find_run_directories(paths, notes)]
    for run in all_runs:
        run.is_finished |= all_finished
    groups = find_run_groups(all_runs, notes)
    differing_keys = find_differing_settings(groups)
    comparison = Comparison(groups, differing_keys, label_run_groups(groups, differing_keys), notes)
    runs = [run for group in groups for run in group.runs]
    if unfinished := [run for run in runs if not run.is_finished]:
        notes.append(
            f"Not finished, and therefore not ranked: {_format_run_paths(unfinished)}. If they failed, omitting "
            "them biases their arms' scores upward."
        )
    if without_signal := [run for run in runs if not run.has_learning_signal]:
        notes.append(
            f"No learning signal in {_format_run_paths(without_signal)}: all rewards were equal, or every gradient was "
            "zero. Check the completions and rewards in completions.jsonl."
        )
    notes += [
        f"The reward code of {run.directory.path} was edited after step {step}, so it is not pooled with "
        "unedited seeds."
        for run in runs
        for step in run.reward_edit_steps
    ]
    finished = [run for run in runs if run.is_finished]
    names = dict.fromkeys(eval_key.name for run in finished for eval_key in run.final_scores)
    for name in sorted(names, key=lambda name: (is_training_evaluation(name), name)):
        _rank_groups(comparison, name, finished)
    if finished and metric and all(map(is_training_evaluation, names)):
        comparison.ranking_errors.append(
            f"No evaluation has measured {metric}; run grpo_ext.evaluate with num_generations=8."
        )
    elif finished and not names:
        notes.append("No run has a final score. Train with eval_every above 0, or run grpo_ext.evaluate.")
    comparison_count = sum(math.comb(len(ranking.entries), 2) for ranking in comparison.rankings)
    for ranking in comparison.rankings:
        ranking.gap, ranking.target = _select_gap(ranking, gap), _select_target(ranking, target)
        ranking.differences = [
            _build_difference(ranking, *pair, comparison_count) for pair in combinations(ranking.entries, 2)
        ]
    if target is not None and all(ranking.target is None for ranking in comparison.rankings):
        notes.append(f"--target={target:g} has no effect, because no evaluation during training is ranked.")
    return comparison


def _select_gap(ranking: Ranking, requested_gap: float | None) -> float:
    if requested_gap is not None or ranking.eval_key.is_fraction:
        return (requested_gap or _DEFAULT_GAP_POINTS) / ranking.eval_key.display_scale
    return float(f"{_DEFAULT_GAP_STD * np.concatenate([entry.scores for entry in ranking.entries]).std():.1g}")


def _select_target(ranking: Ranking, requested_target: float | None) -> float | None:
    """Return `requested_target`, or else the score halfway from the untrained model's to the highest mean.

    The default needs several arms, and evaluations between the first and the last step.
    """
    best, eval_key = ranking.entries[0], ranking.eval_key
    if not best.curves:
        return None
    if requested_target is not None:
        return requested_target / eval_key.display_scale
    has_curves = all(curve.shape[1] > 2 for entry in ranking.entries for curve in entry.curves)
    if not has_curves or len(ranking.entries) < 2 or best.untrained_mean is None:
        return None
    target = round((best.untrained_mean + best.mean.value) / 2, 3)
    return target if target > best.untrained_mean + 1e-3 else None


def _build_difference(ranking: Ranking, first: RankingEntry, second: RankingEntry, comparison_count: int) -> Difference:
    is_fraction = ranking.eval_key.is_fraction
    interval = compute_difference_interval(first.scores, second.scores, is_fraction, comparison_count)
    difference = Difference(first, second, interval, decide_outcome(first.evidence, second.evidence, interval))
    if difference.outcome is Outcome.NO_DIFFERENCE:
        difference.sample_size = estimate_sample_size(
            first.scores, second.scores, ranking.gap, is_fraction, comparison_count
        )
    return difference


def _find_run_directories(paths: list[Path], notes: list[str]) -> list[RunDirectory]:
    """Return the runs in `paths`, and add to `notes` the sweep jobs that failed and left no metrics."""
    paths, find_runs_cached = [path.expanduser() for path in paths], cache(find_runs)
    directories = {directory.path.resolve(): directory for path in paths for directory in find_runs_cached(path)}
    jobs = [job for path in paths for job in (path, *sorted(path.glob("*"))) if job.name.isdigit() or job == path]
    failed_jobs = [job for job in jobs if directories and job.is_dir() and not find_runs_cached(job)]
    for path in paths:
        if not find_runs_cached(path) and path not in failed_jobs:
            problem = "has no metrics.jsonl, even in its subdirectories" if path.exists() else "does not exist"
            raise InputError(f"{path} {problem}. Pass run directories, or the directory of a sweep.")
    if failed_jobs:
        notes.append(f"These jobs completed no step, and are omitted: {', '.join(map(str, failed_jobs))}.")
    return list(directories.values())


def _rank_groups(comparison: Comparison, name: str, finished: list[RunResults]) -> None:
    """Add a ranking for each version of the task `name` that all its runs were scored on, the largest first."""
    keys_by_run = {run: keys for run in finished if (keys := [key for key in run.final_scores if key.name == name])}
    runs, all_keys = list(keys_by_run), {key for keys in keys_by_run.values() for key in keys}
    shared_keys = [key for key in keys_by_run[runs[0]] if all(key in run.final_scores for run in runs)]
    if not shared_keys:
        comparison.ranking_errors.append(_format_ranking_error(name, runs))
        return
    if is_training_evaluation(name) and (with_duplicates := [run for run in runs if run.has_duplicate_questions]):
        comparison.ranking_errors.append(
            f"{name}: not ranked, because the scores of {_format_run_paths(with_duplicates)} count the same questions "
            f"several times. Score each question once: {_EVALUATE_COMMAND}."
        )
        return
    if unscored_runs := [run for run in finished if run not in keys_by_run]:
        comparison.notes.append(
            f"These runs have no score on {name}, and are omitted from its ranking: {_format_run_paths(unscored_runs)}."
        )
    unshared_versions = set(map(_get_task_version, all_keys)) - set(map(_get_task_version, shared_keys))
    if not is_training_evaluation(name) and unshared_versions:
        comparison.notes.append(f"Evaluations of {name} that only some of the runs have are omitted.")
    if any(len(keys) > 1 for keys in group_by_key(all_keys, lambda key: key._replace(sampling=""))):
        comparison.notes.append(
            f"{name}: completions that were sampled with different settings are not ranked. Run evaluate with the "
            "same temperature, top_k and top_p for every run."
        )
    preferred_keys = [keys[0] for keys in group_by_key(shared_keys, _get_task_version)]
    for eval_key in sorted(preferred_keys, key=lambda key: -len(runs[0].final_scores[key])):
        _add_ranking(comparison, eval_key, runs)


def _add_ranking(comparison: Comparison, eval_key: EvalKey, runs: list[RunResults]) -> None:
    """Rank the groups of `runs` on the problems that all of them have a score for, or add a ranking error."""
    groups = [(group, seeds) for group in comparison.groups if (seeds := [run for run in group.runs if run in runs])]
    if conflict := find_baseline_conflict([seeds for _, seeds in groups], eval_key):
        comparison.ranking_errors.append(
            f"{eval_key.label}: not ranked, because the same untrained model scored differently in "
            f"{_format_run_paths(list(conflict))}, so their scorers differ. Score them all with one command: "
            f"{_EVALUATE_COMMAND}."
        )
        return
    is_scored = np.isfinite(np.sum([run.final_scores[eval_key] for run in runs], axis=0))
    excluded_count = len({index for run in runs for index in run.excluded_indices[eval_key]})
    if unscored_count := (~is_scored).sum() - excluded_count:
        comparison.notes.append(
            f"{eval_key.name}: {unscored_count:,} problems lack a score in some run, and are excluded from all runs."
        )
    if not is_scored.any():
        comparison.ranking_errors.append(f"{eval_key.label}: not ranked, because no problem has a score in every run.")
        return
    entries = [_build_ranking_entry(group, seeds, eval_key, is_scored) for group, seeds in groups]
    comparison.rankings.append(Ranking(eval_key, sorted(entries, key=lambda entry: -entry.mean.value), excluded_count))


def _get_task_version(eval_key: EvalKey) -> EvalKey:
    return eval_key._replace(metric="", sampling="")


def _build_ranking_entry(
    group: RunGroup, runs: list[RunResults], eval_key: EvalKey, is_scored: np.ndarray
) -> RankingEntry:
    scores = np.array([run.final_scores[eval_key][is_scored] for run in runs])
    mean = compute_mean_interval(scores, eval_key.is_fraction)
    curves = [compute_score_curve(run, eval_key, is_scored) for run in runs if eval_key in run.scores_by_step]
    # The untrained scores differ between seeds if the model is initialized randomly, or the scorer is sampled.
    rows = [run.untrained_scores[eval_key][is_scored] for run in runs if eval_key in run.untrained_scores]
    untrained = np.array([row for row in rows if np.isfinite(row).all()])
    evidence = Evidence(len(runs), any(run.has_learning_signal for run in runs), _assess_group_tuning(runs))
    token_count = float(np.mean([run.get_last_value("tokens") for run in runs]))
    if not untrained.size:
        return RankingEntry(group, runs, scores, curves, mean, None, None, evidence, token_count)
    gain = compute_difference_interval(scores, untrained, eval_key.is_fraction)
    return RankingEntry(group, runs, scores, curves, mean, float(untrained.mean()), gain, evidence, token_count)


def _assess_group_tuning(runs: list[RunResults]) -> Tuning | None:
    """Return the largest learning-rate search that `runs` record, or None if their rate was given."""
    if not (searches := [run.learning_rate_trials for run in runs if run.learning_rate_trials]):
        return None
    eval_key = runs[0].find_training_key()  # it has the scorer and the metric of the trials
    rows = [run.final_scores[eval_key] for run in runs if eval_key is not None and eval_key in run.final_scores]
    scores = np.array(rows, ndmin=2)
    trials = max(searches, key=lambda trials: trials.trial_count)
    return assess_tuning(trials, scores[:, np.isfinite(scores).all(axis=0)], eval_key)


def _format_ranking_error(name: str, runs: list[RunResults]) -> str:
    def get_eval_key(run: RunResults) -> EvalKey:
        return next(eval_key for eval_key in run.final_scores if eval_key.name == name)

    command = _EVALUATE_COMMAND
    if len({get_eval_key(run).environment for run in runs}) > 1:
        reason, command = "with different tools or environments", f"{command} env=PRESET"
    elif len({get_eval_key(run).problems_digest for run in runs}) > 1:
        reason = "on different problems"
    elif len({get_eval_key(run).teacher for run in runs} - {""}) > 1:
        reason = "by their KL to different teachers, or with different sampling settings or token limits"
        command += " reward.accuracy.function=FILE:NAME"
    else:
        reason = "by different scorers, metrics or sampling settings"
    subsets = [f"({_format_run_paths(subset)})" for subset in group_by_key(runs, get_eval_key)[:_MAX_LISTED_RUNS]]
    return (
        f"{name}: not ranked, because the runs were scored {reason}: {' against '.join(subsets)}. Score them all with "
        f"one command: {command}."
    )


def _format_run_paths(runs: list[RunResults]) -> str:
    paths = ", ".join(str(run.directory.path) for run in runs[:_MAX_LISTED_RUNS])
    return f"{paths} and {len(runs) - _MAX_LISTED_RUNS} more" if len(runs) > _MAX_LISTED_RUNS else paths
