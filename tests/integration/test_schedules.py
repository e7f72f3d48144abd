"""Schedules and branches, which must agree with each other and with a run that is configured with the same values."""

import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

from grpo_ext.checkpoint.resume import validate_setting_changes
from grpo_ext.config.scaling_checks import get_logprobs_mode
from grpo_ext.config.schedule import interpolate_points
from grpo_ext.models.identity import SNAPSHOT_DIRECTORY
from grpo_ext.report.results import read_run
from grpo_ext.report.run_groups import find_run_groups
from grpo_ext.rewards import get_cosine_reward
from grpo_ext.rollout import Sampling
from grpo_ext.runs.directory import RunDirectory, find_runs
from grpo_ext.trainers import TRAINERS, GRPOConfig
from grpo_ext.validation import InputError
from helpers.checkpoints import read_directory_contents
from helpers.processes import mark_slow
from helpers.run_directories import write_run
from helpers.tiny import (
    build_tiny_dataset,
    drop_time_metrics,
    flatten_weights,
    make_lora_settings,
    make_trainer,
    mixed_reward,
    run_trainer,
)

VALUES = {"beta": 0.5, "epsilon": 0.01, "epsilon_high": 0.02, "temperature": 0.7, "max_completion_length": 5}


def build_schedule(step):
    """Return a schedule that switches to `VALUES`, and to a weight of 3 for `cosine_reward`, at `step`."""
    schedule = {name: [(step, value)] for name, value in VALUES.items()}
    return schedule | {"reward_weights": {"cosine_reward": [(step, 3)]}}


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("dapo", {"loss_type": "dr_grpo", "dynamic_sampling": False, "share_prompts": False}),  # TRL's fused head
        pytest.param("dr_grpo", make_lora_settings(), marks=pytest.mark.slow),
        pytest.param("ppo", {}, marks=pytest.mark.slow),
        pytest.param("prime", {"share_prompts": False, "accuracy_from": "mixed_reward"}, marks=pytest.mark.slow),
    ],
)
def test_a_scheduled_run_equals_a_branch_that_is_configured_with_its_values(algo, settings, model_path, tmp_path):
    job, settings = (algo, model_path()), settings | {"updates_per_step": 2, "save_strategy": "steps", "save_steps": 1}
    rewards = [mixed_reward, get_cosine_reward(12)]
    scheduled, lines = run_trainer(*job, tmp_path / "a", rewards, schedule=build_schedule(2), max_steps=2, **settings)
    parent_contents = read_directory_contents(tmp_path / "a")
    settings |= VALUES | {"reward_weights": [1, 3], "resume_from_checkpoint": str(tmp_path / "a" / "checkpoint-1")}
    branch, [expected] = run_trainer(
        *job, tmp_path / "b", [mixed_reward, get_cosine_reward(5)], max_steps=2, **settings
    )

    assert torch.equal(flatten_weights(scheduled.model), flatten_weights(branch.model))
    logged = [{key: line.pop(key) for key in list(line) if key.startswith("schedule/")} for line in lines]
    assert logged[1] == {f"schedule/{k}": v for k, v in (VALUES | {"reward_weights/cosine_reward": 3}).items()}
    assert (logged[0]["schedule/beta"], logged[0]["schedule/max_completion_length"]) == (0, 12)
    assert drop_time_metrics(lines[1:]) == drop_time_metrics([expected])
    assert expected["kl"] > 0
    assert expected["clip_ratio/region_mean"] > 0
    assert expected["sampling/sampling_logp_difference/mean"] < 1e-5
    assert read_directory_contents(tmp_path / "a") == parent_contents
    assert (scheduled.args.temperature, RunDirectory(tmp_path / "a").read_args()["temperature"]) == (1, 1)


def test_evaluation_uses_the_configured_values(model_path, tmp_path):
    settings = {"learning_rate": 0, "eval_strategy": "steps", "schedule": build_schedule(1)}
    settings["trainer_arguments"] = {"eval_dataset": Dataset.from_dict({"prompt": ["1+1=", "ab"], "answer": ["2"] * 2})}
    _, (before, step, after) = run_trainer("gspo", model_path(), tmp_path, get_cosine_reward(12), **settings)
    assert step["completions/mean_length"] <= 5 < before["eval_completions/mean_length"]
    assert drop_time_metrics([after]) == drop_time_metrics([before | {"step": 1}])


@pytest.mark.parametrize("algo", ["ppo", *mark_slow("grpo")])
def test_a_branch_uses_its_own_settings_and_records_its_parent(algo, model_path, tmp_path):
    job, settings = (algo, model_path()), {"save_strategy": "steps", "max_completion_length": 3, "updates_per_step": 1}
    run_trainer(*job, tmp_path / "parent", **settings)
    other_rows = Dataset.from_dict({"prompt": ["aa=", "bb=", "cc="], "answer": ["1", "2", "3"]})
    held_out = Dataset.from_list([*build_tiny_dataset(3), {"prompt": "dd=", "answer": "4"}])
    settings |= {"learning_rate": 2e-3, "adam_beta1": 0.5, "weight_decay": 0.25, "max_steps": 3, "save_steps": 2}
    settings |= {"eval_strategy": "steps", "eval_steps": 2, "resume_from_checkpoint": f"{tmp_path}/parent/checkpoint-1"}
    settings["trainer_arguments"] = {"train_dataset": other_rows, "eval_dataset": held_out}
    trainer, lines = run_trainer(*job, tmp_path / "branch", **settings)

    assert [line["learning_rate"] for line in lines if "loss" in line] == [2e-3, 2e-3]
    group = trainer.optimizer.param_groups[0]
    assert (group["betas"][0], group["weight_decay"]) == (0.5, 0.25)
    assert [second.optimizer.param_groups[0]["lr"] for second in trainer.second_models] == [2e-2] * (algo == "ppo")
    evaluations = [(line["step"], line["eval_problems"]) for line in lines if "eval_problems" in line]
    assert evaluations == [(1, 1), (2, 1), (3, 1)]  # the parent trained on the other three problems
    parent = RunDirectory(tmp_path / "branch").read_config()["resolved"]["parent"]
    assert (parent["run_id"], parent["step"]) == (RunDirectory(tmp_path / "parent").read_config()["run_id"], 1)
    assert {"learning_rate": 1e-2, "adam_beta1": 0.9}.items() <= parent["settings"].items()
    assert parent["seconds"] == RunDirectory(tmp_path / "parent").read_metrics()[0]["step_time"]
    with pytest.raises(InputError, match="must keep its model, adapter and type of optimizer, but optim was"):
        run_trainer(*job, tmp_path / "other", optim="sgd", **settings)


def load_tiny_model(path, scale=1):
    model = AutoModelForCausalLM.from_pretrained(path)
    model.model.norm.weight.data *= scale
    return model


@pytest.mark.parametrize("scale", [1, *mark_slow(2)])
def test_a_branch_or_resume_rejects_a_model_that_would_give_another_reference(scale, model_path, tmp_path):
    model, settings = load_tiny_model(model_path(), scale), {"save_strategy": "steps", "max_completion_length": 3}
    _, lines = run_trainer("grpo", model, tmp_path / "run", max_steps=2, save_steps=1, **settings)
    settings |= {"max_steps": 3, "save_steps": 1}
    branch = settings | {"resume_from_checkpoint": str(tmp_path / "run/checkpoint-1")}
    jobs = [(model, "branch", branch), (model, "run", settings | {"resume_from_checkpoint": True})]
    for wrong_model, name, job_settings in jobs + [(model_path(), "branch", branch)] * (scale != 1):
        with pytest.raises(InputError, match="the reference model is a copy of them"):
            run_trainer("grpo", wrong_model, tmp_path / name, **job_settings)
    initial_model = load_tiny_model(model_path()) if scale == 1 else str(tmp_path / "run" / SNAPSHOT_DIRECTORY)
    _, branch_lines = run_trainer("grpo", initial_model, tmp_path / "branch", **branch | {"max_steps": 2})
    assert branch_lines[0]["kl"] == lines[1]["kl"] > 0


def test_a_copied_checkpoint_starts_a_branch_with_its_own_settings(model_path, tmp_path, caplog):
    job, settings = ("dr_grpo", model_path()), {"max_completion_length": 3}
    run_trainer(*job, tmp_path / "parent", save_strategy="steps", **settings)
    checkpoint = shutil.copytree(tmp_path / "parent/checkpoint-1", tmp_path / "copy/checkpoint-1")
    settings |= {"learning_rate": 1e-3, "resume_from_checkpoint": str(checkpoint)}
    # The last run starts from the copy again, when its directory has a config.yaml.
    for name, max_steps in (("branch", 2), ("copy", 2), ("copy", 3)):
        _, lines = run_trainer(*job, tmp_path / name, max_steps=max_steps, **settings)
        assert [line["learning_rate"] for line in lines] == [1e-3] * (max_steps - 1)
        assert read_run(RunDirectory(tmp_path / name), None).settings["branch"] == "settings=unknown until step 1"
        settings["resume_from_checkpoint"] = str(checkpoint) if name == "branch" else True
    assert "cannot be excluded" not in caplog.text


def test_a_branch_needs_a_step_to_train_and_keeps_its_baseline_after_a_failure(model_path, tmp_path):
    job, settings = ("dr_grpo", model_path()), {"max_completion_length": 3}
    run_trainer(*job, tmp_path / "parent", save_strategy="steps", **settings)
    settings["resume_from_checkpoint"] = str(tmp_path / "parent/checkpoint-1")
    with pytest.raises(InputError, match=r"completed 1 steps already, and num_train_epochs=1\.0 ends at step 1"):
        run_trainer(*job, tmp_path / "branch", max_steps=-1, num_train_epochs=1.0, prompts_per_step=12, **settings)

    held_out = Dataset.from_dict({"prompt": ["dd="], "answer": ["4"]})
    settings |= {"max_steps": 2, "eval_strategy": "steps", "trainer_arguments": {"eval_dataset": held_out}}
    with pytest.raises(Exception, match="division by zero"):
        run_trainer(*job, tmp_path / "branch", lambda **kwargs: 1 / 0, **settings)
    _, lines = run_trainer(*job, tmp_path / "branch", **settings)
    assert [line["step"] for line in lines if "eval_problems" in line] == [1, 2]


def test_a_branch_records_the_task_settings_and_the_fields_of_its_parents_algorithm(run, tiny_job):
    job = [*tiny_job, "data=testbed", "reward=[accuracy,repetition]", "eval_every=0"]
    run(*job, "steps=1", "algo=dapo", "algo.max_rounds=1", "algo.updates_per_step=1", "output_dir=parent")
    job += ["reward.repetition.ngram_size=2", "prompt=none", "trainer.resume_from_checkpoint=parent/checkpoint-1"]
    run(*job, "algo=dr_grpo", "output_dir=branch")
    settings = RunDirectory("branch").read_config()["resolved"]["parent"]["settings"]
    assert {"class": "DAPOTrainer", "max_rounds": 1, "reward.repetition.ngram_size": 3}.items() <= settings.items()
    assert "boxed" in settings["prompt.system"]


def test_a_value_that_no_step_uses_is_reported():
    schedule = {"beta": [[1, 0]], "temperature": [[1, 0.5]], "epsilon": [[5, 0.1]], "reward_weights": {"f": [[6, 0]]}}
    assert GRPOConfig(use_cpu=True, max_steps=5, beta=0.1, temperature=2, epsilon=0.3, schedule=schedule).notes == [
        "schedule.reward_weights.f has no effect, because it starts at step 6 of a run of 5 steps.",
        "beta=0.1 has no effect, because schedule.beta sets it in every step.",
    ]
    assert GRPOConfig(use_cpu=True, schedule=schedule).notes == []


def test_the_weight_of_one_source_follows_the_shared_schedule_until_its_own_starts(model_path, tmp_path):
    schedule = {"reward_weights": {"mixed_reward": [(1, 2)], "mixed_reward/a": [(2, 3)]}}
    mixture = {"train_dataset": dict.fromkeys("ab", build_tiny_dataset())}
    trainer = make_trainer(
        "dr_grpo", model_path(), tmp_path, dict.fromkeys("ab", mixed_reward), mixture, schedule=schedule
    )
    for step, expected in ((1, [2, 2]), (2, [3, 2])):
        with trainer.setting_scheduler.apply_values(step):
            assert trainer.reward_weights.tolist() == expected


@pytest.mark.slow
def test_the_command_schedules_resumes_and_branches(run, tiny_job, odd_reward):
    job = [*tiny_job, "data=arithmetic", odd_reward, "schedule.beta=[[1,0],[3,0.1]]", "algo.beta=0", "eval_every=0"]
    job += ["schedule.reward_weights.accuracy_reward=[[2,2]]", "trainer.save_total_limit=null"]
    run(*job, "steps=4", "output_dir=full")
    run(*job, "output_dir=run")
    run(*job, "steps=4", "output_dir=run", "trainer.resume_from_checkpoint=true")
    lines = RunDirectory("run").read_metrics()
    assert [line["schedule/beta"] for line in lines] == [0, 0.05, 0.1, 0.1]
    assert drop_time_metrics(lines) == drop_time_metrics(RunDirectory("full").read_metrics())
    with pytest.raises(SystemExit, match=r"settings: schedule.temperature was None and is now \[\[1, 0.5\]\]"):
        run(*job, "steps=4", "output_dir=run", "schedule.temperature=[[1,0.5]]")
    with pytest.raises(SystemExit, match="Did you mean 'accuracy_reward'"):
        run(*job, "output_dir=other", "schedule.reward_weights.accuracy=[[1,1]]")

    branch = [*job, "output_dir=branch", "trainer.resume_from_checkpoint=run/checkpoint-2"]
    with pytest.raises(SystemExit, match="has no second model"):
        run(*branch, "steps=3", "algo=ppo")
    run(*branch, "steps=3", "algo=dr_grpo")
    run(*branch, "steps=4", "algo=dr_grpo", "trainer.resume_from_checkpoint=true")
    parent = RunDirectory("branch").read_config()["resolved"]["parent"]
    assert (parent["checkpoint"], parent["settings"]["class"]) == (
        str(Path("run/checkpoint-2").resolve()),
        "GRPOTrainer",
    )


def test_values_are_linear_between_points_and_unset_before_the_first():
    points = {"beta": [[2, 1.0], [4, 0.0], [5, 3.0]]}
    assert [interpolate_points(points, step).get("beta") for step in range(1, 7)] == [None, 1, 0.5, 0, 3, 3]


@pytest.mark.parametrize(
    ("algo", "schedule", "message"),
    [
        ("grpo", {"top_p": [[1, 0.5]]}, "schedule.top_p is not supported. The keys of a schedule are beta, "),
        ("grpo", {"beta": 0.1}, r"schedule.beta=0.1 is invalid: give a list of \[step, value\] pairs"),
        ("grpo", {"beta": [[2, 0], [2, 1]]}, "its steps must increase"),
        ("grpo", {"beta": [[0.5, 0]]}, "schedule.beta's step=0.5 is invalid"),
        ("grpo", {"temperature": [[1, 0]]}, "schedule.temperature=0 is invalid"),
        ("grpo", {"max_completion_length": [[1, 600]]}, "above max_completion_length=512. Raise that to 600"),
        ("grpo", {"reward_weights": [[1, 2]]}, "must map each name"),
        ("gpg", {"epsilon": [[1, 0.1]]}, "GPG has no ratio to clip"),
        ("cispo", {"epsilon_high": [[1, 0.5]]}, "schedule.epsilon_high=0.5 is invalid"),
    ],
)
def test_an_invalid_schedule_is_rejected(algo, schedule, message):
    with pytest.raises(InputError, match=message):
        TRAINERS[algo].config_class(use_cpu=True, schedule=schedule)


def test_a_schedule_that_would_be_ignored_is_rejected_before_a_model_loads(tmp_path):
    job = ("grpo", "no/such-model", tmp_path)
    with pytest.raises(InputError, match="Did you mean 'mixed_reward'"):
        make_trainer(*job, schedule={"reward_weights": {"mixed": [(1, 0)]}})
    with pytest.raises(InputError, match=r"schedule\.temperature has no effect on a rollout_func"):
        make_trainer(*job, trainer_arguments={"rollout_func": print}, schedule={"temperature": [(1, 2)]})


def test_vllms_logprobs_mode_suits_every_scheduled_temperature():
    assert get_logprobs_mode(Sampling(1, 1, ()), 1.0, 0.7) == "processed_logprobs"
    with pytest.raises(InputError, match="Use a temperature of 1"):
        GRPOConfig(use_cpu=True, use_vllm=True, top_k=5, schedule={"temperature": [(5, 0.7)]})


def test_a_run_of_an_earlier_version_resumes_only_without_the_new_settings():
    saved_config = {"resolved": {"args": {"beta": 0}}}
    unchanged = {"resolved": {"args": {"beta": 0, "schedule": None, "retire_pass_rate": None}}}
    assert validate_setting_changes(saved_config, unchanged, "run", compare_inputs=True) == []
    for args in ({"schedule": {"beta": [[1, 1]]}}, {"retire_pass_rate": 0.9}):
        with pytest.raises(InputError, match="was None and is now"):
            validate_setting_changes(saved_config, {"resolved": {"args": args}}, "run", compare_inputs=True)


def test_schedules_and_branches_form_their_own_arms(tmp_path):
    def write_branch(name, seed, **parent):
        write_run(tmp_path / name, seed=seed, schedule=None)
        directory = RunDirectory(tmp_path / name)
        config = directory.read_config()
        config["resolved"]["parent"] = {"run_id": name, "checkpoint": name, "step": 2} | parent
        directory.initialize_run(config, step=4, evaluates=False)

    write_run(tmp_path / "plain_old", seed=0)
    write_run(tmp_path / "plain_new", seed=1, schedule=None)
    write_branch("plain_continued", 2, settings={})
    for seed in (3, 4):
        write_run(tmp_path / f"scheduled_{seed}", seed=seed, schedule={"beta": [[1, 0]]})
        write_branch(f"branch_{seed}", seed + 2, settings={"beta": 1} | ({"seed": 0} if seed == 3 else {}))
    write_branch("later_branch", 7, settings={"beta": 1}, step=3)
    groups = find_run_groups([read_run(directory, None) for directory in find_runs(tmp_path)], notes=[])
    assert sorted(sorted(run.seed[0] for run in group.runs) for group in groups) == [[0, 1, 2], [3, 4], [5, 6], [7]]
