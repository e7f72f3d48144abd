"""The testbed's problems, its cached model and its study, at toy sizes."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import reduce
from pathlib import Path

import pytest
from analyze_testbed_study import compute_tokens_to_target, iterate_splits

from grpo_ext.data.testbed import generate_demonstrations, generate_testbed_splits, generate_testbed_validation_split
from grpo_ext.launch import testbed_model
from grpo_ext.launch.sweep import PRELOADED_MODULE
from grpo_ext.runs.directory import RunDirectory

TOY_SETTINGS = testbed_model.SFTSettings(hidden_size=16, layer_count=1, steps=3, batch_size=4)


def solve_question(question):
    start, *operations = question.split()
    return reduce(lambda value, operation: eval(f"({value}){operation}") % 17, operations, int(start))


def get_toy_model(cache_directory, monkeypatch=None):
    monkeypatch = monkeypatch or pytest.MonkeyPatch()
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(cache_directory))
    monkeypatch.setattr(testbed_model, "SFT_SETTINGS", TOY_SETTINGS)
    directory = testbed_model.get_or_train_model()
    return directory, (directory / "model.safetensors").stat().st_ino


def test_the_splits_and_the_demonstrations_share_no_problem():
    tables = [*generate_testbed_splits(), generate_testbed_validation_split()]
    row_count = testbed_model.SFT_SETTINGS.steps * testbed_model.SFT_SETTINGS.batch_size
    demonstrations = generate_demonstrations(row_count)
    questions = [question for table in tables for question in table["question"]]
    assert len({*questions, *dict(demonstrations)}) == len(questions) + row_count
    assert all(str(solve_question(row.question)) == row.answer for table in tables for row in table.itertuples())
    is_correct = [text.endswith(f"{{{solve_question(question)}}}") for question, text in demonstrations[:500]]
    assert 0.2 < sum(is_correct) / 500 < 0.5


def test_the_experiment_loads_its_cached_model_and_has_its_own_validation_split(run, monkeypatch, tmp_path):
    directory, inode = get_toy_model(tmp_path / "cache", monkeypatch)
    run("experiment=testbed", "steps=1", "max_completion_length=4", "data.validation=true", "output_dir=run")
    config = RunDirectory(tmp_path / "run").read_config()
    assert (config["model"]["name"], config["resolved"]["packed"]) == (str(directory), True)
    assert get_toy_model(tmp_path / "cache", monkeypatch) == (directory, inode)
    assert RunDirectory(tmp_path / "run").read_metrics()[0]["eval_problems"] == 512
    assert config["notes"] == []

    run("experiment=testbed", "steps=1", "max_completion_length=4", "eval_every=0", "prompt=boxed", "output_dir=boxed")
    assert "tokens of the first prompt are <unk>" in RunDirectory(tmp_path / "boxed").read_config()["notes"][0]


@pytest.mark.slow
def test_parallel_jobs_train_the_model_once_and_training_is_deterministic(monkeypatch, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([PRELOADED_MODULE])
    with ProcessPoolExecutor(2, context) as executor:
        first, second = executor.map(get_toy_model, [tmp_path / "shared"] * 2)
    assert first == second
    directories = first[0], get_toy_model(tmp_path / "other", monkeypatch)[0]
    assert len({(directory / "model.safetensors").read_bytes() for directory in directories}) == 1


def test_tokens_to_a_target_are_interpolated_between_evaluations():
    lines = [{"eval_accuracy": 0.25}, {"total_generated_tokens": 100}, {"eval_accuracy": 0.5}]
    lines += [{"total_generated_tokens": 300}, {"eval_accuracy": 0.75}]
    results = [compute_tokens_to_target(lines, target) for target in (0.25, 0.625, 0.8)]
    assert results == [(0, True), (200, True), (300, False)]


def test_every_split_of_the_seeds_is_counted_once():
    assert list(iterate_splits(4, 2)) == [([0, 1], [2, 3]), ([0, 2], [1, 3]), ([0, 3], [1, 2])]


@pytest.mark.slow
def test_the_study_trains_and_analyzes_every_arm(model_path, odd_reward, tmp_path):
    script = Path(__file__).parents[2] / "scripts" / "run_testbed_study.py"
    overrides = f"model.name={model_path()} steps=2 eval_every=1 data.eval_size=8 max_completion_length=4"
    overrides += f" algo=grpo,dr_grpo,dapo learning_rate=1e-3 max_learning_rate_trials=null {odd_reward}"
    command = [sys.executable, script, "--seed-count=2", "study", *overrides.split()]
    subprocess.run(command, cwd=tmp_path, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert (tmp_path / "study" / "analysis.md").read_text().count("## ") == 5
    args = RunDirectory(tmp_path / "study" / "clip" / "0").read_args()
    assert (args["epsilon_high"], args["learning_rate"]) == (0.2, 1e-3)
    assert RunDirectory(tmp_path / "study" / "seeds" / "0").read_args()["seed"] == 2
