"""Runs that are killed, are stopped by a signal, or lose one of their processes."""

import os
import random
import signal
import time

import psutil
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from grpo_ext.runs.directory import RunDirectory
from grpo_ext.validation import InputError
from helpers.processes import get_fork_context, mark_slow, start_torchrun, wait_for_process
from helpers.tiny import build_tiny_dataset, drop_time_metrics, make_trainer, mixed_reward, read_jsonl

SETTINGS = {"max_steps": 8, "max_completion_length": 5}
SETTINGS |= {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 3}
MIN_KILL_COUNT = int(os.environ.get("GRPO_EXT_TEST_KILLS", "6"))  # for each algorithm


def noisy_reward(**kwargs):
    """Add noise from the global RNG, so that a resumed run differs unless the RNG state is restored."""
    return [reward + random.random() / 10 for reward in mixed_reward(**kwargs)]


def accuracy_reward(completion_ids, **kwargs):
    return [float(sum(ids) % 2) for ids in completion_ids]


def make_test_trainer(algo, model, directory, reward=noisy_reward, **settings):
    arguments = {"eval_dataset": build_tiny_dataset(5)}
    return make_trainer(algo, model, directory, [reward, accuracy_reward], arguments, **SETTINGS | settings)


def notify_and_train(algo, model, directory, ready):
    torch.set_num_threads(1)
    trainer = make_test_trainer(algo, model, directory)
    ready.set()
    trainer.train()


@pytest.fixture(scope="module")
def start_training():
    """Return a function that starts a training process and waits until it is ready. Forking avoids the imports."""
    context = get_fork_context()

    def start_process(algo, model, directory):
        ready = context.Event()
        process = context.Process(target=notify_and_train, args=(algo, model, directory, ready))
        process.start()
        assert ready.wait(300)
        return process

    return start_process


def assert_same_run(actual, expected):
    weights = [load_file(directory / "model" / "model.safetensors") for directory in (actual, expected)]
    assert all(torch.equal(weights[0][name], tensor) for name, tensor in weights[1].items())
    for name in ("metrics.jsonl", "completions.jsonl", "held_out_scores.jsonl"):
        assert drop_time_metrics(read_jsonl(actual / name)) == drop_time_metrics(read_jsonl(expected / name))
    assert pq.read_table(actual / "rollouts").equals(pq.read_table(expected / "rollouts"))
    assert not list(actual.glob("rollouts/.*"))
    assert "Not finished" not in (actual / "report.html").read_text()
    assert [path.name for path in actual.glob(".*")] in ([], [".lock"])


@pytest.mark.parametrize("algo", ["ppo", *mark_slow("gpg", "prime")])
def test_a_run_killed_at_random_moments_equals_an_uninterrupted_run(algo, start_training, model_path, tmp_path):
    uninterrupted = start_training(algo, model_path(), tmp_path / "uninterrupted")
    start_time = time.monotonic()
    uninterrupted.join()
    seconds, rng, kill_count, mid_save_kill_count = time.monotonic() - start_time, random.Random(0), 0, 0
    while kill_count < MIN_KILL_COUNT or not mid_save_kill_count:
        directory = tmp_path / str(kill_count)
        while not (directory / "model").exists():
            process = start_training(algo, model_path(), directory)
            process.join(rng.uniform(0, seconds * 0.7))
            if kill_count % 2:  # every second kill waits for a save to begin
                while process.is_alive() and not any(directory.glob(".*.draft/*")):
                    pass
            process.kill()
            process.join()
            assert process.exitcode in (0, -signal.SIGKILL)
            kill_count += process.exitcode != 0
            mid_save_kill_count += any(path.is_dir() for path in directory.glob(".*.draft"))
        assert_same_run(directory, tmp_path / "uninterrupted")
        kill_count += directory.name == str(kill_count)
    print(f"{algo}: {kill_count} kills, {mid_save_kill_count} during a save")


@pytest.mark.parametrize(
    ("signal_number", "error_class", "step", "phase"),
    [
        pytest.param(signal.SIGTERM, SystemExit, 2, "sampling", marks=pytest.mark.slow),
        (signal.SIGINT, KeyboardInterrupt, 4, "scoring"),
        (signal.SIGTERM, SystemExit, 3, "updating"),  # so the evaluation of step 3 is still pending
        (signal.SIGINT, KeyboardInterrupt, 8, "updating"),  # so the final evaluation and model are pending
    ],
)
def test_a_signal_saves_the_last_finished_step(signal_number, error_class, step, phase, model_path, tmp_path, capfd):
    make_test_trainer("ppo", model_path(), tmp_path / "uninterrupted", save_strategy="no").train()
    trainer, calls = make_test_trainer("ppo", model_path(), tmp_path / "run", save_strategy="no"), []

    def send_signal(*arguments, **keywords):
        if trainer.state.global_step == step - (phase == "updating"):
            calls.append(phase)
            if len(calls) == 1:
                signal.raise_signal(signal_number)

    if phase == "sampling":
        trainer.model.register_forward_hook(send_signal)
    elif phase == "scoring":
        trainer.reward_funcs[0] = lambda **kwargs: send_signal() or noisy_reward(**kwargs)
    else:
        trainer.model.lm_head.weight.register_hook(send_signal)
    original_handler = signal.getsignal(signal_number)
    with pytest.raises(error_class):
        trainer.train()

    assert signal.getsignal(signal_number) == original_handler
    assert phase == "updating" or len(calls) == 1  # the rollout was aborted
    assert [path.name for path in RunDirectory(tmp_path / "run").list_checkpoints()] == [f"checkpoint-{step}"]
    assert f"checkpoint-{step}" in capfd.readouterr().err
    assert not (tmp_path / "run" / "model").exists()
    make_test_trainer("ppo", model_path(), tmp_path / "run", save_strategy="no").train()
    assert_same_run(tmp_path / "run", tmp_path / "uninterrupted")


def test_a_directory_in_use_is_rejected(model_path, tmp_path):
    with RunDirectory(tmp_path).acquire_lock(), pytest.raises(InputError, match="Another run is using"):
        make_test_trainer("gpg", model_path(), tmp_path).train()


def launch_training(tiny_job, directory, *overrides):
    """Start the command on two processes, wait for a few steps, and return the launcher and its workers."""
    job = ["data=arithmetic", "eval_every=0", "trainer.max_steps_without_signal=0", *tiny_job, "steps=100000"]
    launcher = start_torchrun(2, "-m", "grpo_ext.train", *job, "save_every=0", *overrides, cwd=directory)
    while not any(RunDirectory(path.parent).read_last_step() > 2 for path in directory.rglob("metrics.jsonl")):
        assert launcher.poll() is None, wait_for_process(launcher)[1]
        time.sleep(0.1)
    return launcher, sorted(psutil.Process(launcher.pid).children(), key=lambda worker: worker.environ()["RANK"])


@pytest.mark.slow
def test_a_signal_to_the_launcher_saves_one_run_directory(tiny_job, tmp_path):
    launcher, _ = launch_training(tiny_job, tmp_path, "algo=ppo", "distributed=fsdp")
    launcher.terminate()
    output = wait_for_process(launcher)[1]
    [directory] = tmp_path.glob("*/*/*")
    [checkpoint] = RunDirectory(directory).list_checkpoints()
    assert checkpoint.name == f"checkpoint-{RunDirectory(directory).read_last_step()}"
    assert {"critic.pt", "optimizer.pt", "rng_state_1.pth"} < {path.name for path in checkpoint.iterdir()}
    assert output.count("Stopped by SIGTERM") == 1


@pytest.mark.slow
@pytest.mark.parametrize("action", ["kill", "suspend"])
def test_a_killed_or_suspended_process_ends_the_job(action, tiny_job, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1")
    launcher, workers = launch_training(tiny_job, tmp_path, "trainer.ddp_timeout=15")
    getattr(workers[1], action)()
    assert wait_for_process(launcher, timeout=200)[0] != 0
    assert not any(worker.is_running() for worker in workers)
    assert not list(tmp_path.rglob("model"))
