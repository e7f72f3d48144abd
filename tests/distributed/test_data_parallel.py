"""The same run on 1, 2 and 3 CPU processes."""

import pytest
import torch

from helpers.processes import mark_slow, run_ranks
from helpers.tiny import (
    CHECKPOINTING_FIELD,
    build_tiny_dataset,
    compute_relative_error,
    drop_time_metrics,
    make_lora_settings,
    make_trainer,
    read_jsonl,
)

JOBS = {
    "grpo": {"prompts_per_step": 5, "token_budget": 40},  # not divisible by the process count
    "dr_grpo": {"prompts_per_step": 2},  # a rank with no prompt, and updates with no rows
    "dapo": {"prompts_per_step": 4, "num_iterations": 2, "retire_pass_rate": 0.5, "accuracy_from": "mixed_reward"},
    "gpg": {"prompts_per_step": 1, "share_prompts": False},
    "ppo": {"prompts_per_step": 5, "num_generations": 1, "beta": 0.1, "critic_learning_rate": 0.05, "critic_warmup": 1},
    "prime": {"prompts_per_step": 4, "max_rounds": 1, "prm_learning_rate": 0.5, "token_budget": 30},
    "ppo+lora": {"prompts_per_step": 2, "critic_learning_rate": 0.05, CHECKPOINTING_FIELD: True},
    "gspo": {"prompts_per_step": 2, "epsilon": 0.2, "epsilon_high": 0.2, "top_entropy_quantile": 0.5},
}


def run_jobs(model, directory):
    for job, settings in JOBS.items():
        algo, _, adapter = job.partition("+")
        arguments = {"eval_dataset": build_tiny_dataset(4)} | (
            make_lora_settings()["trainer_arguments"] if adapter else {}
        )
        settings = settings | {"max_steps": 2, "max_completion_length": 6, "optim": "sgd", "eval_strategy": "steps"}
        trainer = make_trainer(algo, model, directory / job, trainer_arguments=arguments, **settings)
        trainer.train()
        torch.save(torch.stack(trainer.gradients), directory / f"{job}-{trainer.args.process_index}.pt")


@pytest.mark.parametrize("process_count", [2, *mark_slow(3)])
def test_any_number_of_processes_makes_the_same_updates(process_count, model_path, tmp_path):
    single_directory, parallel_directory = tmp_path / "single", tmp_path / "parallel"
    run_jobs(model_path(), single_directory)
    run_ranks(process_count, run_jobs, model_path(), parallel_directory)

    for job in JOBS:
        for rank in range(process_count):
            gradients = torch.load(parallel_directory / f"{job}-{rank}.pt")
            assert compute_relative_error(gradients, torch.load(single_directory / f"{job}-0.pt")) < 1e-4
        lines = [
            drop_time_metrics(read_jsonl(directory / job / "metrics.jsonl"))
            for directory in (single_directory, parallel_directory)
        ]
        for expected, line in zip(*lines, strict=True):
            assert line == pytest.approx(expected, rel=1e-3, abs=1e-5)
