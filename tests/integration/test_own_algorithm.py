"""Adding an algorithm from a directory outside the package."""

import shutil
import sys
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pytest
import torch
import yaml

from grpo_ext.report.comparison import compare_runs
from grpo_ext.rewards.identity import identify_trainer
from grpo_ext.trainers import TRAINERS, PPOConfig, StepConfig, StepTrainer
from grpo_ext.validation import InputError
from helpers.run_directories import write_run
from helpers.tiny import read_jsonl, run_trainer

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "median"


@pytest.fixture
def median_job(tmp_path, tiny_job):
    shutil.copytree(EXAMPLE, tmp_path / "mine", ignore=shutil.ignore_patterns("__pycache__"))
    yield ["algo=median", "data=arithmetic", "eval_every=0", "output_dir=run", *tiny_job]
    sys.modules.pop("median", None)


def test_the_docs_show_the_complete_example():
    files = [(EXAMPLE / name).read_text() for name in ("median.py", "algo/median.yaml")]
    assert all(text in (ROOT / "docs" / "own-algorithm.md").read_text(encoding="utf-8") for text in files)
    assert "".join(files).count("\n") < 30


def test_the_example_trains_and_resumes_with_its_own_setting(run, median_job, tmp_path):
    job = ["--config-dir", "mine", *median_job, "algo.quantile=0.25"]
    run(*job)
    run(*job, "steps=3", "trainer.resume_from_checkpoint=true")
    config = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())
    assert (config["resolved"]["class"], config["resolved"]["args"]["quantile"]) == ("MedianTrainer", 0.25)
    assert config["resolved"]["trainer_code"] == identify_trainer(sys.modules["median"].MedianTrainer)
    assert [line["baseline"] for line in read_jsonl(tmp_path / "run" / "metrics.jsonl")] == [0, 0, 0]


def test_only_an_edit_of_the_algorithm_creates_a_new_arm(tmp_path):
    script = {"__name__": "__main__"}
    exec((EXAMPLE / "median.py").read_text(), script)
    digests = [identify_trainer(script["MedianTrainer"])]
    copy(object.__new__(script["MedianConfig"]))  # as a run does
    digests.append(identify_trainer(script["MedianTrainer"]))
    script["MedianTrainer"].advantages = StepTrainer.advantages
    digests.append(identify_trainer(script["MedianTrainer"]))
    for seed, digest in enumerate(digests):
        write_run(tmp_path / str(seed), seed=seed)
        config_path = tmp_path / str(seed) / "config.yaml"
        config_path.write_text(config_path.read_text().replace("resolved:", f"resolved:\n  trainer_code: '{digest}'"))
    assert [len(group.runs) for group in compare_runs([tmp_path]).groups] == [2, 1]
    assert identify_trainer(TRAINERS["grpo"]) is None


def test_the_example_learns(model_path, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.setitem(TRAINERS, "median", __import__("median").MedianTrainer)

    def contains_seven(completions, **kwargs):
        return [None if row == 0 else float("7" in text) for row, text in enumerate(completions)]

    settings = {"max_steps": 10, "num_generations": 8, "max_completion_length": 4, "learning_rate": 5e-3}
    _, lines = run_trainer("median", model_path(), tmp_path, contains_seven, **settings)
    assert lines[0]["reward"] < 0.4
    assert lines[-1]["reward"] > 0.75


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algo.quantle=0.3", "Did you mean 'algo.quantile'"),
        ("algo.quantile=high", "algo.quantile='high' is invalid"),
        ("algo.quantile=50", "less than or equal to 1"),
        ("algo.scale_rewards=group", "never scaled"),
        ("algo.trainer_class=medain:MedianTrainer", "No module named 'medain'"),
        ("algo.trainer_class=median:Median", "no attribute 'Median'"),
        ("algo.trainer_class=median:MedianConfig", "is not a trainer"),
        ("algo.trainer_class=null", "set algo.trainer_class"),
        ("algo.name=grpo", "another name"),
    ],
)
def test_an_invalid_override_is_rejected_before_a_model_loads(override, message, run, median_job):
    with pytest.raises(SystemExit, match=message):
        run("--config-dir", "mine", *median_job, "model.name=no/such-model", override)


def test_a_config_file_shadowed_by_a_built_in_one_is_rejected(run, median_job, tmp_path):
    (tmp_path / "mine" / "algo" / "median.yaml").rename(tmp_path / "mine" / "algo" / "rloo.yaml")
    with pytest.raises(SystemExit, match="shadowed by the built-in algo=rloo"):
        run("--config-dir", "mine", *median_job, "algo=rloo")


def test_a_default_that_dataclasses_would_ignore_is_rejected():
    class Undecorated(StepConfig):
        beta: float = 0.1

    @dataclass
    class Unannotated(StepConfig):
        beta = 0.1

    for config_class in (Undecorated, Unannotated):
        with pytest.raises(InputError, match="give beta a type annotation"):
            config_class()


def test_a_subclass_inherits_every_check():
    @dataclass
    class Unsupported(StepConfig):
        repetition_penalty: float = 1.2

    @dataclass
    class Variant(PPOConfig):
        unused: ClassVar = {"epsilon": "it has no clip"}

    with pytest.raises(InputError, match="repetition_penalty is not supported"):
        Unsupported()
    with pytest.raises(InputError, match="whitens"):
        Variant(scale_rewards="group")


@pytest.fixture
def train_with_methods(model_path, tmp_path, monkeypatch):
    def run_with_methods(**methods):
        monkeypatch.setitem(TRAINERS, "mine", type("Mine", (StepTrainer,), methods))
        return run_trainer("mine", model_path(), tmp_path)[1]

    return run_with_methods


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"advantages": lambda self, rollout: torch.ones(4, 4)}, r"returned \(4, 4\).*shape \(16,\)"),
        ({"advantages": lambda self, rollout: None}, "returned NoneType"),
        ({"token_loss": lambda self, logps, *args: -logps}, "two tensors"),
    ],
)
def test_an_invalid_return_value_of_a_hook_is_reported(methods, message, train_with_methods):
    with pytest.raises(InputError, match=message):
        train_with_methods(**methods)


def test_a_tensor_among_the_metrics_is_written_as_a_number(train_with_methods):
    def advantages(self, rollout):
        self.step_metrics["best"] = rollout.rewards.max()
        return rollout.rewards

    assert train_with_methods(advantages=advantages)[0]["best"] == 1
