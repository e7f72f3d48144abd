"""Tests of the seeds, budgets and curves of runs that were branched from checkpoints."""

import json

import numpy as np
import pytest
import yaml

from grpo_ext.report.comparison import compare_runs
from grpo_ext.report.curves import compute_curves
from grpo_ext.report.tables import build_ranking_tables
from grpo_ext.runs.directory import RunDirectory
from helpers.run_directories import write_run, write_scores


def write_branch(path, algo, seed, parent_id, parent_seed=0, step_tokens=100, **parent):
    """Write steps 3 and 4 of a run whose parent took 10,000 tokens and 10 minutes to reach step 2."""
    write_run(path, algo, seed)
    directory = RunDirectory(path)
    config, settings = directory.read_config(), {"beta": 1} | ({"seed": parent_seed} if seed != parent_seed else {})
    record = {"run_id": parent_id, "checkpoint": "c", "step": 2, "settings": settings, "seconds": 600} | parent
    config["resolved"]["parent"] = {key: value for key, value in record.items() if value is not None}
    directory.config_path.write_text(yaml.safe_dump(config))
    accuracies = {2: 0.2, 4: 0.8 if algo == "ppo" else 0.4}
    costs = {"generated_tokens": step_tokens, "step_time": 30}
    lines = [{"step": 2 + count, "total_generated_tokens": 10_000 + count * step_tokens} | costs for count in (1, 2)]
    lines += [{"step": step, "eval_accuracy": value, "eval_problems": 400} for step, value in accuracies.items()]
    directory.metrics_path.write_text(
        "".join(json.dumps(line) + "\n" for line in sorted(lines, key=lambda line: line["step"]))
    )
    write_scores(path, accuracies)


@pytest.mark.parametrize(
    ("get_parent_id", "has_one_parent", "expected"),
    [
        (lambda algo, index: "one", True, "ppo is better"),
        (lambda algo, index: algo, False, "one seed: no verdict"),
        (lambda algo, index: f"seed {index}", False, "ppo is better"),
    ],
)
def test_branches_of_one_parent_are_seeds_only_if_every_arm_shares_it(
    get_parent_id, has_one_parent, expected, tmp_path
):
    for algo in ("ppo", "grpo"):
        for index in range(3):
            write_branch(tmp_path / f"{algo}{index}", algo, index, get_parent_id(algo, index))
    comparison = compare_runs([tmp_path])
    [ranking] = comparison.rankings
    assert ranking.differences[0].verdict == expected
    assert ("hold only for that parent" in build_ranking_tables(ranking)[0].caption) == has_one_parent
    assert sum("not an independent seed" in note for note in comparison.notes) == (4 if "one seed" in expected else 0)


def test_branches_of_different_parents_are_different_seeds_even_with_the_same_seed_setting(tmp_path):
    for index in range(3):
        write_branch(tmp_path / str(index), "grpo", 0, f"seed {index}", parent_seed=index)
    assert [len(group.runs) for group in compare_runs([tmp_path]).groups] == [3]


def test_inherited_tokens_do_not_hide_unequal_budgets(tmp_path):
    for algo, step_tokens in (("ppo", 300), ("grpo", 100)):
        for seed in range(2):
            write_branch(tmp_path / f"{algo}{seed}", algo, seed, "one", step_tokens=step_tokens)
    verdict = compare_runs([tmp_path]).rankings[0].differences[0].verdict
    assert verdict == "ppo is better, but ppo generated 3.0 times as many tokens as grpo after the first 10,000"


@pytest.mark.parametrize(("seconds", "minutes"), [(600, [10, 11]), (None, [np.nan] * 2)])
def test_the_costs_of_a_branch_start_at_those_of_its_parent(seconds, minutes, tmp_path):
    write_branch(tmp_path / "branch", "ppo", 0, "one", seconds=seconds)
    [curve] = compute_curves(compare_runs([tmp_path]).groups[0].runs, ["eval_accuracy"]).values()
    np.testing.assert_allclose([curve.tokens, curve.time], [[10_000, 10_200], minutes])
    for target, expected in ((50, ["1 of 1", "10,100", "10.50" if seconds else "–"]), (10, ["–"] * 3)):
        [ranking] = compare_runs([tmp_path], target=target).rankings
        assert build_ranking_tables(ranking)[-1].rows[0][1:4] == expected
