"""`hydra/launcher=parallel`: its slots, results, failures and signals."""

import os
import signal
import subprocess
import sys
import time

import pytest

from grpo_ext.launch.parallel import Slot, plan_slots
from grpo_ext.runs.directory import RunDirectory
from helpers.checkpoints import list_checkpoint_steps

needs_two_cores = pytest.mark.skipif(os.process_cpu_count() < 2, reason="two jobs need two cores")

REWARD_SOURCE = """
import os, pathlib, time, torch

def parity_reward(completion_ids, trainer_state, **kwargs):
    assert torch.get_num_threads() == 1
    if pathlib.Path("inject_delay").exists() and trainer_state.global_step == 1:
        pathlib.Path(f"waiting-{os.getpid()}").touch()
        while pathlib.Path("inject_delay").exists():
            time.sleep(0.05)
    return [sum(ids) % 2 for ids in completion_ids]
"""


@pytest.fixture
def sweep_arguments(tiny_job, tmp_path):
    (tmp_path / "parity.py").write_text(REWARD_SOURCE)
    reward = "reward.accuracy.function=parity.py:parity_reward"
    return ["-m", "hydra/launcher=parallel", *tiny_job, "data=testbed", reward]


def read_weights(sweep):
    return {path.parts[-3]: path.read_bytes() for path in sweep.glob("*/model/model.safetensors")}


@pytest.mark.parametrize(
    ("gpus", "cores_per_job", "expected"),
    [
        ([], None, [Slot(None, 1)] * 5),
        ([], 2, [Slot(None, 2)] * 2),
        ([], 8, [Slot(None, 8)]),
        (["3", "6"], None, [Slot("3", 2), Slot("6", 2)]),
        (["3", "6"], 4, [Slot("3", 4), Slot("6", 4)]),
    ],
)
def test_each_gpu_or_group_of_cores_is_a_slot(gpus, cores_per_job, expected):
    assert plan_slots(gpus, 5, cores_per_job) == expected


def test_an_invalid_launcher_setting_is_rejected(run, sweep_arguments):
    with pytest.raises(SystemExit, match=r"hydra\.launcher\.max_jobs=0"):
        run(*sweep_arguments, "hydra.launcher.max_jobs=0")
    with pytest.raises(SystemExit, match="jobs would sample from each other's weights"):
        run(*sweep_arguments, "rollout=vllm_server")


@pytest.mark.slow
@needs_two_cores
def test_results_do_not_depend_on_the_number_of_jobs_and_a_failure_ends_only_its_job(run, sweep_arguments, tmp_path):
    for max_jobs in (1, 2):
        overrides = [f"hydra.launcher.max_jobs={max_jobs}", "learning_rate=[1e-3,1e-2]", "seed=0,-1,1"]
        with pytest.raises(SystemExit, match=r"(?s)1 of 3 jobs.*job 1: seed"):
            run(*sweep_arguments, *overrides, f"output_dir=sweep{max_jobs}")
    assert len(set(read_weights(tmp_path / "sweep1").values())) == 2
    assert read_weights(tmp_path / "sweep1") == read_weights(tmp_path / "sweep2")
    assert "run directory" in (tmp_path / "sweep2" / "logs" / "2.log").read_text()
    assert "2 runs in 1 arm" in (tmp_path / "sweep2" / "report.html").read_text()


@pytest.mark.slow
@needs_two_cores
def test_a_signal_saves_every_running_job_and_a_rerun_completes_the_sweep(run, sweep_arguments, tmp_path):
    arguments = [*sweep_arguments, "hydra.launcher.max_jobs=2", "eval_every=0", "seed=0,1,2", "output_dir=sweep"]
    (tmp_path / "inject_delay").touch()
    process = subprocess.Popen([sys.executable, "-m", "grpo_ext.train", *arguments], cwd=tmp_path)
    while len(list(tmp_path.glob("waiting-*"))) < 2 and process.poll() is None:
        time.sleep(0.05)
    process.terminate()
    time.sleep(2)
    (tmp_path / "inject_delay").unlink()
    assert process.wait(120) == 128 + signal.SIGTERM
    assert [list_checkpoint_steps(tmp_path / "sweep" / name) for name in "01"] == [[1], [1]]
    assert not RunDirectory(tmp_path / "sweep" / "2").has_run()
    run(*arguments)
    assert len(read_weights(tmp_path / "sweep")) == 3
