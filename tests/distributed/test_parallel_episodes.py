"""Episodes in two processes, against the same episodes in one."""

import pytest
import torch

from helpers.episodes import LetterGame, build_chat_dataset, double, make_agent_trainer, record_groups
from helpers.processes import run_ranks
from helpers.tiny import compute_relative_error

# Two processes cannot divide an odd number of groups equally.
PROMPTS_PER_STEP = {"dr_grpo": 2, "dapo": 3, "ppo": 1, "prime": 3}


class TargetGame(LetterGame):
    def reset(self, example, seed):
        self.target = example["target"]
        return super().reset(example, seed)


def accuracy_reward(environments, target, completion_ids, **kwargs):
    assert [environment.target for environment in environments] == target
    return [float(sum(ids) % 3 == 0) for ids in completion_ids]


def train_algorithms(directory):
    results = {}
    for algo, prompts_per_step in PROMPTS_PER_STEP.items():
        settings = {"prompts_per_step": prompts_per_step, "max_steps": 2, "max_turns": 4, "eval_strategy": "steps"}
        settings |= {"eval_steps": 2, "eval_dataset": build_chat_dataset(1), "tools": [double]}
        trainer = make_agent_trainer(
            directory / algo, algo, rewards=accuracy_reward, environment_factory=TargetGame, **settings
        )
        groups = record_groups(trainer)
        trainer.train()
        results[algo] = [(group.texts, group.rewards.tolist()) for group in groups], torch.cat(trainer.gradients)
    if trainer.is_world_process_zero():
        torch.save(results, directory / "results.pt")
    return results


@pytest.mark.slow
def test_two_processes_have_the_episodes_rewards_and_gradients_of_one(tmp_path):
    run_ranks(2, train_algorithms, tmp_path / "parallel")
    results = torch.load(tmp_path / "parallel/results.pt")
    for algo, (expected_groups, expected_gradient) in train_algorithms(tmp_path / "single").items():
        groups, gradient = results[algo]
        assert groups == expected_groups, algo
        assert compute_relative_error(gradient, expected_gradient) < 1e-3, algo
