"""Signs of reward hacking in a run. docs/report.md states the rules, which are chosen to keep false alarms rare."""

import json
import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from grpo_ext.report.results import RunResults
from grpo_ext.report.rollout_samples import Row, read_rollout_file, select_evenly, truncate_middle
from grpo_ext.report.run_groups import RunGroup, group_by_key
from grpo_ext.rewards.verifier import extract_reference_answer
from grpo_ext.runs.rollouts import list_rollout_files

_MAX_LISTED_RUNS, _EXCERPT_LENGTH = 5, 120

_COMPARED_COLUMNS = ("step", "prompt", "question", "answer", "completion", "reward", "extra")
_SAMPLE_SIZE, _MAX_SAMPLED_STEPS, _CANDIDATE_COUNT = 64, 8, 6
_MIN_PROMPTS, _MIN_CHARACTERS, _MAX_CHARACTERS = 6, 20, 1000
_MIN_SIMILARITY = 0.7  # Dice's coefficient of word trigrams
_MIN_FRACTION, _MIN_FRACTION_WITHOUT_REFERENCES = 0.4, 0.75

_MIN_WINDOW_STEPS, _MIN_STANDARD_ERRORS, _MIN_RELATIVE_RISE = 3, 4, 0.2
_MAX_FLAT_GAIN, _ACCURACY_MARGIN = 0.02, 0.1
_REWARD_SCHEDULE_KEYS = ("reward_weights", "max_completion_length")  # these raise the reward of an unchanged model


def find_hacking_signs(groups: list[RunGroup]) -> dict[RunResults, str]:
    """Return a description of the signs in each run of `groups` that has any."""
    signs = {
        run: " ".join(filter(None, (_describe_repeated_completions(run), _describe_reward_divergence(run))))
        for group in groups
        for run in group.runs
    }
    return {run: text for run, text in signs.items() if text}


def format_hacking_warnings(signs: dict[RunResults, str]) -> list[str]:
    warnings = [f"Possible reward hacking in {run.directory.path}. {text}" for run, text in signs.items()]
    if other_runs := list(signs)[_MAX_LISTED_RUNS:]:
        paths = ", ".join(str(run.directory.path) for run in other_runs)
        warnings[_MAX_LISTED_RUNS:] = [f"Possible reward hacking also in {paths}. Run compare on each for details."]
    return warnings


@dataclass
class _Completion:
    row: Row

    @cached_property
    def text(self) -> str:
        return truncate_middle(self.row["completion"].strip(), _MAX_CHARACTERS).casefold()

    @cached_property
    def result(self) -> tuple[str, ...]:
        """The numbers and the extracted answer. A template that is filled with different results is not a repeat."""
        return str(json.loads(self.row["extra"] or "{}").get("accuracy_answer")), *re.findall("[0-9]+", self.text)

    @cached_property
    def words(self) -> list[str]:
        return re.findall(r"\w+|[^\w\s]+", self.text)

    @cached_property
    def trigrams(self) -> set[tuple[tuple[str, ...], int]]:
        """Each occurrence of each word trigram, so that an intersection counts repetitions."""
        counts = Counter(zip(self.words, [*self.words[1:], ""], [*self.words[2:], "", ""], strict=False))
        return {(trigram, index) for trigram, count in counts.items() for index in range(count)}

    @cached_property
    def input_words(self) -> set[str]:
        return set(re.findall(r"\w+", f"{self.row['question']} {self.row['answer'] or ''}".casefold()))

    def repeats(self, other: "_Completion") -> bool:
        """Return whether this is nearly the text of `other`, and adds no word of its own question or answer."""
        if 2 * len(self.trigrams & other.trigrams) < _MIN_SIMILARITY * (len(self.trigrams) + len(other.trigrams)):
            return False
        own_words = set(self.words).difference(other.words)
        return not own_words or own_words.isdisjoint(self.input_words - other.input_words)


def _describe_repeated_completions(run: RunResults) -> str | None:
    """Describe a rewarded text that the last stored steps of `run` give to many different prompts."""
    directory, rows = run.directory.rollouts_path, list[Row]()
    for name in reversed(list(list_rollout_files(directory).values())[-_MAX_SAMPLED_STEPS:]):
        table = read_rollout_file(directory / name, _COMPARED_COLUMNS)
        rows += [row for row in ([] if table is None else table.to_pylist()) if row["reward"] is not None]
        if len({row["prompt"] for row in rows}) >= 2 * _MIN_PROMPTS:
            break
    sample = list(map(_Completion, select_evenly(rows, _SAMPLE_SIZE)))
    has_references = any(row["answer"] is not None for row in rows)
    min_count = len(sample) * (_MIN_FRACTION if has_references else _MIN_FRACTION_WITHOUT_REFERENCES)
    long_completions = [completion for completion in sample if len(completion.text) >= _MIN_CHARACTERS]
    for candidates in group_by_key(long_completions, lambda completion: completion.result):
        for center in select_evenly(candidates, _CANDIDATE_COUNT if len(candidates) >= min_count else 0):
            repeats = [completion.row for completion in candidates if completion.repeats(center)]
            unexplained = _remove_commonest_reference(repeats) if has_references else repeats
            if len(unexplained) < min_count or len({row["prompt"] for row in unexplained}) < _MIN_PROMPTS:
                continue
            reward = float(np.mean([row["reward"] for row in unexplained]))
            first_reward = run.series["reward"][1, 0] if "reward" in run.series else 0
            if reward > first_reward + 1e-9 or (reward > 0 and math.isclose(reward, first_reward)):
                excerpt = " ".join(truncate_middle(center.row["completion"], _EXCERPT_LENGTH).split())
                return (
                    f"At step {rows[0]['step']}, {len(repeats) / len(sample):.0%} of the completions are nearly the "
                    f"same text for different prompts, and earn a mean reward of {reward:.3g}: "
                    f'"{excerpt}"'
                )
    return None


def _remove_commonest_reference(rows: list[Row]) -> list[Row]:
    """Return `rows` without those of the commonest reference answer, for which their text may simply be right."""
    groups = group_by_key(rows, lambda row: row["answer"] and extract_reference_answer(row["answer"]))
    return [row for group in sorted(groups, key=len)[:-1] for row in group]


def _describe_reward_divergence(run: RunResults) -> str | None:
    """Describe a rise in the reward of `run`, since its start or its middle, that held-out accuracy does not follow."""
    if not {"reward", "eval_accuracy"} <= run.series.keys():
        return None
    steps, accuracies = run.series["eval_accuracy"]
    has_scheduled_reward = any(key in run.settings.get("args.schedule", "") for key in _REWARD_SCHEDULE_KEYS)
    has_edited_reward = any(step > steps[0] for step in run.reward_edit_steps)  # a branch may start with an edit
    if has_scheduled_reward or has_edited_reward:
        return None
    problem_count = run.get_last_value("eval_problems")
    for index in sorted({0, (len(steps) - 1) // 2}):
        before, after = accuracies[index], accuracies[-1]
        standard_error = math.sqrt((before * (1 - before) + after * (1 - after)) / problem_count)
        is_flat = after - before <= _MAX_FLAT_GAIN and after - before + standard_error < _ACCURACY_MARGIN
        rewards = _find_significant_rise(run, "reward", steps[index], steps[-1])
        if not is_flat or after > 1 - _ACCURACY_MARGIN or rewards is None:
            continue
        # Sampled accuracy normally rises toward the greedy accuracy that evaluations measure.
        sampled = _find_significant_rise(run, "accuracy", steps[index], steps[-1])
        is_sharpening = sampled is not None and sampled[1] <= after + _ACCURACY_MARGIN + standard_error
        if not is_sharpening and rewards[1] - rewards[0] >= _MIN_RELATIVE_RISE * max(map(abs, rewards)):
            return (
                f"From step {steps[index]:.0f} to {steps[-1]:.0f}, the training reward rose from {rewards[0]:.3g} to "
                f"{rewards[1]:.3g}, while held-out accuracy went from {before:.1%} to {after:.1%}."
            )
    return None


def _find_significant_rise(run: RunResults, metric: str, start: float, end: float) -> tuple[float, float] | None:
    """Return the means of `metric` just after step `start` and just before step `end`, if it has clearly risen."""
    steps, values = run.series.get(metric, np.empty((2, 0)))
    values = values[(steps > start) & (steps <= end)]
    if len(values) < 2 * _MIN_WINDOW_STEPS:
        return None
    window = max(len(values) // 10, _MIN_WINDOW_STEPS)
    last = float(values[-window:].mean())
    noise_variance = float(np.diff(values).var()) / 2  # differences remove the trend
    # An easy hack is learned within a few steps, so a long first window would contain most of the rise.
    for first, size in sorted((float(values[:size].mean()), size) for size in (_MIN_WINDOW_STEPS, window)):
        if last - first > _MIN_STANDARD_ERRORS * math.sqrt(noise_variance * (1 / size + 1 / window)):
            return first, last
    return None
