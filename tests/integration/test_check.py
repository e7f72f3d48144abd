"""`python -m grpo_ext.check`, run in this process."""

import json
import re
import shutil
import subprocess
import sys
from functools import partial

import pytest
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf

from grpo_ext import check as check_command
from grpo_ext.config.schema import parse_train_config
from grpo_ext.launch.estimates import estimate_resources
from grpo_ext.launch.job import prepare_job

REWARDS = """
def parity_reward(completion_ids, **kwargs):
    return [sum(ids) % 2 for ids in completion_ids]

def zero_reward(completions, **kwargs):
    return [0] * len(completions)

def row_number_reward(data_row, **kwargs):
    return data_row
"""
ALGORITHM_WITH_CALLBACK = """
from transformers import TrainerCallback
from grpo_ext.trainers import GRPOTrainer

class ScaleCallback(TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        self.scale = 1 / state.max_steps

class ScaledTrainer(GRPOTrainer):
    def set_up(self):
        self.callback = ScaleCallback()
        self.add_callback(self.callback)

    def advantages(self, rollout):
        return self.callback.scale * super().advantages(rollout)
"""


@pytest.fixture
def run_check(run, tiny_job, tmp_path):
    (tmp_path / "mine.py").write_text(REWARDS)
    (tmp_path / "mine.csv").write_text("question,answer\n" + "".join(f"{n}+1\x1b[2J,{n + 1}\n" for n in range(20)))
    return partial(run, "data.path=mine.csv", *tiny_job, command=check_command)


@pytest.mark.parametrize("algo", ["grpo", "gpg", "ppo", "prime"])
def test_a_run_that_can_work_is_described_and_nothing_is_saved(algo, run_check, tmp_path, capsys):
    run_check(f"algo={algo}", "reward.accuracy.function=mine.py:parity_reward", "output_dir=run")
    output = capsys.readouterr().out
    for pattern in (
        r"boxed\{\}.<end>\d+\+1\\x1b\[2J<end>:",
        "reward 1",
        "groups .* have a learning signal",
        "GB",
        "s per step",
        "can start",
    ):
        assert re.search(pattern, output), pattern
    assert "\x1b" not in output
    assert {path.name for path in tmp_path.iterdir()} <= {"mine.csv", "mine.py", "__pycache__"}


@pytest.mark.slow
def test_a_sweep_is_checked_job_by_job(tiny_job, run_check, tmp_path):
    job = ["-m", "seed=0,1", "data.path=mine.csv", "reward.x.function=mine.py:parity_reward", *tiny_job]
    output = subprocess.check_output([sys.executable, "-m", "grpo_ext.check", *job], cwd=tmp_path, text=True)
    assert output.count("18 of 18 verify against themselves") == output.count("can start") == 2
    assert not (tmp_path / "multirun").exists()


@pytest.mark.parametrize(
    ("overrides", "passes"),
    [
        ("reward.accuracy.function=mine.py:zero_reward", False),
        ("reward.accuracy.function=mine.py:row_number_reward", False),
        ("reward.accuracy.function=mine.py:row_number_reward algo=ppo num_generations=1 algo.updates_per_step=1", True),
        ("reward.accuracy.function=mine.py:zero_reward reward.x.function=mine.py:parity_reward", True),
        ("reward.accuracy.function=mine.py:zero_reward reward.x.function=mine.py:parity_reward algo=dapo", False),
    ],
)
def test_the_learning_signal_depends_on_the_algorithm(overrides, passes, run_check, capsys):
    if passes:
        run_check(*overrides.split())
        assert "can start" in capsys.readouterr().out
    else:
        with pytest.raises(SystemExit, match="None of 64 sampled groups"):
            run_check(*overrides.split())


def test_unmatchable_reference_answers_fail_the_check_before_a_model_loads(run_check, tmp_path, capsys):
    solution = "First we add the two numbers together and then we see that the total must be"
    (tmp_path / "mine.csv").write_text(f"question,answer\na,{solution} 2\nb,\\frac{{1\nc,3")
    with pytest.raises(SystemExit, match="2 of the 3 train reference answers cannot be matched"):
        run_check("eval_every=0")
    assert "row 2 cannot be matched" in capsys.readouterr().out


def test_a_model_too_large_for_the_machine_fails_the_check_without_loading(run_check, model_path, tmp_path):
    shutil.copytree(model_path(), tmp_path / "huge")
    config = json.loads((tmp_path / "huge" / "config.json").read_text())
    (tmp_path / "huge" / "config.json").write_text(json.dumps(config | {"intermediate_size": 10**11}))
    with pytest.raises(SystemExit, match=r"(?s)peft=lora.*GB of disk"):
        run_check("model.name=huge")


def test_a_used_directory_fails_the_check(run_check, tmp_path):
    (tmp_path / "run" / "model").mkdir(parents=True)
    with pytest.raises(SystemExit, match="already holds model"):
        run_check("output_dir=run")


@pytest.mark.parametrize("peft", ["none", "lora"])
@pytest.mark.parametrize("algo", ["grpo", "dr_grpo", "ppo", "prime"])
def test_the_estimated_state_is_what_training_holds(algo, peft, tiny_job, tmp_path):
    overrides = [f"algo={algo}", f"peft={peft}", "data=arithmetic", "eval_every=0", f"output_dir={tmp_path}/run"]
    with initialize_config_module("grpo_ext.conf"):
        config = compose("train", overrides + [f"++{override}" for override in tiny_job])
    job = prepare_job(parse_train_config(OmegaConf.to_container(config, resolve=True)))
    estimate, trainer = estimate_resources(job), job.make_trainer()
    trainer.train()
    trained_models = [trainer.model, *(second_model.model for second_model in trainer.second_models)]
    models = filter(None, [*trained_models, trainer.ref_model])
    weights = {weight.data_ptr(): weight for model in models for weight in model.parameters()}
    trainable_bytes = [
        sum(weight.nbytes for weight in model.parameters() if weight.requires_grad) for model in trained_models
    ]
    weight_bytes = sum(weight.nbytes for weight in weights.values())
    actual_bytes = weight_bytes + 2 * sum(trainable_bytes) + trainable_bytes[0]  # Adam's moments; one gradient
    assert estimate.state_bytes == pytest.approx(actual_bytes, rel=0.02)


def test_the_callbacks_of_a_custom_algorithm_are_initialized_for_the_dry_run(run_check, tmp_path, capsys):
    (tmp_path / "with_callback.py").write_text(ALGORITHM_WITH_CALLBACK)
    sys.path.append(str(tmp_path))  # the `run` fixture restores it
    algorithm = ["algo.name=custom", "algo.trainer_class=with_callback:ScaledTrainer"]
    run_check(*algorithm, "reward.accuracy.function=mine.py:parity_reward")
    assert "can start" in capsys.readouterr().out
