"""The tables and conclusions of a comparison as plain text, shared by the terminal, Markdown and HTML outputs."""

import math
from dataclasses import dataclass

import numpy as np

from grpo_ext.report.comparison import (
    Comparison,
    Difference,
    Ranking,
    RankingEntry,
    describe_missing_runs,
    describe_unequal_budgets,
    describe_unequal_tokens,
)
from grpo_ext.report.learning_rates import format_rate
from grpo_ext.report.run_groups import format_setting_key
from grpo_ext.report.scores import EPISODE_COLUMNS, EvalKey
from grpo_ext.report.statistics import MAX_SEED_COUNT, POWER, Interval
from grpo_ext.report.targets import Cost, MedianCost, estimate_target_cost
from grpo_ext.report.verdicts import Outcome, Tuning

_MAX_GROUPS_FOR_ALL_PAIRS = 8  # with more groups, only the pairs that include the best group are shown
_OUTCOME_SENTENCES = {
    Outcome.BETTER: "It is better than {arms}.",
    Outcome.NO_DIFFERENCE: "There is no detectable difference from {arms}.",
    Outcome.UNRESOLVED_RATE: "It is ahead of {arms} at the selected learning rates, but there is no verdict, because "
    "the trials do not show that it wins at every rate that could be the best. Sweep those rates as arms.",
    Outcome.NO_SIGNAL: "There is no verdict against {arms}, {subject} had no learning signal.",
    Outcome.ONE_SEED: "One seed gives no estimate of the variance between seeds, so there is no verdict against "
    "{arms}.",
}


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    caption: str = ""


def format_score(value: float | None, is_fraction: bool, sign: str = "") -> str:
    """Format `value`, in percent (or percentage points) if `is_fraction`. `sign` is the format's sign option."""
    if value is None or math.isnan(value):
        return "–"
    return f"{100 * value:{sign}.1f}" if is_fraction else f"{value:{sign}.3f}"


def format_interval(interval: Interval | None, is_fraction: bool, sign: str = "") -> str:
    if interval is None or math.isnan(interval.low):
        return format_score(interval and interval.value, is_fraction, sign)
    return "{} [{}, {}]".format(*(format_score(value, is_fraction, sign) for value in interval))


def compute_mean_cost(entry: RankingEntry) -> dict[str, float]:
    """Return the steps, generated tokens and seconds of training, averaged over the runs of `entry`."""
    return {
        name: float(np.mean([run.get_last_value(name) for run in entry.runs])) for name in ("step", "tokens", "time")
    }


def compute_episode_means(entry: RankingEntry, eval_key: EvalKey) -> dict[str, float]:
    """Return the turns and tool calls of a scored episode, averaged over the runs of `entry`; NaN if it has none."""
    rows = [run.episode_means.get(eval_key, {}) for run in entry.runs]
    return {name: float(np.mean([row.get(name, np.nan) for row in rows])) for name in EPISODE_COLUMNS}


def describe_exclusions(count: int) -> str:
    """Return the text that follows a number of problems when `count` training questions were excluded from them."""
    return f" ({count:,} more excluded as trained on)" if count else ""


def format_ranking_title(ranking: Ranking) -> str:
    problems = f"{ranking.problem_count:,} problems{describe_exclusions(ranking.excluded_count)}"
    return f"{ranking.eval_key.label}: {ranking.eval_key.metric}, {problems}"


def format_conclusion(ranking: Ranking) -> str:
    """Return the verdicts on the best arm of `ranking` as sentences, with the limits that apply to them."""
    best, is_fraction = ranking.entries[0], ranking.eval_key.is_fraction
    score = format_score(best.mean.value, is_fraction) + ("%" if is_fraction else "")
    if len(ranking.entries) == 1:
        seeds = "one seed, so another may score differently" if len(best.runs) == 1 else f"{len(best.runs)} seeds"
        return f"{best.group.label} scored {score} with {seeds}."
    if not any(entry.evidence.has_learning_signal for entry in ranking.entries):
        return f"No arm had a learning signal, so there is no verdict. The highest mean is {score}."
    pairs = [pair for pair in ranking.differences if pair.first is best]
    if all(pair.outcome is Outcome.NO_DIFFERENCE for pair in ranking.differences):
        sentences = [
            f"There is {Outcome.NO_DIFFERENCE} between any two arms. The highest mean is {best.group.label}'s, {score}."
        ]
    else:
        verb = "shares" if ranking.entries[1].mean.value == best.mean.value else "has"
        sentences = [f"{best.group.label} {verb} the highest mean, {score}."]
        for outcome, template in _OUTCOME_SENTENCES.items():
            if labels := [pair.second.group.label for pair in pairs if pair.outcome is outcome]:
                arms = "; ".join(labels) if len(labels) < _MAX_GROUPS_FOR_ALL_PAIRS else f"{len(labels)} arms"
                subject = "which" if best.evidence.has_learning_signal else f"because {best.group.label}"
                sentences.append(template.format(arms=arms, subject=subject))
    if inequalities := describe_unequal_budgets(ranking.entries):
        sentences.append(f"The budgets are unequal: {inequalities}.")
    if missing_runs := describe_missing_runs(ranking.entries):
        sentences.append(f"The means may be biased, because {missing_runs}.")
    if undecided := [pair for pair in pairs if pair.outcome is Outcome.NO_DIFFERENCE]:
        sentences.append(_describe_sample_sizes(ranking, undecided))
    return " ".join(sentences)


def _describe_sample_sizes(ranking: Ranking, pairs: list[Difference]) -> str:
    """Return a sentence with the sample size that would detect `ranking.gap` in each of `pairs`."""
    prefix = f"To detect a true gap of {_format_gap(ranking)} with {POWER:.0%} power,"
    sizes = [pair.sample_size for pair in pairs if pair.sample_size]
    if len(sizes) < len(pairs):
        return f"{prefix} each arm would need more than {MAX_SEED_COUNT:,} seeds."
    if (problem_count := max(size.problem_count for size in sizes)) > ranking.problem_count:
        return (
            f"{prefix} more seeds are not enough: the {ranking.problem_count:,} problems are the limit, and at least "
            f"{problem_count:,} are needed."
        )
    seed_count = max(size.seed_count for size in sizes)
    if all(seed_count <= len(entry.runs) for pair in pairs for entry in (pair.first, pair.second)):
        return f"{prefix} these seeds are already enough."
    return f"{prefix} each arm would need about {seed_count:,} seeds."


def _format_gap(ranking: Ranking) -> str:
    gap = f"{ranking.gap * ranking.eval_key.display_scale:g}"
    return f"{gap} {'point' if gap == '1' else 'points'}" if ranking.eval_key.is_fraction else gap


def build_ranking_tables(ranking: Ranking) -> list[Table]:
    """Return the table of scores, followed by those of differences, learning rates and the target that apply."""
    tables = [_build_score_table(ranking)]
    if ranking.differences:
        tables.append(_build_difference_table(ranking))
    if any(entry.evidence.tuning for entry in ranking.entries):
        tables.append(_build_learning_rate_table(ranking))
    if ranking.target is not None:
        tables.append(_build_target_table(ranking, ranking.target))
    return tables


def _build_score_table(ranking: Ranking) -> Table:
    is_fraction, rows = ranking.eval_key.is_fraction, []
    for entry in ranking.entries:
        step, tokens, seconds = compute_mean_cost(entry).values()
        rows.append(
            [
                entry.group.label,
                str(len(entry.runs)),
                format_interval(entry.mean, is_fraction),
                " ".join(format_score(score, is_fraction) for score in entry.scores.mean(axis=1)),
                format_score(entry.untrained_mean, is_fraction),
                format_interval(entry.gain, is_fraction, "+"),
                *(text.replace("nan", "–") for text in (f"{step:,.0f}", f"{tokens:,.0f}", f"{seconds / 60:,.1f}")),
            ]
        )
    score_column = f"{ranking.eval_key.metric}{' %' if is_fraction else ''} [95%]"
    columns = ["arm", "seeds", score_column, "each seed", "untrained", "gain [95%]", "steps", "tokens", "minutes"]
    if any(ranking.eval_key in run.episode_means for entry in ranking.entries for run in entry.runs):
        columns += EPISODE_COLUMNS.values()
        for row, entry in zip(rows, ranking.entries, strict=True):
            row += [f"{mean:.2f}" for mean in compute_episode_means(entry, ranking.eval_key).values()]
    return Table(format_ranking_title(ranking), columns, rows, _format_caption(ranking))


def _build_difference_table(ranking: Ranking) -> Table:
    is_fraction, pairs = ranking.eval_key.is_fraction, ranking.differences
    caption = "The 95% intervals are paired by problem, and Bonferroni-corrected over all differences in the report."
    if len(ranking.entries) > _MAX_GROUPS_FOR_ALL_PAIRS:
        pairs = [pair for pair in pairs if pair.first is ranking.entries[0]]
        caption += " differences.csv has every pair."
    rows = [
        [
            pair.first.group.label,
            pair.second.group.label,
            format_interval(pair.interval, is_fraction, "+"),
            pair.verdict,
        ]
        for pair in pairs
    ]
    columns = ["first", "second", "first − second", "verdict"]
    if any(pair.outcome is Outcome.NO_DIFFERENCE for pair in pairs):
        columns.append(f"needed to detect {_format_gap(ranking)}")
        caption += f" The last column estimates the sample size for {POWER:.0%} power."
        for row, pair in zip(rows, pairs, strict=True):
            row.append(_format_sample_size(pair, ranking.problem_count))
    return Table("Differences", columns, rows, caption)


def _format_sample_size(pair: Difference, problem_count: int) -> str:
    if pair.outcome is not Outcome.NO_DIFFERENCE:
        return "–"
    if (size := pair.sample_size) is None:
        return f"over {MAX_SEED_COUNT:,} seeds"
    return (
        f"over {size.problem_count:,} problems" if size.problem_count > problem_count else f"{size.seed_count:,} seeds"
    )


def _build_learning_rate_table(ranking: Ranking) -> Table:
    rows = []
    for entry in ranking.entries:
        if tuning := entry.evidence.tuning:
            is_fraction = (entry.runs[0].find_training_key() or ranking.eval_key).is_fraction
            for rate, scores in sorted(tuning.trials.scores.items()):
                cells = ["failed" if score is None else format_score(score, is_fraction) for score in scores]
                rows.append([entry.group.label, format_rate(rate), " ".join(cells), _describe_rate(tuning, rate)])
    caption = (
        "The trials were scored on validation problems. A tied rate is not significantly worse than the selected one."
    )
    return Table("Learning rates", ["arm", "learning rate", "each trial", "result"], rows, caption)


def _describe_rate(tuning: Tuning, rate: float) -> str:
    if rate == tuning.trials.select_rate():
        return "selected, at the edge" if tuning.is_at_edge else "selected"
    return "tied" if rate in tuning.tied_rates else "worse"


def _build_target_table(ranking: Ranking, target: float) -> Table:
    eval_key, rows = ranking.eval_key, []
    for entry in ranking.entries:
        tokens, seconds = (estimate_target_cost(entry.runs, entry.curves, axis, target) for axis in ("tokens", "time"))
        cost = tokens or seconds
        cells = [_format_median_cost(tokens, 1, ",.0f"), _format_median_cost(seconds, 60, ",.2f")]
        reached = f"{cost.reached_count} of {len(entry.runs)}" if cost else "–"
        rows.append([entry.group.label, reached, *cells, f"{cost.confidence:.0%}" if cost and cost.confidence else "–"])
    title = f"Cost to reach {eval_key.metric} {format_score(target, eval_key.is_fraction)}"
    caption = (
        "The medians and their intervals cover the seeds, on these problems. A run's cost is interpolated between two "
        "evaluations. A run that never reached the target counts as more than its whole budget, shown by >."
    )
    if any(row[1] == "–" for row in rows):
        caption += " An arm has no cost if one of its runs reached the target before its first evaluation."
    columns = ["arm", "seeds that reached it", "median tokens", "median minutes", "confidence"]
    return Table(title + ("%" if eval_key.is_fraction else ""), columns, rows, caption)


def _format_median_cost(estimate: MedianCost | None, unit: int, number_format: str) -> str:
    def format_cost(cost: Cost) -> str:
        return f"{'>' if cost.is_censored else ''}{cost.value / unit:{number_format}}"

    if estimate is None:
        return "–"
    interval = f" [{format_cost(estimate.low)}, {format_cost(estimate.high)}]" if estimate.confidence else ""
    return format_cost(estimate.median) + interval


def _format_caption(ranking: Ranking) -> str:
    seed_counts = {len(entry.runs) for entry in ranking.entries}
    if seed_counts == {1}:
        caption = "One seed: the intervals cover the choice of problems only."
    elif 1 in seed_counts:
        caption = "The intervals cover both seeds and problems; with one seed, problems only."
    else:
        caption = "The intervals cover both seeds and problems."
    if seed_counts != {1} and len({run.lineage[0] for entry in ranking.entries for run in entry.runs}) == 1:
        caption += " All runs branch from one run, so the intervals and verdicts hold only for that parent."
    if missing_runs := describe_missing_runs(ranking.entries):
        caption += f" The means may be biased, because {missing_runs}."
    if describe_unequal_tokens(ranking.entries):
        caption += " The arms generated unequal numbers of tokens; set max_generated_tokens to give each the same."
    return caption


def build_settings_table(comparison: Comparison) -> Table:
    """Return a table with one row per value of each differing setting, so its width is independent of the groups."""
    rows = []
    for key in comparison.differing_keys:
        labels_by_value: dict[str, list[str]] = {}
        for group in comparison.groups:
            labels_by_value.setdefault(group.format_setting(key), []).append(group.label)
        if key != "algo":
            rows += [
                [format_setting_key(key) if index == 0 else "", value, "; ".join(labels_by_value[value])]
                for index, value in enumerate(labels_by_value)
            ]
    return Table("Settings that differ", ["setting", "value", "arms"], rows)
