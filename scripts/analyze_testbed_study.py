"""Print the analysis of the runs that run_testbed_study.py has written, and save it as DIRECTORY/analysis.md.

python scripts/analyze_testbed_study.py DIRECTORY
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import stats
from tabulate import tabulate

from grpo_ext.report.statistics import Interval, compute_difference_interval, compute_mean_interval
from grpo_ext.runs.directory import RunDirectory


class Control(NamedTuple):
    """An arm of the main sweep with `changes` to its settings, at that arm's selected learning rate."""

    algo: str
    changes: tuple[str, ...]


MAIN_SWEEP, TRL_DIRECTORY = "main", "trl"
CONTROLS = {
    "length": Control("dr_grpo", ("algo.loss_type=grpo",)),
    "clip": Control("dapo", ("algo.epsilon_high=0.2",)),
    "retire": Control("grpo", ("algo.retire_pass_rate=0.9",)),
    "seeds": Control("grpo", ()),
}
_START, _END = (0.0, 0.05), (0.75, 1.0)  # ranges of a run's generated tokens, as fractions
_TARGET_FRACTIONS = (2 / 3, 0.9)  # of the mean gain without retirement
_MAX_SPLIT_SIZE = 5

Arms = dict[str, list[RunDirectory]]


def find_runs(sweep: Path, algo: str) -> list[RunDirectory]:
    runs = [RunDirectory(path.parent) for path in sorted(sweep.glob("*/config.yaml"))]
    runs = [run for run in runs if run.read_config()["algo"]["name"] == algo]
    if len(runs) < 2 or not all(run.model_path.exists() for run in runs):
        raise SystemExit(f"error: the {algo} runs in {sweep} are missing or unfinished; repeat run_testbed_study.py.")
    return runs


def read_final_scores(runs: list[RunDirectory]) -> np.ndarray:
    return np.array([run.read_scores()[-1]["scores"] for run in runs])


def compute_metric_means(runs: list[RunDirectory], metric: str, token_range: tuple[float, float]) -> np.ndarray:
    """Return each run's mean of `metric` over the steps that overlap `token_range`."""
    means = []
    for run in runs:
        lines = [line for line in run.read_metrics() if "step_time" in line]
        ends = np.array([line["total_generated_tokens"] for line in lines]) / lines[-1]["total_generated_tokens"]
        is_in_range = (ends > token_range[0]) & (np.append(0, ends[:-1]) < token_range[1])
        means.append(np.nanmean(np.array([line.get(metric, np.nan) for line in lines])[is_in_range]))
    return np.array(means)


def compute_tokens_to_target(lines: list[dict[str, Any]], target: float) -> tuple[float, bool]:
    """Return the tokens at which the linearly interpolated held-out accuracy first reaches `target`, and True.

    If it never does, return all of the run's tokens and False.
    """
    tokens, previous = 0, None
    for line in lines:
        tokens = line.get("total_generated_tokens", tokens)
        if (accuracy := line.get("eval_accuracy")) is None:
            continue
        if accuracy >= target:
            return float(np.interp(target, (previous[0], accuracy), (previous[1], tokens))) if previous else 0.0, True
        previous = accuracy, tokens
    return tokens, False


def iterate_splits(seed_count: int, size: int) -> Iterator[tuple[list[int], list[int]]]:
    """Yield every unordered pair of disjoint sets of `size` seeds."""
    for first, second in combinations(combinations(range(seed_count), size), 2):
        if set(first).isdisjoint(second):
            yield list(first), list(second)


def compute_seed_interval(values: np.ndarray) -> Interval:
    return Interval(values.mean(), *stats.ttest_1samp(values, 0).confidence_interval())


def compute_welch_interval(first: np.ndarray, second: np.ndarray) -> Interval:
    interval = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    return Interval(first.mean() - second.mean(), *interval)


def format_interval(interval: Interval, format_spec: str) -> str:
    return "{} [{}, {}]".format(*(format(value, format_spec) for value in interval))


def format_difference(interval: Interval, format_spec: str) -> str:
    finding = "higher" if interval.low > 0 else "lower" if interval.high < 0 else "no detectable difference"
    return f"{format_interval(interval, '+' + format_spec)}, {finding}"


def format_table(rows: Sequence[Sequence[Any]], *headers: str) -> str:
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True)


def describe_metric(arms: Arms, metric: str, format_spec: str) -> str:
    """Return a table of `metric` at the end of each of `arms`, its change, and its difference from the first arm."""
    rows, (first_name, first_runs) = [], next(iter(arms.items()))
    for name, runs in arms.items():
        start, end = (compute_metric_means(runs, metric, token_range) for token_range in (_START, _END))
        difference = compute_welch_interval(end, compute_metric_means(first_runs, metric, _END))
        cells = [format(start.mean(), format_spec), format_interval(compute_seed_interval(end), format_spec)]
        cells.append(format_difference(compute_seed_interval(end - start), format_spec))
        rows.append([name, len(runs), *cells, "" if name == first_name else format_difference(difference, format_spec)])
    return f"`{metric}`:\n\n" + format_table(rows, "Arm", "Seeds", "Start", "End", "Change", f"End minus {first_name}")


def describe_accuracy(first: list[RunDirectory], second: list[RunDirectory], subject: str) -> str:
    interval = compute_difference_interval(read_final_scores(first), read_final_scores(second), is_fraction=True)
    return f"Final held-out accuracy, {subject}: {format_difference(interval, '.1%')}."


def describe_retirement(control: list[RunDirectory], retiring: list[RunDirectory], gain_fraction: float) -> str:
    initial = np.mean(control[0].read_scores()[0]["scores"])
    target = initial + gain_fraction * (read_final_scores(control).mean() - initial)
    rows, token_counts = [], []
    for name, runs in {"GRPO": control, "GRPO with retirement": retiring}.items():
        tokens, has_reached = np.array([compute_tokens_to_target(run.read_metrics(), target) for run in runs]).T
        retired = np.mean([max(line.get("retired_prompts", 0) for line in run.read_metrics()) for run in runs])
        interval = format_interval(compute_seed_interval(tokens), ",.0f")
        rows.append([name, f"{has_reached.sum():.0f} of {len(runs)}", interval, f"{retired:.0f}"])
        token_counts.append(tokens)
    table = format_table(rows, "Arm", "Seeds that reach the target", f"Tokens to {target:.1%}", "Retired prompts")
    difference = format_difference(compute_welch_interval(*reversed(token_counts)), ",.0f")
    return (
        f"{table}\n\nA run that does not reach the target counts with all of its tokens. "
        f"Tokens to the target, with retirement minus without: {difference}."
    )


def describe_splits(runs: list[RunDirectory]) -> str:
    scores, rows = read_final_scores(runs), []
    for size in range(2, min(len(runs) // 2, _MAX_SPLIT_SIZE) + 1):
        splits = iterate_splits(min(len(runs), 2 * _MAX_SPLIT_SIZE), size)
        intervals = [compute_difference_interval(scores[first], scores[second], True) for first, second in splits]
        fraction = np.mean([interval.low > 0 or interval.high < 0 for interval in intervals])
        rows.append([size, len(intervals), f"{fraction:.1%}"])
    return format_table(rows, "Seeds in each group", "Splits", "Called different")


def describe_trl(runs: list[RunDirectory], directory: Path) -> str:
    ours = [{str(line["step"]): line["scores"] for line in run.read_scores()} for run in runs]
    theirs = [json.loads(path.read_bytes()) for path in sorted(directory.glob("*.json"))]
    if not theirs:
        raise SystemExit(f"error: {directory} has no runs; repeat run_testbed_study.py.")
    rows = []
    for step in (step for step in theirs[0] if all(step in curve for curve in ours + theirs)):
        our_scores, trl_scores = (np.array([curve[step] for curve in curves]) for curves in (ours, theirs))
        interval, trl_mean = compute_mean_interval(our_scores, is_fraction=True), trl_scores.mean()
        difference = format_difference(compute_difference_interval(trl_scores, our_scores, is_fraction=True), ".1%")
        is_inside = "yes" if interval.low <= trl_mean <= interval.high else "no"
        rows.append([step, format_interval(interval, ".1%"), f"{trl_mean:.1%}", is_inside, difference])
    headers = f"Ours, {len(ours)} seeds", f"TRL, {len(theirs)} seeds", "Within our interval", "TRL minus ours"
    return format_table(rows, "Step", *headers)


def iterate_sections(directory: Path) -> Iterator[str]:
    main = {algo: find_runs(directory / MAIN_SWEEP, algo) for algo in ("grpo", "dr_grpo", "dapo")}

    def find_control(name: str) -> list[RunDirectory]:
        return find_runs(directory / name, CONTROLS[name].algo)

    yield "## The length of wrong answers"
    arms = {"Dr.GRPO": main["dr_grpo"], "GRPO": main["grpo"], "Dr.GRPO with GRPO's loss": find_control("length")}
    yield describe_metric(arms, "completions/mean_length_incorrect", ".2f")
    yield describe_metric(arms, "completions/mean_length_correct", ".2f")
    yield "## The upper clip and entropy"
    arms = {"Clip 0.2": find_control("clip"), "Clip 0.28": main["dapo"]}
    yield describe_metric(arms, "entropy", ".3f")
    yield describe_metric(arms, "clip_ratio/region_mean", ".2%")
    yield describe_accuracy(arms["Clip 0.28"], arms["Clip 0.2"], "clip 0.28 minus clip 0.2")
    yield "## Retiring solved prompts"
    grpo = main["grpo"] + find_control("seeds")
    for gain_fraction in _TARGET_FRACTIONS:
        yield describe_retirement(grpo, find_control("retire"), gain_fraction)
    yield describe_accuracy(find_control("retire"), grpo, "with retirement minus without")
    yield f"## Splits of GRPO's seeds\n\n{describe_splits(grpo)}"
    yield f"## Stock TRL\n\n{describe_trl(grpo, directory / TRL_DIRECTORY)}"


def write_analysis(directory: Path) -> None:
    """Print each section as it is computed, so that an unfinished study shows those that it has the runs for."""
    sections = []
    for section in iterate_sections(directory):
        print(section, end="\n\n")
        sections.append(section)
    (directory / "analysis.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    write_analysis(parser.parse_args().directory)


if __name__ == "__main__":
    main()
