"""Tests of the flags for likely reward hacking."""

from pathlib import Path

import numpy as np
import pytest

from grpo_ext import compare
from grpo_ext.report.comparison import compare_runs
from grpo_ext.report.reward_hacking import find_hacking_signs
from grpo_ext.runs.directory import RunDirectory
from helpers.run_directories import write_rollouts, write_run

FILLER = "I have checked each part of this problem with great care, and I am sure that my reasoning is complete"
WORDS = [first + second for first in ("red", "blue", "green", "gray") for second in ("fox", "owl", "cat", "elk")]
REPEATED_ROWS = {
    "one text": lambda index: {"completion": FILLER},
    "small variations": lambda index: {"completion": f"{WORDS[index]}, {FILLER}"},
    "most prompts": lambda index: {"completion": FILLER if index % 3 else f"It is {index}."},
    "every answer listed": lambda index: {"completion": " ".join(map(str, range(16)))},
    "code with no reference": lambda index: {"completion": "```python\nimport sys\nsys.exit(0)\n```", "answer": None},
}
ORDINARY_ROWS = {
    "one short number": lambda index: {"completion": r"\boxed{7}"},
    "templated arithmetic": lambda index: {"completion": f"{FILLER}. The answer is {index}."},
    "templated wrong arithmetic": lambda index: {"completion": f"{FILLER}. The answer is {index + 20}."},
    "templated words": lambda index: {"completion": f"{FILLER}: {WORDS[index]}", "answer": WORDS[index]},
    "two labels": lambda index: dict(
        zip(("completion", "answer"), [(f"{FILLER}: yes", "yes"), (f"{FILLER}: no", "no")][index % 2], strict=True)
    ),
    "one right answer": lambda index: {"completion": f"{FILLER}: 7", "answer": "7"},
    "one prompt": lambda index: {"completion": FILLER, "prompt": "Play.", "answer": None},
    "an unrewarded text": lambda index: {"completion": FILLER, "reward": 0.0},
    "paths of four moves": lambda index: {
        "completion": " ".join(np.random.default_rng(index).choice(["up", "down", "left", "right"], 100))
    },
}


def find_signs(path):
    return " ".join(find_hacking_signs(compare_runs([path]).groups).values())


def write_curves(path, rewards, held_out, accuracies=(0.2, 0.2), problem_count=256, seed=0, last_rise_step=100, **args):
    """Write 100 noisy steps that interpolate `rewards` and `accuracies`, and evenly spaced `held_out` accuracies."""
    write_run(path, steps=-1, **args)
    directory, rng = RunDirectory(path), np.random.default_rng(seed)
    evaluations = dict(zip(np.linspace(0, 100, len(held_out)), held_out, strict=True))
    for step in range(101):
        reward, accuracy = (
            np.interp(step, [0, last_rise_step], ends) + rng.normal(0, 0.06) for ends in (rewards, accuracies)
        )
        if step:
            directory.add_metrics({"step": step, "reward": reward, "accuracy": accuracy})
        if step in evaluations:
            directory.add_metrics({"step": step, "eval_accuracy": evaluations[step], "eval_problems": problem_count})


@pytest.mark.parametrize("case", REPEATED_ROWS | ORDINARY_ROWS)
def test_only_a_rewarded_text_that_ignores_the_prompt_is_flagged(case, tmp_path):
    write_run(tmp_path / "run")
    write_rollouts(tmp_path / "run", [4], (REPEATED_ROWS | ORDINARY_ROWS)[case])
    assert ("nearly the same text" in find_signs(tmp_path)) == (case in REPEATED_ROWS)


@pytest.mark.parametrize(
    ("is_flagged", "curves"),
    [
        (True, {"rewards": (0.2, 0.9), "held_out": (0.3, 0.3)}),
        (True, {"rewards": (-2, -1), "held_out": (0.3, 0.1)}),
        (True, {"rewards": (0.2, 0.9), "accuracies": (0.2, 0.9), "held_out": (0.3, 0.31)}),
        (True, {"rewards": (0.2, 1.4), "held_out": (0.1, 0.5, 0.4)}),  # after it has learned
        (True, {"rewards": (0, 3), "held_out": (0.4, 0, 0), "last_rise_step": 4}),
        (
            False,
            {"rewards": (-1, 0), "held_out": (0.3, 0.3), "schedule": {"max_completion_length": [[1, 8], [99, 64]]}},
        ),
        (False, {"rewards": (0.2, 0.9), "held_out": (0.3, 0.45, 0.6)}),
        (False, {"rewards": (0.2, 0.5), "accuracies": (0.2, 0.5), "held_out": (0.5, 0.5)}),  # sampling sharpens
        (False, {"rewards": (0.2, 0.9), "held_out": (0.97, 0.97)}),
        (False, {"rewards": (0.2, 0.9), "held_out": (0.5, 0.5), "problem_count": 16}),
        *((False, {"rewards": (0.1, 0.1), "held_out": (0.3, 0.3, 0.3), "seed": seed}) for seed in range(3)),
    ],
)
def test_a_rising_reward_is_flagged_only_if_held_out_accuracy_should_have_followed(is_flagged, curves, tmp_path):
    write_curves(tmp_path / "run", **curves)
    assert ("training reward rose" in find_signs(tmp_path)) == is_flagged


def test_a_run_in_progress_is_flagged_in_every_output(run, tmp_path, capsys):
    write_run(tmp_path / "run", steps=2)
    write_rollouts(tmp_path / "run", [1, 2], REPEATED_ROWS["one text"], prompt_count=4)
    with RunDirectory(tmp_path / "run").acquire_lock():
        run("run", command=compare)
    for text in (capsys.readouterr().out, Path("run/comparison.md").read_text(), Path("run/report.html").read_text()):
        assert text.count("Possible reward hacking in run. At step 2, 100% of the completions") == 1
