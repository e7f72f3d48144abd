"""Each experiment is composed and takes a step, with only its model, sizes and machine replaced."""

import json

import pytest
import yaml
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf

from grpo_ext.config.groups import list_config_groups
from grpo_ext.config.schema import parse_train_config
from grpo_ext.launch.trainer_config import build_trainer_config
from helpers.tiny import read_jsonl

EXPERIMENTS = sorted(
    set(list_config_groups()["experiment"]) - {"compare", "agent_quickstart", "testbed", "testbed_study"}
)
# A row in the layout of each dataset on the Hub.
ROW_FACTORIES = {
    "gsm8k": lambda n: {"question": f"{n}+1=", "answer": f"So.\n#### {n + 1}"},
    "math_hard": lambda n: {"problem": f"{n}+1=", "answer": str(n + 1)},
    "dapo_math": lambda n: {"prompt": f"{n}+1=", "solution": str(n + 1), "reward_model": {"ground_truth": str(n + 1)}},
    "eurus": lambda n: {
        "prompt": [{"role": "system", "content": "abc"}, {"role": "user", "content": f"{n}+1="}],
        "reward_model": {"ground_truth": str(n + 1) if n % 2 else json.dumps({"inputs": [""], "outputs": [n + 1]})},
    },
}


def compose_settings(*overrides):
    with initialize_config_module("grpo_ext.conf"):
        return parse_train_config(
            OmegaConf.to_container(compose("train", [*overrides, "output_dir=run"]), resolve=True)
        )


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_an_experiment_takes_a_step(experiment, run, model_path, odd_reward, tmp_path):
    settings = compose_settings(f"experiment={experiment}")
    size_overrides = "steps=1 prompts_per_step=4 max_completion_length=6 data.eval_size=2 save_every=0"
    machine_overrides = [f"model.name={model_path()}", "model.to_fit=null", "rollout=local", "distributed=none"]
    if settings.data.path is not None:
        (tmp_path / "rows.jsonl").write_text(
            "".join(json.dumps(ROW_FACTORIES[settings.data.name](n)) + "\n" for n in range(20))
        )
        machine_overrides += ["data.path=rows.jsonl"]
    run(f"experiment={experiment}", *size_overrides.split(), *machine_overrides, odd_reward, "output_dir=run")

    [step] = [line for line in read_jsonl(tmp_path / "run" / "metrics.jsonl") if "step_time" in line]
    assert step["grad_norm"] > 0
    args = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())["resolved"]["args"]
    expected = build_trainer_config(settings)
    for name in ("num_generations", "updates_per_step", "beta", "learning_rate", "reward_weights"):
        assert args[name] == getattr(expected, name)
    assert ("rewards/code_accuracy_reward/mean" in step) == (experiment == "prime_paper")


def test_the_verl_experiment_matches_the_settings_of_verl():
    settings = compose_settings("experiment=verl_gsm8k")
    args = build_trainer_config(settings)
    assert (args.prompts_per_step, args.num_generations, args.updates_per_step) == (128, 4, 4)
    assert (settings.data.max_prompt_length, args.max_completion_length) == (512, 1024)
    assert (args.learning_rate, args.beta, args.max_steps, args.eval_steps, args.save_steps) == (1e-6, 0, 100, 10, 50)
    assert (args.distributed, args.use_vllm) == ("fsdp", True)


@pytest.mark.parametrize("experiment", list_config_groups()["experiment"])
def test_a_group_override_takes_precedence_over_an_experiment(experiment):
    choices = ["algo=ppo", "model=smol360m", "data=math", "prompt=boxed", "reward=cosine"]
    actual, expected = compose_settings(f"experiment={experiment}", *choices), compose_settings(*choices)
    for group in ("algo", "model", "prompt", "reward"):
        assert getattr(actual, group) == getattr(expected, group)
    assert (actual.data.path, actual.data.subset) == (expected.data.path, None)
