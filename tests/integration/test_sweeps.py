"""Sweeps: failures, repeats, token limits, learning-rate search, and Hydra's plug-ins."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml

from grpo_ext.config.schema import TaskConfig
from grpo_ext.launch.datasets import load_datasets
from grpo_ext.report.comparison import compare_runs
from grpo_ext.runs.directory import RunDirectory
from grpo_ext.validation import InputError
from helpers.checkpoints import EVERY_STEP, list_checkpoint_steps, read_directory_contents, train_until_interrupt
from helpers.tiny import (
    build_model,
    build_tiny_dataset,
    build_tokenizer,
    drop_time_metrics,
    flatten_weights,
    make_mixed_accuracy_reward,
    read_jsonl,
    run_trainer,
)

FAULTY_REWARD_SOURCE = """
import os, pathlib, signal, time

def parity_reward(completion_ids, trainer_state, **kwargs):
    row_count = len(completion_ids)
    pathlib.Path(f"pid-{os.getpid()}").touch()
    if pathlib.Path("inject_failure").exists() and row_count == 4:
        raise KeyError("injected failure")
    if pathlib.Path("inject_failure").exists() and row_count == 6:
        os.kill(os.getpid(), signal.SIGKILL)
    if pathlib.Path("inject_delay").exists() and trainer_state.global_step == 1:
        pathlib.Path("waiting").touch()
        time.sleep(2)
    return [sum(ids) % 2 for ids in completion_ids]
"""


@pytest.fixture
def job_arguments(tiny_job, tmp_path):
    (tmp_path / "faulty_reward.py").write_text(FAULTY_REWARD_SOURCE)
    return [*tiny_job, "data=arithmetic", "reward.accuracy.function=faulty_reward.py:parity_reward"]


@pytest.mark.slow
def test_a_sweep_continues_after_a_failed_or_killed_job_and_a_rerun_completes_it(run, job_arguments, tmp_path):
    command = ["-m", *job_arguments, "eval_every=0", "num_generations=1,2,3,4"]
    (tmp_path / "inject_failure").touch()
    with pytest.raises(
        SystemExit, match=r"(?s)3 of 4 jobs.*job 0: .*2 or more.*job 1: .*injected failure.*job 2: .*SIGKILL"
    ):
        run(*command)
    [sweep] = (tmp_path / "multirun").iterdir()
    assert [path.parent.name for path in sweep.glob("*/model")] == ["3"]
    assert len({path.name for path in tmp_path.glob("pid-*")} - {f"pid-{os.getpid()}"}) == 3
    original_files = read_directory_contents(sweep / "3")
    (tmp_path / "inject_failure").unlink()
    with pytest.raises(SystemExit, match="1 of 4 jobs"):
        run(*command, "trainer.token_budget=64")
    assert sorted(path.parent.name for path in sweep.glob("*/model")) == ["1", "2", "3"]
    assert read_directory_contents(sweep / "3") == original_files
    assert "3 runs in 3 arms" in (sweep / "report.html").read_text()


@pytest.mark.slow
def test_a_signal_saves_the_job_and_ends_the_sweep(job_arguments, tmp_path):
    (tmp_path / "inject_delay").touch()
    command = [
        sys.executable,
        "-m",
        "grpo_ext.train",
        "-m",
        *job_arguments,
        "eval_every=0",
        "seed=0,1",
        "output_dir=sweep",
    ]
    process = subprocess.Popen(command, cwd=tmp_path)
    while not (tmp_path / "waiting").exists() and process.poll() is None:
        time.sleep(0.05)
    process.terminate()
    assert process.wait(60) == 128 + signal.SIGTERM
    assert list_checkpoint_steps(tmp_path / "sweep" / "0") == [1]
    assert not (tmp_path / "sweep" / "1").exists()


@pytest.mark.parametrize("algo", ["grpo", "dapo"])
def test_a_token_limit_is_exceeded_by_less_than_a_round_and_ends_with_an_evaluation(algo, model_path, tmp_path):
    settings = {"max_steps": 99, "max_generated_tokens": 700, "save_strategy": "steps", "save_steps": 50}
    settings |= {
        "trainer_arguments": {"eval_dataset": build_tiny_dataset(2)},
        "eval_strategy": "steps",
        "eval_steps": 50,
    }
    *_, previous, last, held_out = run_trainer(
        algo, model_path(), tmp_path, make_mixed_accuracy_reward("1", "2", "7"), **settings
    )[1]
    assert previous.get("total_generated_tokens", 0) < 700 <= last["total_generated_tokens"] < 700 + 4 * 4 * 12
    assert (held_out["step"], held_out["eval_problems"]) == (last["step"], 2)
    assert list_checkpoint_steps(tmp_path) == [last["step"]]


def test_a_run_limited_by_tokens_resumes_and_extends(model_path, tmp_path):
    settings = EVERY_STEP | {"max_steps": 99, "max_generated_tokens": 600}
    uninterrupted, expected = run_trainer("grpo", model_path(), tmp_path / "a", **settings)
    train_until_interrupt("grpo", model_path(), tmp_path / "b", 2, **settings)
    run_trainer("grpo", model_path(), tmp_path / "b", **settings)
    (tmp_path / "b" / "model").rename(tmp_path / "moved_model")  # as if it was killed after its last checkpoint
    resumed, lines = run_trainer("grpo", model_path(), tmp_path / "b", **settings)
    assert drop_time_metrics(lines) == drop_time_metrics(expected)
    assert torch.equal(flatten_weights(resumed.model), flatten_weights(uninterrupted.model))
    settings["resume_from_checkpoint"] = True
    with pytest.raises(InputError, match="tokens already"):
        run_trainer("grpo", model_path(), tmp_path / "b", **settings | {"max_generated_tokens": 500})
    lines = run_trainer("grpo", model_path(), tmp_path / "b", **settings | {"max_generated_tokens": 900})[1]
    assert lines[-2]["total_generated_tokens"] < 900 <= lines[-1]["total_generated_tokens"]


@pytest.mark.slow
def test_the_compare_experiment_searches_each_learning_rate_once_on_validation_problems(run, job_arguments, tmp_path):
    overrides = ["algo=dr_grpo,ppo", "seed=0,1", "data.eval_size=40", "steps=3", "learning_rate=[1e-2,0,1e30]"]
    run("experiment=compare", *job_arguments, *overrides, "output_dir=sweep")
    for directory in map(RunDirectory, (tmp_path / "sweep").glob("[0-9]")):
        config = directory.read_config()
        [search_directory] = (tmp_path / "sweep" / "tuning").glob(f"{config['algo']['name']}-*")
        trial_scores = config["learning_rate_trials"]["scores"]
        assert trial_scores.pop("1e+30") == [None]
        assert len(trial_scores["0"]) > 1
        for rate, expected in trial_scores.items():
            trials = list(map(RunDirectory, sorted(search_directory.glob(f"{rate}-seed*"))))
            trials.insert(0, RunDirectory(search_directory / rate))
            assert [trial.read_held_out_score() for trial in trials] == pytest.approx(expected)
            assert len({trial.read_args()["seed"] for trial in trials}) == len(trials)
        scores = {rate: sum(values) / len(values) for rate, values in trial_scores.items()}
        assert config["learning_rate_scores"] == pytest.approx(scores | {"1e+30": None})
        assert directory.read_args()["learning_rate"] == float(max(scores, key=scores.get))
        trial = RunDirectory(search_directory / "0")
        assert trial.read_args()["seed"] != config["seed"]
        assert trial.read_scores()[-1]["problems"] != directory.read_scores()[-1]["problems"]
    assert not list((tmp_path / "sweep" / "tuning").rglob("*.safetensors"))
    assert "4 runs in 2 arms" in (tmp_path / "sweep" / "report.html").read_text()


def test_the_search_is_skipped_for_a_used_directory_and_for_a_run_with_a_remote_copy(run, job_arguments, tmp_path):
    job_arguments = [*job_arguments, "learning_rate=[0,1e-2]", "max_learning_rate_trials=2", "remote_dir=copy"]
    (tmp_path / "used").mkdir()
    (tmp_path / "used" / "README.md").touch()
    with pytest.raises(SystemExit, match="already holds"):
        run(*job_arguments, "output_dir=used")
    run(*job_arguments, "output_dir=first")
    run(*job_arguments, "output_dir=second")
    assert [path.parent.name for path in tmp_path.glob("*/tuning")] == ["first"]
    assert RunDirectory(tmp_path / "second").read_config() == RunDirectory(tmp_path / "first").read_config()


@pytest.mark.slow
def test_an_overwritten_model_gets_new_trials(run, job_arguments, tmp_path):
    command = [*job_arguments, "model.name=base", "learning_rate=[0,1e-2]", "max_learning_rate_trials=2", "steps=1"]
    build_tokenizer().save_pretrained(tmp_path / "base")
    for initializer_range in (0.15, 0.1):
        build_model(initializer_range=initializer_range).save_pretrained(tmp_path / "base")
        run("-m", *command, "output_dir=sweep")
        shutil.rmtree(tmp_path / "sweep" / "0")
    assert len(list((tmp_path / "sweep" / "tuning").iterdir())) == 2


@pytest.mark.slow
def test_an_interrupted_search_resumes_without_repeating_its_finished_trials(run, job_arguments, tmp_path):
    command = [*job_arguments, "learning_rate=[0,1e-9]", "max_learning_rate_trials=3", "steps=1", "output_dir=run"]
    (tmp_path / "faulty_reward.py").write_text(
        "import pathlib\n"
        "def parity_reward(completion_ids, **kwargs):\n"
        "    if list(pathlib.Path().glob('run/tuning/*/*-seed2')) and not pathlib.Path('fixed').exists():\n"
        "        raise KeyboardInterrupt\n"
        "    return [sum(ids) % 2 for ids in completion_ids]\n"
    )
    with pytest.raises(SystemExit):
        run(*command)
    [first_trial] = tmp_path.glob("run/tuning/*/0")
    original_files = read_directory_contents(first_trial)
    (tmp_path / "fixed").touch()
    run(*command)
    assert read_directory_contents(first_trial) == original_files
    record = RunDirectory(tmp_path / "run").read_config()["learning_rate_trials"]
    assert {rate: len(scores) for rate, scores in record["scores"].items()} == {"0": 2, "1e-09": 1}
    assert record["problem_count"] == 4


@pytest.mark.parametrize(("rates", "message"), [("1e-3", "has no effect"), ("[1,2,3]", "set it to 3 or more")])
def test_an_invalid_trial_limit_is_rejected(rates, message, run, job_arguments):
    with pytest.raises(SystemExit, match=message):
        run(*job_arguments, f"learning_rate={rates}", "max_learning_rate_trials=2")


def test_real_runs_with_equal_rewards_have_no_learning_signal(model_path, tmp_path):
    def constant_accuracy_reward(completions, **kwargs):
        return [0.0] * len(completions)

    for algo in ("dapo", "ppo"):
        run_trainer(algo, model_path(), tmp_path / algo, constant_accuracy_reward)
    run_trainer("grpo", model_path(), tmp_path / "grpo", make_mixed_accuracy_reward("1", "2", "7"))
    signals = {group.label: group.runs[0].has_learning_signal for group in compare_runs([tmp_path]).groups}
    assert signals == {"DAPO": False, "PPO": False, "GRPO": True}


def test_an_experiment_that_is_a_sweep_can_be_printed(run, capsys):
    run("experiment=compare", "--cfg", "job")
    assert len(yaml.safe_load(capsys.readouterr().out)["learning_rate"]) == 3


@pytest.mark.parametrize("has_test_split", [True, False])
def test_validation_problems_are_neither_trained_on_nor_in_the_test_split(has_test_split, tmp_path):
    for name, numbers in {"train": range(100), **({"test": range(100, 120)} if has_test_split else {})}.items():
        (tmp_path / f"{name}.csv").write_text("question,answer\n" + "".join(f"{n}?,{n}\n" for n in numbers))

    def load_questions(validation):
        data = {"name": "x", "path": str(tmp_path), "validation": validation}
        other_settings = {"model": {"name": "x"}, "prompt": {"system": None}, "reward": {"accuracy": {}}}
        task_config = TaskConfig(data=data, max_completion_length=1, eval_every=1, **other_settings)
        return [set(dataset["question"]) for dataset in load_datasets(task_config, []).values()]

    (trained, validation), (_, test) = load_questions(True), load_questions(False)
    assert validation
    assert not (validation & test or trained & (validation | test))


@pytest.mark.slow
def test_optuna_maximizes_the_held_out_score_despite_a_failed_trial(run, job_arguments, tmp_path):
    search = ["-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=6", "learning_rate=tag(log,interval(1e-4,1e-1))"]
    search += [argument for argument in job_arguments if not argument.startswith("num_generations")]
    search += ["data.eval_size=40", "num_generations=choice(1,2,4)", "output_dir=search"]
    with pytest.raises(SystemExit, match="eval_every above 0"):
        run(*search, "eval_every=0")
    with pytest.raises(SystemExit, match=r"[1-5] of 6 jobs failed"):
        run(*search)
    scores = [RunDirectory(path.parent).read_held_out_score() for path in tmp_path.glob("search/*/model")]
    results = yaml.safe_load((tmp_path / "search" / "optimization_results.yaml").read_text())
    assert results["best_value"] == max(scores) > min(scores)
    assert "validation in training" in (tmp_path / "search" / "comparison.md").read_text()
    original_files = [read_directory_contents(path.parent) for path in sorted(tmp_path.glob("search/*/model"))]
    with pytest.raises(SystemExit, match=r"[1-5] of 6 jobs failed"):
        run(*search)
    assert original_files == [read_directory_contents(path.parent) for path in sorted(tmp_path.glob("search/*/model"))]


@pytest.mark.slow
def test_submitit_runs_seeds_in_parallel_with_shared_trials(job_arguments, tmp_path):
    command = [
        sys.executable,
        "-m",
        "grpo_ext.train",
        "-m",
        "hydra/launcher=submitit_local",
        "seed=0,1",
        *job_arguments,
    ]
    command += ["learning_rate=[0,1e-2]", "max_learning_rate_trials=4", "output_dir=sweep"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=300)
    for seed in range(2):
        assert RunDirectory(tmp_path / "sweep" / str(seed)).read_args()["seed"] == seed
        assert read_jsonl(tmp_path / "sweep" / str(seed) / "metrics.jsonl")[-1]["step"] == 2
    assert len(list(Path(tmp_path, "sweep", "tuning").glob("*/*/metrics.jsonl"))) == 4
