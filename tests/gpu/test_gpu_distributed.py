"""FSDP2, ZeRO-2 and ZeRO-3 on one GPU, against `distributed=none`. Run as a script, this file is the one rank."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from grpo_ext.processes import leave_process_group
from helpers.processes import wait_for_process
from helpers.sharded_jobs import load_checkpoint_vectors, run_job
from helpers.tiny import compute_relative_error, read_jsonl

pytestmark = pytest.mark.gpu

FP32_JOBS, BF16_JOBS = ["grpo+qwen2", "ppo"], ["grpo+qwen2", "prime+lora"]
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def run_sharded_jobs(model_directory, output_directory, distributed):
    for precision, jobs in (("fp32", FP32_JOBS), ("bf16", BF16_JOBS)):
        for job in jobs:
            print(f"Running {job} in {precision}", flush=True)
            settings = {"use_cpu": False, "bf16": precision == "bf16", "distributed": distributed}
            run_job(job, model_directory, Path(output_directory, precision, job), **settings)


@pytest.mark.parametrize("distributed", ["fsdp", "zero2", "zero3"])
def test_one_sharded_rank_matches_an_unsharded_run(distributed, model_path, tmp_path):
    if distributed != "fsdp":
        pytest.importorskip("deepspeed")
    [model_directory] = {Path(model_path(architecture)).parent for architecture in ("llama", "qwen2")}
    # A process group, and DeepSpeed's patches to PyTorch, would outlive the test in this process.
    python_path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    process = subprocess.Popen(
        [sys.executable, __file__, model_directory, tmp_path, distributed],
        env=os.environ | LOOPBACK | {"PYTHONPATH": python_path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        for job in FP32_JOBS:
            run_job(job, model_directory, tmp_path / "unsharded" / job, use_cpu=False)
    finally:
        status, output = wait_for_process(process, timeout=180)
    assert status == 0, output[-8000:]

    errors = {}
    for job in FP32_JOBS:
        expected, previous = (
            load_checkpoint_vectors(tmp_path / "unsharded" / job / f"checkpoint-{step}") for step in (3, 2)
        )
        actual = load_checkpoint_vectors(tmp_path / "fp32" / job / "checkpoint-3")
        assert actual.keys() == expected.keys()
        for name in expected:
            start = previous[name].cpu() if name in previous else 0
            errors[job, name] = compute_relative_error(actual[name].cpu() - start, expected[name].cpu() - start)
    assert all(error < 2e-3 for error in errors.values()), f"relative errors of the last step's changes: {errors}"

    for job in BF16_JOBS:
        lines = [line for line in read_jsonl(tmp_path / "bf16" / job / "metrics.jsonl") if "loss" in line]
        gaps = [line.get("sampling/sampling_logp_difference/mean", 0) for line in lines]
        norms = [line["grad_norm"] for line in lines]
        assert len(lines) == 3 and 0 < max(gaps) < 0.03 and max(norms) > 0, f"{job}: {gaps=}, {norms=}"


if __name__ == "__main__":
    run_sharded_jobs(*sys.argv[1:])
    leave_process_group()
