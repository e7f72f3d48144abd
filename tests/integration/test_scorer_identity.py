"""Scores are ranked and pooled only if the same scorer produced them, and a score of None never counts as 0."""

import json
import os
import shutil
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from datasets import Dataset

from grpo_ext import evaluate, rewards
from grpo_ext.report.comparison import compare_runs
from grpo_ext.rewards.identity import identify_scorer
from grpo_ext.runs.directory import RunDirectory
from grpo_ext.runs.evaluations import read_results
from helpers.run_directories import write_run, write_sweep
from helpers.tiny import make_trainer

SCORER = """
import score_helper

def score(completions, **kwargs):
    return [score_helper.get_score() for _ in completions]
"""
HELPER = "def get_score():\n    return {}\n"


@pytest.fixture
def write_helper(monkeypatch):
    """Return `write_helper(directory, score)`, which writes a scorer and its helper module, and unloads both."""

    def unload_modules():
        for name in [name for name in sys.modules if name.startswith(("grpo_ext_user", "score_helper"))]:
            del sys.modules[name]

    def write_helper(directory, score):
        Path(directory).mkdir(exist_ok=True)
        Path(directory, "scorer.py").write_text(SCORER)
        Path(directory, "score_helper.py").write_text(HELPER.format(score))
        unload_modules()

    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # a cached file hides an edit within the same second
    yield write_helper
    unload_modules()


@pytest.fixture
def job_arguments(tiny_job, tmp_path):
    (tmp_path / "sums.csv").write_text("question,answer\n" + "".join(f"{n}+1=,{n + 1}\n" for n in range(40)))
    return [*tiny_job, "steps=1", f"data.path={tmp_path / 'sums.csv'}", "reward.accuracy.function=scorer.py:score"]


def edit_score_lines(run_directory, edit):
    path = RunDirectory(run_directory).scores_path
    lines = map(json.loads, path.read_text().splitlines())
    path.write_text("".join(json.dumps(line | edit(line)) + "\n" for line in lines))


def test_editing_a_helper_changes_the_scorer_and_a_mid_run_edit_changes_the_run_group(
    run, job_arguments, write_helper, capsys
):
    write_helper(".", 0)
    run(*job_arguments, "output_dir=before")
    shutil.copytree("before", "edited")
    write_helper(".", 1)
    run(*job_arguments, "output_dir=after", "seed=1", "steps=2")
    comparison = compare_runs([Path("before"), Path("after")])
    assert not comparison.rankings
    assert "different scorers" in comparison.ranking_errors[0]

    run(*job_arguments, "output_dir=edited", "steps=2", "trainer.resume_from_checkpoint=true")
    assert "the reward functions are not the same" in capsys.readouterr().out
    comparison = compare_runs([Path("edited"), Path("after")])
    assert (len(comparison.groups), comparison.differing_keys) == (2, ["reward_code"])
    assert any("edited after step 1" in note for note in comparison.notes)


def score_constant(completions, value, **kwargs):
    return [value] * len(completions)


def test_scorer_identity_includes_bound_arguments_but_not_mutable_state(model_path, tmp_path):
    cache = {}

    def score_cached(completions, **kwargs):
        return [cache.setdefault(completion, 0.0) for completion in completions]

    held_out = {"eval_dataset": Dataset.from_dict({"prompt": ["a", "b"], "answer": ["1", "2"]})}
    scorers = [partial(score_constant, value=0.0), partial(score_constant, value=1.0), score_cached, score_cached]
    for seed, scorer in enumerate(scorers):
        settings = {"eval_strategy": "steps", "eval_steps": 1, "seed": seed}
        make_trainer("grpo", model_path(), tmp_path / str(seed), scorer, held_out, **settings).train()
    assert not compare_runs([tmp_path / "0", tmp_path / "1"]).rankings
    [ranking] = compare_runs([tmp_path / "2", tmp_path / "3"]).rankings
    assert [len(entry.runs) for entry in ranking.entries] == [2]


def test_a_scripts_scorer_is_identified_by_what_it_uses():
    def identify_script(threshold=1, seed=0, operator=">", weight=1):
        namespace = {"__name__": "__main__", "args": Namespace(threshold=threshold, seed=seed)}
        namespace["config"] = {"weight": weight, "seed": seed}
        source = f"def is_long(text): return len(text) {operator} args.threshold\n"
        source += "class Scorer:\n def __call__(self, texts): return [config['weight'] * is_long(t) for t in texts]"
        exec(source, namespace)
        scorer = namespace["Scorer"]()
        return identify_scorer(lambda completions, **kwargs: scorer(completions))

    assert identify_script() == identify_script(seed=1)
    variants = [{}, {"threshold": 2}, {"operator": "<"}, {"weight": 2}]
    assert len({identify_script(**variant) for variant in variants}) == 4
    assert identify_scorer(rewards.accuracy_reward) == "accuracy_reward@2"
    assert identify_scorer(rewards.get_cosine_reward(8)) != identify_scorer(rewards.get_cosine_reward(9))


def test_runs_with_a_source_digest_and_with_version_1_are_ranked_together(tmp_path):
    identities = {"17d8b20d613dca97": {"reward_code": None}}
    identities["accuracy_reward@1"] = {"reward_history": [{"from_step": 0, "scorers": ["accuracy_reward@1"]}]}
    for seed, (identity, record) in enumerate(identities.items()):
        directory = RunDirectory(tmp_path / str(seed))
        write_run(directory.path, seed=seed)
        edit_score_lines(directory.path, lambda line, identity=identity: {"judge": identity})
        config = directory.read_config()
        config["resolved"] |= record | {"reward_funcs": ["accuracy_reward"]}
        directory.config_path.write_text(yaml.safe_dump(config))
    [ranking] = compare_runs([tmp_path]).rankings
    assert [len(entry.runs) for entry in ranking.entries] == [2]


@pytest.mark.parametrize(
    ("digests", "changed_count", "settings", "is_ranked"),
    [
        (("a", "a"), 1, {}, False),
        (("a", "b"), 400, {}, True),  # different completions
        (None, 1, {}, False),
        (None, 400, {"system": "another prompt"}, True),
    ],
)
def test_run_groups_whose_untrained_model_scored_differently_are_not_ranked(
    digests, changed_count, settings, is_ranked, tmp_path
):
    write_sweep(tmp_path, {"grpo": 0}, seeds=2)
    write_sweep(tmp_path, {"ppo": 1}, seeds=2, **settings)
    for index in range(4):

        def edit_baseline(line, group_index=index // 2):
            scores = [
                1 - score if group_index and row < changed_count else score for row, score in enumerate(line["scores"])
            ]
            recorded = {"completion_digests": [digests[group_index]] * 400} if digests else {}
            return {} if line["step"] else {"scores": scores} | recorded

        edit_score_lines(tmp_path / str(index), edit_baseline)
    comparison = compare_runs([tmp_path])
    assert bool(comparison.rankings) == is_ranked
    assert is_ranked or "the same untrained model scored differently" in comparison.ranking_errors[0]


def test_a_copied_project_is_scored_by_its_own_files(run, job_arguments, write_helper, tmp_path):
    write_helper("original", 0)
    os.chdir("original")
    run(*job_arguments, "output_dir=runs/a")
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    write_helper(tmp_path / "copy", 1)
    run("run=[runs/a,../copy/runs/a]", "trust_run_code=true", "baseline=false", command=evaluate)
    for project, expected in (("original", 0), ("copy", 1)):
        [result] = read_results(tmp_path / project / "runs" / "a" / "evaluations")
        assert result["metrics"]["greedy"]["value"] == expected


@pytest.mark.parametrize("edited", ["data", "reward"])
def test_learning_rate_trials_are_repeated_after_an_edit(edited, run, job_arguments, write_helper):
    from grpo_ext.launch import training

    def record_job(job):
        directories.append(job.settings.output_dir)
        RunDirectory(job.settings.output_dir).path.mkdir(parents=True, exist_ok=True)
        RunDirectory(job.settings.output_dir).add_metrics({"step": 1, "eval_problems": 1, "eval_accuracy": 1})
        RunDirectory(job.settings.output_dir).add_scores(
            {"step": 1, "metric": "accuracy", "problems": "a", "scores": [1]}
        )

    directories = []
    write_helper(".", 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "_run_trainer", record_job)
        for _ in range(2):
            run(*job_arguments, "learning_rate=[1e-3,1e-2]", "max_learning_rate_trials=2", "output_dir=run")
            Path("run/metrics.jsonl").unlink()
            Path("run/held_out_scores.jsonl").unlink()
            if edited == "data":
                Path("sums.csv").write_text(Path("sums.csv").read_text().replace("+1", "+2"))
            else:
                write_helper(".", 1)
    assert len({directory for directory in directories if "tuning" in directory}) == 4


def test_unscored_problems_are_excluded_in_both_training_and_evaluation(run, job_arguments, capsys):
    Path("partly.py").write_text("def score(answer, **kwargs):\n    return [int(a) % 2 or None for a in answer]\n")
    run(*job_arguments, "reward.accuracy.function=partly.py:score", "output_dir=run")
    run("run=run", "baseline=false", "num_generations=2", command=evaluate)
    [result], metrics = read_results(Path("run/evaluations")), RunDirectory("run").read_metrics()[-1]
    assert [entry["value"] for entry in result["metrics"].values()] == [metrics["eval_accuracy"]] * 3 == [1, 1, 1]
    assert 0 < metrics["eval_scored"] == result["scored"]["greedy"] < result["problems"]
    assert result["scores"]["greedy"] == RunDirectory("run").read_scores()[-1]["scores"]
    assert "scored" in capsys.readouterr().out


def test_bound_tables_are_identified_by_content_unless_the_scorer_declares_its_identity():
    def reward(completions, table, **kwargs):
        return [0.0] * len(completions)

    factories = (
        torch.tensor,
        pd.DataFrame,
        lambda values: Dataset.from_dict({"a": values}),
        lambda values: values[0] * 10**5000,
    )
    scorers = [partial(reward, table=factory([value])) for factory in factories for value in (1, 2, 2)]
    assert len(set(map(identify_scorer, scorers))) == 8
    for scorer in scorers:
        scorer.scorer_id = "v1"
    assert len(set(map(identify_scorer, scorers))) == 1
