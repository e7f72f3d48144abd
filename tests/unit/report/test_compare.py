"""Tests of `python -m grpo_ext.compare` on run directories with known scores."""

import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from grpo_ext import compare
from grpo_ext.report.comparison import compare_runs
from grpo_ext.runs.directory import RunDirectory
from helpers.run_directories import HTML_INJECTION, PROBLEM_EASINESS, write_run, write_scores, write_sweep
from helpers.tiny import build_tiny_dataset, run_trainer


def read_csv_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def extract_figures(page):
    return [json.loads(text) for text in re.findall(r'<script type="application/json">(.*?)</script>', page)]


def test_only_a_real_difference_is_significant(run, tmp_path, capsys):
    write_sweep(tmp_path / "sweep", {"grpo": 0, "gpg": 0, "ppo": 1})
    write_run(tmp_path / "sweep" / "tuning" / "trial", "dapo")
    run("sweep", command=compare)
    table = read_csv_rows("sweep/comparison.csv")
    assert (table[0]["arm"], len(table), {row["seeds"] for row in table}) == ("ppo", 3, {"3"})
    assert all(float(row["low"]) < float(row["mean"]) < float(row["high"]) for row in table)
    assert float(table[0]["untrained"]) == (PROBLEM_EASINESS > 1).mean()
    assert (float(table[0]["generated_tokens"]), float(table[0]["seconds"])) == (800, 120)
    verdicts = [row["verdict"] for row in read_csv_rows("sweep/differences.csv")]
    assert verdicts == ["ppo is better", "ppo is better", "no detectable difference"]
    for text in (
        capsys.readouterr().out,
        *(Path("sweep", name).read_text() for name in ("comparison.md", "report.html")),
    ):
        assert "ppo has the highest mean" in text
        assert "no detectable difference" in text


def test_a_tie_is_reported_as_a_shared_highest_mean(run, tmp_path, capsys):
    write_sweep(tmp_path / "sweep", {"grpo": 99, "ppo": 99}, seeds=1)
    run("sweep", command=compare)
    assert "shares the highest mean, 100.0%" in " ".join(capsys.readouterr().out.split())


def test_one_seed_gets_no_verdict_even_for_a_large_difference(run, tmp_path, capsys):
    write_sweep(tmp_path / "sweep", {"grpo": -1, "ppo": 2}, seeds=1)
    shutil.copytree(tmp_path / "sweep", tmp_path / "copy")
    run("sweep", "copy", "sweep/0", command=compare)
    assert [row["verdict"] for row in read_csv_rows("comparison/differences.csv")] == ["one seed: no verdict"]
    output = capsys.readouterr().out
    assert "One seed: the intervals cover the choice of problems only" in output
    assert "copy/0 repeats sweep/0" in output


def test_runs_scored_on_different_problems_are_not_ranked(run, tmp_path, capsys):
    write_sweep(tmp_path / "sweep", {"grpo": 0})
    write_sweep(tmp_path / "sweep", {"ppo": 1}, problems="b")
    with pytest.raises(SystemExit, match="cannot be ranked"):
        run("sweep", command=compare)
    assert "scored on different problems" in capsys.readouterr().out
    assert not read_csv_rows("sweep/comparison.csv")
    assert Path("sweep/report.html").read_text().count('data-axis="') == 9


@pytest.mark.parametrize(("file", "old", "new"), [("held_out_scores.jsonl", '"j"', '"k"'), ("config.yaml", "x1", "x2")])
def test_a_different_scorer_is_not_ranked_and_different_training_data_forms_a_new_group(file, old, new, tmp_path):
    write_sweep(tmp_path, {"grpo": 0}, seeds=4)
    for path in (tmp_path / "2" / file, tmp_path / "3" / file):
        path.write_text(path.read_text().replace(old, new))
    comparison = compare_runs([tmp_path])
    assert (len(comparison.groups), len(comparison.ranking_errors)) == ((2, 0) if file == "config.yaml" else (1, 1))


@pytest.mark.parametrize(
    ("reward", "second_args", "second_digest", "error"),
    [
        ("none", {"teacher": "moved", "learning_rate": 1}, "a", None),
        ("none", {}, "b", "different teachers"),
        ("none", {"temperature": 0.5}, "a", "different teachers"),
        ("none", {"max_completion_length": 4}, "a", "different teachers"),
        ("cosine", {"max_completion_length": 4}, "a", "different scorers"),
        ("format", {"max_completion_length": 4, "temperature": 0.5}, "b", None),
    ],
)
def test_rewards_on_different_scales_are_not_ranked(reward, second_args, second_digest, error, tmp_path):
    for name, args, digest in (("first", {}, "a"), ("second", second_args, second_digest)):
        write_run(tmp_path / name, "distill", **{"teacher": "t", "temperature": 1, "max_completion_length": 24} | args)
        directory = RunDirectory(tmp_path / name)
        config = directory.read_config() | {"reward": {reward: {"weight": 1}}}
        config["resolved"]["reward_funcs"] = ["no_reward" if reward == "none" else f"{reward}_reward"]
        config["resolved"]["teacher_weights"] = {"digest": digest}
        directory.config_path.write_text(yaml.safe_dump(config))
        directory.scores_path.write_text(directory.scores_path.read_text().replace("accuracy", "reward"))
    comparison = compare_runs([tmp_path])
    assert len(comparison.rankings) == (error is None)
    assert error is None or error in comparison.ranking_errors[0]


def test_the_untrained_score_is_the_mean_over_seeds_that_start_differently(tmp_path):
    write_sweep(tmp_path, {"grpo": 0}, seeds=2)
    for name, untrained in (("0", 0.1), ("1", 0.5)):
        write_scores(tmp_path / name, {0: untrained, 4: 0.5})
    [entry] = compare_runs([tmp_path]).rankings[0].entries
    assert (entry.untrained_mean, entry.gain.value) == pytest.approx((0.3, 0.2))


def test_a_run_that_ended_before_its_step_limit_stays_finished_without_its_weights(tmp_path):
    write_run(tmp_path / "run", max_steps=-1)
    assert not compare_runs([tmp_path]).rankings
    RunDirectory(tmp_path / "run").write_status(is_finished=True)
    assert compare_runs([tmp_path]).rankings


def test_seeds_that_differ_in_memory_settings_stay_in_one_group(tmp_path):
    write_run(tmp_path / "0", offload=False, activation_checkpointing=False)
    write_run(tmp_path / "1", seed=1, offload=True, activation_checkpointing=True)
    assert len(compare_runs([tmp_path]).groups) == 1


def test_a_run_without_held_out_scores_is_named_and_omitted_from_the_ranking(tmp_path):
    write_sweep(tmp_path, {"grpo": 0, "ppo": 1}, seeds=1)
    (tmp_path / "0" / "held_out_scores.jsonl").unlink()
    comparison = compare_runs([tmp_path])
    assert [entry.group.label for entry in comparison.rankings[0].entries] == ["ppo"]
    assert str(tmp_path / "0") in comparison.notes[0]


def test_an_unfinished_run_is_named_and_not_ranked(tmp_path):
    write_sweep(tmp_path, {"grpo": 0}, seeds=2)
    write_run(tmp_path / "unfinished", seed=2, steps=2)
    with (tmp_path / "unfinished" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "accur')
    (tmp_path / "7").mkdir()
    comparison = compare_runs([tmp_path])
    assert len(comparison.rankings[0].entries[0].runs) == 2
    assert str(tmp_path / "7") in comparison.notes[0]
    assert str(tmp_path / "unfinished") in comparison.notes[1]


def test_groups_are_labeled_by_the_swept_settings_and_two_settings_make_a_heat_map(run, tmp_path):
    for learning_rate, skill in ((1e-4, 0), (2e-5, 1)):
        write_sweep(tmp_path / "s", {"grpo": skill}, learning_rate=learning_rate, beta=0.04)
        write_sweep(tmp_path / "s", {"gpg": skill - 2}, learning_rate=learning_rate, beta=0)
    write_run(tmp_path / "s" / "late", "gpg", 3, -2, learning_rate=1e-4, beta=0, token_budget=9)
    run("s", command=compare)
    table = read_csv_rows("s/comparison.csv")
    assert [(row["arm"], row["seeds"], row["setting beta"]) for row in table[::3]] == [
        ("grpo, learning_rate=2e-05", "3", "0.04"),
        ("gpg, learning_rate=0.0001", "4", "0"),
    ]
    assert table[3]["setting token_budget"] == "– / 9"
    [heat_map] = [figure for figure in extract_figures(Path("s/report.html").read_text()) if figure["data"][0].get("z")]
    assert heat_map["layout"]["xaxis"]["ticktext"] == ["2e-05", "0.0001"]
    assert heat_map["data"][0]["z"][1] == pytest.approx([float(row["mean"]) for row in table[:2]])


@pytest.fixture
def injected_sweep(run, tmp_path):
    write_sweep(tmp_path / "s", {"=1+1": 1}, system="@SUM(A1)\x1b[2J|[a](b)")
    write_sweep(tmp_path / "s", {'<a href="x">': 0}, system=HTML_INJECTION)
    run("s", command=compare)
    return tmp_path / "s"


def test_text_from_runs_is_escaped_in_every_output(capsys, injected_sweep):
    cells = [
        cell
        for name in ("comparison", "differences")
        for row in read_csv_rows(injected_sweep / f"{name}.csv")
        for cell in row.values()
    ]
    assert "'=1+1" in cells
    assert not any(cell.startswith(("=", "@", "+")) for cell in cells)
    assert "\x1b" not in capsys.readouterr().out
    assert not re.search(r"(?<!\\)(<|\]\(|\|\[)", (injected_sweep / "comparison.md").read_text())
    page = (injected_sweep / "report.html").read_text()
    assert "<script>document" not in page
    assert "<img src=x" not in page
    assert "&lt;/script&gt;" in page
    assert '<a href="x">' not in json.dumps(extract_figures(page)).replace("\\", "")


def test_invalid_paths_are_rejected_and_unrelated_files_are_not_overwritten(run, tmp_path):
    write_run(tmp_path / "run")
    (tmp_path / "empty").mkdir()
    for path in ("empty/report.html", "run/comparison.md"):
        (tmp_path / path).write_text("mine")
    for arguments, message in {
        "nowhere": "does not exist",
        "empty": "has no metrics.jsonl",
        "run --output-dir empty": "is not from a comparison",
        "run": "comparison.md is not from a comparison",
    }.items():
        with pytest.raises(SystemExit, match=message):
            run(*arguments.split(), command=compare)
    assert (tmp_path / "empty" / "report.html").read_text() == "mine"


def test_compare_does_not_import_pytorch(tmp_path):
    write_run(tmp_path / "run")
    command = [sys.executable, "-X", "importtime", "-m", "grpo_ext.compare", "run"]
    assert "torch" not in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr


def test_runs_from_python_end_with_a_report_and_can_be_compared(model_path, tmp_path):
    held_out = {"trainer_arguments": {"eval_dataset": build_tiny_dataset(9)}, "eval_strategy": "steps", "eval_steps": 5}
    final_rewards = {}
    for algo in ("gpg", "ppo"):
        final_rewards[algo.upper()] = run_trainer(algo, model_path(), tmp_path / algo, **held_out)[1][-1]["eval_reward"]
        assert "one seed, so another may score differently" in (tmp_path / algo / "report.html").read_text()
    [ranking] = compare_runs([tmp_path]).rankings
    assert (ranking.eval_key.metric, ranking.problem_count) == ("reward", 9)
    assert {entry.group.label: entry.mean.value for entry in ranking.entries} == pytest.approx(final_rewards)
