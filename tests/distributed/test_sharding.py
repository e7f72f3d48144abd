"""ZeRO-2, ZeRO-3 and FSDP2 on two CPU processes, against one process."""

import os
from pathlib import Path

import pytest

from helpers.processes import mark_slow, run_ranks
from helpers.sharded_jobs import (
    COMMON_SETTINGS,
    JOBS,
    get_architecture,
    load_checkpoint_vectors,
    run_job,
    skip_deepspeed_compilation,
)
from helpers.tiny import (
    compute_relative_error,
    drop_time_metrics,
    read_jsonl,
)

MODES = {
    "zero2": {"distributed": "zero2"},
    "zero2+offload": {"distributed": "zero2", "offload": True},
    "zero3": {"distributed": "zero3"},
    "zero3+offload": {"distributed": "zero3", "offload": True},
    "fsdp": {"distributed": "fsdp"},
}
# With AdamW's usual epsilon, a gradient that is only rounding noise changes its weight as much as any other.
COMMON_SETTINGS |= {"save_strategy": "steps", "save_steps": 2}


def list_jobs(mode):
    """Return the jobs for `mode`: by default one per kind of model, because running all of them takes minutes."""
    runs_all = os.environ.get("GRPO_EXT_TEST_ALL_SHARDED") and "offload" not in mode
    return list(JOBS) if runs_all else ["gpg", "ppo", "prime+lora"]


def run_sharded_jobs(models_directory, root, mode):
    if mode != "fsdp":
        skip_deepspeed_compilation()
    for job in list_jobs(mode):
        run_job(job, models_directory, root / job / "sharded", **MODES[mode])
        checkpoint = str(root / job / "single" / "checkpoint-2")
        run_job(job, models_directory, root / job / "resumed_sharded", resume_from_checkpoint=checkpoint, **MODES[mode])
    run_job("ppo", models_directory, root / "bf16", bf16=True, **MODES[mode])


@pytest.mark.parametrize("mode", ["fsdp", *mark_slow("zero2", "zero2+offload", "zero3", "zero3+offload")])
def test_a_sharded_run_equals_one_process_and_either_resumes_the_other(mode, model_path, tmp_path):
    models_directory = {Path(model_path(get_architecture(job))).parent for job in JOBS}.pop()
    for job in list_jobs(mode):
        run_job(job, models_directory, tmp_path / job / "single")
    run_ranks(2, run_sharded_jobs, models_directory, tmp_path, mode)

    for job in list_jobs(mode):
        directory = tmp_path / job
        run_job(
            job,
            models_directory,
            directory / "resumed_single",
            resume_from_checkpoint=str(directory / "sharded" / "checkpoint-2"),
        )
        expected, previous = (load_checkpoint_vectors(directory / "single" / f"checkpoint-{step}") for step in (3, 2))
        lines = drop_time_metrics(read_jsonl(directory / "single" / "metrics.jsonl"))
        for run in ("sharded", "resumed_sharded", "resumed_single"):
            actual = load_checkpoint_vectors(directory / run / "checkpoint-3")
            assert actual.keys() == expected.keys()
            for name, values in expected.items():
                start = previous.get(name, 0)
                assert compute_relative_error(actual[name] - start, values - start) < 2e-3, (job, run, name)
            first_index = 0 if run == "sharded" else -2
            actual_lines = drop_time_metrics(read_jsonl(directory / run / "metrics.jsonl"))
            for line, expected_line in zip(actual_lines[first_index:], lines[first_index:], strict=True):
                assert line == pytest.approx(expected_line, rel=2e-3, abs=1e-5), (job, run)
    for line in read_jsonl(tmp_path / "bf16" / "metrics.jsonl")[2:4]:
        assert line["sampling/sampling_logp_difference/mean"] < 0.05
        assert line["grad_norm"] > 0
