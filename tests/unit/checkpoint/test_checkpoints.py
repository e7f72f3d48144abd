"""Tests of checkpoint retention, resuming, and the failures that stop a run."""

import json
import math
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from datasets import Dataset

from grpo_ext.checkpoint.retention import RetentionPolicy
from grpo_ext.runs.directory import RunDirectory
from grpo_ext.runs.evaluations import read_results, write_evaluation
from grpo_ext.validation import InputError, TrainingStoppedError
from helpers.checkpoints import (
    EVERY_STEP,
    StepActionCallback,
    list_checkpoint_steps,
    raise_keyboard_interrupt,
    read_directory_contents,
    train_until_interrupt,
)
from helpers.tiny import (
    build_tiny_dataset,
    drop_time_metrics,
    flatten_weights,
    make_lora_settings,
    make_trainer,
    mixed_reward,
    read_jsonl,
    run_trainer,
)


def test_the_last_two_and_the_best_are_kept_even_if_no_save_was_due(model_path, tmp_path):
    def accuracy_reward(trainer_state, completions, **kwargs):
        return [float(trainer_state.global_step == 3)] * len(completions)

    settings = {"max_steps": 10, "save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
    held_out = {"eval_dataset": build_tiny_dataset(2)}
    run_trainer("grpo", model_path(), tmp_path, [mixed_reward, accuracy_reward], trainer_arguments=held_out, **settings)
    assert list_checkpoint_steps(tmp_path) == [3, 8, 10]


@pytest.mark.parametrize(
    ("retention", "expected_steps"),
    [((2,), {1, 3}), ((1, "reward"), {1, 2, 4}), ((1, "eval_reward", True), {2, 3, 4}), ((None,), set())],
)
def test_retention_policy_selects_the_prunable_steps(retention, expected_steps, tmp_path):
    directory = RunDirectory(tmp_path)
    for step, accuracy, reward in [(0, 1.0, 9), (1, 0.1, 1), (2, 0.5, 2), (3, 0.5, 3), (4, None, None)]:
        directory.add_metrics({"step": step, "eval_accuracy": accuracy, "eval_reward": reward})
    assert RetentionPolicy(directory, *retention).find_prunable_steps({1, 2, 3, 4, 5}) == expected_steps


def test_a_run_without_a_checkpoint_limit_keeps_every_checkpoint_across_resumes(model_path, tmp_path):
    settings = EVERY_STEP | {"max_steps": 6, "save_total_limit": None}
    train_until_interrupt("gpg", model_path(), tmp_path, 3, **settings)
    del settings["save_total_limit"]
    train_until_interrupt("gpg", model_path(), tmp_path, 5, **settings)
    run_trainer("gpg", model_path(), tmp_path, **settings)
    assert list_checkpoint_steps(tmp_path) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("step", [1, 3])  # before and after the first checkpoint
def test_changed_settings_are_rejected_by_name_without_modifying_the_run(step, model_path, tmp_path, capsys):
    settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "chat_template_kwargs": {"a": 1}}
    train_until_interrupt("gpg", model_path(), tmp_path, step, **settings)
    before, other_data = read_directory_contents(tmp_path), {"train_dataset": build_tiny_dataset(11)}
    for model, change, message in [
        ("llama", {"temperature": 0.5}, "temperature was 1.0 and is now 0.5"),
        ("llama", {"chat_template_kwargs": {"a": 1, "b": 2}}, "chat_template_kwargs.b was None and is now 2"),
        ("llama", {"trainer_arguments": other_data}, "the problems are not the same"),
        ("qwen2", {}, "model was .*llama"),
    ]:
        with pytest.raises(InputError, match=message):
            run_trainer("gpg", model_path(model), tmp_path, **settings | change)
    assert read_directory_contents(tmp_path) == before
    _, lines = run_trainer("gpg", model_path(), tmp_path, token_budget=50, **settings)
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    assert ("checkpoint-2; token_budget was None and is now 50" in capsys.readouterr().out) == (step == 3)
    with pytest.raises(InputError, match="holds this run, finished"):
        run_trainer("gpg", model_path(), tmp_path, **settings)


def test_a_changed_adapter_or_held_out_set_is_rejected(model_path, tmp_path):
    def make_settings(alpha, row_count):
        arguments = make_lora_settings(lora_alpha=alpha)["trainer_arguments"] | {
            "eval_dataset": build_tiny_dataset(row_count)
        }
        return EVERY_STEP | {"max_steps": 2, "trainer_arguments": arguments}

    train_until_interrupt("gpg", model_path(), tmp_path, 1, **make_settings(8, 4))
    with pytest.raises(InputError, match=r"lora_alpha was 8 and is now 64; the held-out problems are not the same"):
        run_trainer("gpg", model_path(), tmp_path, **make_settings(64, 5))
    assert len(run_trainer("gpg", model_path(), tmp_path, **make_settings(8, 4))[1]) == 2


def test_a_trainer_with_updated_weights_cannot_restart_without_a_checkpoint(model_path, tmp_path):
    trainer = make_trainer("gpg", model_path(), tmp_path, max_steps=4)
    trainer.add_callback(StepActionCallback(2, raise_keyboard_interrupt))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    with pytest.raises(InputError, match="make a new trainer"):
        trainer.train()


def test_pruning_a_symlinked_checkpoint_removes_only_the_link(model_path, tmp_path):
    settings = EVERY_STEP | {"max_steps": 4}
    train_until_interrupt("gpg", model_path(), tmp_path / "run", 2, **settings)
    (tmp_path / "run" / "checkpoint-1").rename(tmp_path / "moved")
    (tmp_path / "run" / "checkpoint-1").symlink_to(tmp_path / "moved")
    run_trainer("gpg", model_path(), tmp_path / "run", **settings)
    assert list_checkpoint_steps(tmp_path / "run") == [3, 4]
    assert (tmp_path / "moved" / "model.safetensors").exists()


def test_a_run_with_a_corrected_dataset_resumes_on_request(model_path, tmp_path):
    train_until_interrupt("gpg", model_path(), tmp_path, 1, max_steps=2, **EVERY_STEP)
    corrected = {"train_dataset": Dataset.from_dict(build_tiny_dataset()[:] | {"answer": ["0"] * 12})}
    settings = EVERY_STEP | {"max_steps": 2, "trainer_arguments": corrected, "resume_from_checkpoint": True}
    assert len(run_trainer("gpg", model_path(), tmp_path, **settings)[1]) == 2


@pytest.mark.parametrize("settings", [{"sync_ref_model": True, "ref_model_sync_steps": 1}, {"optim": "adamw_8bit"}])
def test_a_synced_reference_model_and_an_8_bit_optimizer_resume_exactly(settings, model_path, tmp_path):
    pytest.importorskip("bitsandbytes")
    settings = settings | EVERY_STEP | {"max_steps": 4}
    uninterrupted, expected = run_trainer("grpo", model_path(), tmp_path / "a", **settings)
    train_until_interrupt("grpo", model_path(), tmp_path / "b", 2, **settings)
    resumed, lines = run_trainer("grpo", model_path(), tmp_path / "b", **settings)
    assert torch.equal(flatten_weights(resumed.model), flatten_weights(uninterrupted.model))
    assert drop_time_metrics(lines) == drop_time_metrics(expected)


@contextmanager
def limit_file_size():
    """Yield a function that sets a maximum file size. Larger writes then fail in the kernel, as on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "critic.pt"])
def test_a_partial_save_leaves_the_previous_checkpoint_intact(name, model_path, tmp_path, capsys):
    settings = EVERY_STEP | {"max_steps": 4, "save_total_limit": 1}
    uninterrupted, _ = run_trainer("ppo", model_path(), tmp_path / "a", **settings)
    trainer = make_trainer("ppo", model_path(), tmp_path / "b", **settings)
    with (
        limit_file_size() as set_limit,
        pytest.raises(TrainingStoppedError, match="checkpoint-3 could not be written") as raised,
    ):
        trainer.add_callback(
            StepActionCallback(2, lambda: set_limit((tmp_path / "b" / "checkpoint-2" / name).stat().st_size - 1000))
        )
        trainer.train()
    assert raised.value.__notes__ == [f"The last good checkpoint is {tmp_path / 'b' / 'checkpoint-2'}."]
    assert {path.name for path in (tmp_path / "b").iterdir() if path.is_dir()} == {"checkpoint-2", "rollouts"}
    assert torch.equal(
        flatten_weights(run_trainer("ppo", model_path(), tmp_path / "b", **settings)[0].model),
        flatten_weights(uninterrupted.model),
    )


@pytest.mark.parametrize(
    ("step", "message"), [(None, "One save takes"), (2, "it needs .* MB. The disk has 0.0 MB free")]
)
def test_free_disk_is_checked_at_the_start_and_before_each_save(step, message, model_path, tmp_path, monkeypatch):
    def fill_disk():
        usage = shutil.disk_usage(tmp_path)._replace(free=1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)

    trainer = make_trainer("gpg", model_path(), tmp_path, max_steps=4, **EVERY_STEP)
    if step:
        trainer.add_callback(StepActionCallback(step, fill_disk))
    else:
        fill_disk()
    with pytest.raises(TrainingStoppedError, match=message):
        trainer.train()
    assert list_checkpoint_steps(tmp_path) == ([1, 2] if step else [])


@pytest.mark.parametrize("algo", ["dr_grpo", "ppo"])
@pytest.mark.parametrize(("reward", "error"), [(3e38, FloatingPointError), ("text", InputError)])
def test_a_failing_step_saves_the_previous_step(algo, reward, error, model_path, tmp_path):
    def failing_reward(trainer_state, **kwargs):
        rewards = mixed_reward(**kwargs)
        return [reward if row % 2 else 0 for row in range(len(rewards))] if trainer_state.global_step == 2 else rewards

    with pytest.raises(error) as raised:
        run_trainer(algo, model_path(), tmp_path / "a", failing_reward, max_steps=5)
    assert "checkpoint-2" in raised.value.__notes__[-1]
    run_trainer(algo, model_path(), tmp_path / "b", max_steps=2, **EVERY_STEP)
    actual, expected = (tmp_path / name / "checkpoint-2" for name in "ab")
    assert (actual / "model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()
    states = [json.loads((checkpoint / "trainer_state.json").read_text()) for checkpoint in (actual, expected)]
    assert states[0]["stateful_callbacks"]["RunCounters"] == states[1]["stateful_callbacks"]["RunCounters"]


def test_diverged_weights_are_not_saved_as_the_last_good_checkpoint(model_path, tmp_path):
    trainer = make_trainer("gpg", model_path(), tmp_path, max_steps=5, save_strategy="steps", save_steps=2)
    trainer.add_callback(StepActionCallback(3, lambda: trainer.model.lm_head.weight.data.fill_(torch.nan)))
    with pytest.raises(FloatingPointError, match="diverged") as raised:
        trainer.train()
    assert list_checkpoint_steps(tmp_path) == [2]
    assert "checkpoint-2" in raised.value.__notes__[-1]


@pytest.mark.parametrize("algo", ["grpo", "dapo", "ppo", "prime", "reinforce_pp"])
def test_consecutive_steps_without_signal_stop_the_run(algo, model_path, tmp_path):
    def accuracy_reward(trainer_state, completions, **kwargs):
        return [float(row % 2 == 0 and trainer_state.global_step in (0, 3)) for row in range(len(completions))]

    settings = {"max_steps": 9, "max_completion_length": 2, "learning_rate": 1e-4}
    with pytest.raises(
        TrainingStoppedError, match=r"last 3 steps had nothing to learn from.* raise max_completion_length"
    ):
        run_trainer(algo, model_path(), tmp_path, accuracy_reward, max_steps_without_signal=3, **settings)
    assert list_checkpoint_steps(tmp_path) == [7]
    run_trainer(algo, model_path(), tmp_path, accuracy_reward, max_steps_without_signal=0, **settings)
    assert [line["step"] for line in read_jsonl(tmp_path / "metrics.jsonl")] == list(range(1, 10))


def remove_optional_files(directory):
    """Reduce the run in `directory` to the files that format version 1 requires."""
    for path in [*directory.glob("run_status.json"), *directory.glob("*/checksums.json")]:
        path.unlink()


@pytest.mark.parametrize(
    ("deleted", "has_status"), [("checkpoint-*", True), ("checkpoint-*", False), ("checkpoint-2", True)]
)
def test_a_finished_run_without_its_weights_is_not_trained_again(deleted, has_status, model_path, tmp_path):
    settings = EVERY_STEP | {"max_steps": 2}
    run_trainer("gpg", model_path(), tmp_path, **settings)
    if not has_status:
        remove_optional_files(tmp_path)
    for path in [tmp_path / "model", *tmp_path.glob(deleted)]:
        shutil.rmtree(path)
    metrics = (tmp_path / "metrics.jsonl").read_bytes()
    trainer = make_trainer("gpg", model_path(), tmp_path, **settings)
    for resume in (None, True):
        with pytest.raises(InputError, match=r"finished, and stays as it is\. Its model has been deleted"):
            trainer.train(resume)
    assert (tmp_path / "metrics.jsonl").read_bytes() == metrics


def test_evaluations_of_steps_that_are_trained_again_are_superseded(model_path, tmp_path):
    settings = EVERY_STEP | {"max_steps": 3}
    train_until_interrupt("gpg", model_path(), tmp_path, 2, **settings)
    for step in (0, 1, 2):
        write_evaluation(tmp_path / "evaluations" / f"task-step{step}", {"step": step, "time": step, "scores": {}}, [])
    shutil.rmtree(tmp_path / "checkpoint-2")
    train_until_interrupt("gpg", model_path(), tmp_path, 2, **settings)
    assert [result["step"] for result in read_results(tmp_path / "evaluations")] == [0, 1]
    assert (tmp_path / "evaluations" / "superseded" / "task-step2" / "result.json").exists()


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def zero_middle_bytes(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 4096] = bytes(4096)
    path.write_bytes(content)


@pytest.fixture(scope="module")
def stopped_ppo_run(model_path, tmp_path_factory):
    """Return the directory of a three-step run interrupted after two steps, and the uninterrupted run's weights."""
    root = tmp_path_factory.mktemp("stopped")
    train_until_interrupt("ppo", model_path(), root / "stopped", 2, max_steps=3, **EVERY_STEP)
    return root / "stopped", flatten_weights(run_trainer("ppo", model_path(), root / "full", max_steps=3)[0].model)


@pytest.mark.parametrize(
    ("name", "corrupt_file", "has_checksums"),
    [
        ("model.safetensors", zero_middle_bytes, True),
        ("critic.pt", Path.unlink, True),
        ("model.safetensors", truncate_file, False),
        ("optimizer.pt", zero_middle_bytes, False),
        ("trainer_state.json", truncate_file, False),
    ],
)
def test_a_corrupt_checkpoint_is_reported_and_the_previous_one_is_resumed(
    name, corrupt_file, has_checksums, stopped_ppo_run, model_path, tmp_path, capsys
):
    shutil.copytree(stopped_ppo_run[0], tmp_path, dirs_exist_ok=True)
    if not has_checksums:
        remove_optional_files(tmp_path)
    corrupt_file(tmp_path / "checkpoint-2" / name)
    trainer, _ = run_trainer("ppo", model_path(), tmp_path, max_steps=3, **EVERY_STEP)
    output = capsys.readouterr()
    assert f"{tmp_path / 'checkpoint-2' / name} is " in output.err
    assert f"resuming from {tmp_path / 'checkpoint-1'}" in output.out
    assert torch.equal(flatten_weights(trainer.model), stopped_ppo_run[1])
    assert (tmp_path / "checkpoint-2.damaged").is_dir()


def test_a_run_with_no_intact_checkpoint_is_rejected_and_unchanged(stopped_ppo_run, model_path, tmp_path):
    shutil.copytree(stopped_ppo_run[0], tmp_path, dirs_exist_ok=True)
    for path in tmp_path.glob("*/optimizer.pt"):
        truncate_file(path)
    before, trainer = (
        read_directory_contents(tmp_path),
        make_trainer("ppo", model_path(), tmp_path, max_steps=3, **EVERY_STEP),
    )
    for resume in (None, True, str(tmp_path / "checkpoint-2")):
        with pytest.raises(InputError, match=r"checkpoint-2/optimizer\.pt is damaged"):
            trainer.train(resume)
    assert read_directory_contents(tmp_path) == before


def test_an_extended_run_follows_the_longer_schedule_from_its_first_step(model_path, tmp_path):
    settings = EVERY_STEP | {"lr_scheduler_type": "cosine", "learning_rate": 0.01}
    run_trainer("gpg", model_path(), tmp_path, max_steps=2, **settings)
    _, lines = run_trainer("gpg", model_path(), tmp_path, max_steps=4, resume_from_checkpoint=True, **settings)
    expected = [0.005 * (1 + math.cos(math.pi * step / 4)) for step in (2, 3)]
    assert [line["learning_rate"] for line in lines[2:]] == pytest.approx(expected)
