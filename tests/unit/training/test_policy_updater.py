"""The policy updater, built with no trainer."""

import pytest
import torch
from accelerate import Accelerator

from grpo_ext.config.step_config import StepConfig
from grpo_ext.distributed import ModelEngine
from grpo_ext.rollout import Completion
from grpo_ext.rollout.groups import Rollout, RolloutGroup
from grpo_ext.training.memory_manager import MemoryManager
from grpo_ext.training.micro_batch_runner import MicroBatchRunner
from grpo_ext.training.policy_updater import PolicyUpdater, broadcast_advantages
from helpers.tiny import build_model, flatten_weights

PROMPT_IDS, COMPLETION_IDS = [5, 6, 7], [[8, 9, 1], [10, 1], [11], [12, 13, 14, 1]]
ADVANTAGES, LEARNING_RATE = torch.tensor([1.0, -2.0, 0.0, 0.5]), 0.1


def update_policy(model, advantages, events, **settings):
    settings |= {"prompts_per_step": 1, "num_generations": 4, "vllm_importance_sampling_correction": False}
    args = StepConfig(use_cpu=True, bf16=False, loss_type="dapo", max_grad_norm=0, token_budget=6, **settings)
    accelerator, optimizer = Accelerator(cpu=True), torch.optim.SGD(model.parameters(), LEARNING_RATE)
    engine = ModelEngine(model, lambda: optimizer, args.max_grad_norm, accelerator, args, emit_event=events.append)
    runner = MicroBatchRunner(model, args, accelerator, MemoryManager(model, args))
    completions = [Completion(ids, [0.0] * len(ids), truncated=False) for ids in COMPLETION_IDS]
    rewards = torch.zeros(len(completions))
    rollout = Rollout([RolloutGroup({}, PROMPT_IDS, completions, [], rewards, rewards, rewards, {})], 1, False)
    updater = PolicyUpdater(engine, runner, lambda logps, old_logps, advantages, mask: (-advantages * logps, ~mask))
    return updater.update_policy(rollout, broadcast_advantages(advantages, rollout))


def test_an_update_equals_a_plain_policy_gradient_step():
    model, expected_model = build_model(), build_model()
    metrics = update_policy(model, ADVANTAGES, [])
    loss = 0
    for ids, advantage in zip(COMPLETION_IDS, ADVANTAGES, strict=True):
        logits = expected_model(torch.tensor([PROMPT_IDS + ids])).logits[0, len(PROMPT_IDS) - 1 : -1]
        loss -= advantage * logits.log_softmax(-1)[range(len(ids)), ids].sum() / sum(map(len, COMPLETION_IDS))
    loss.backward()
    torch.optim.SGD(expected_model.parameters(), LEARNING_RATE).step()
    torch.testing.assert_close(flatten_weights(model), flatten_weights(expected_model))
    assert (metrics["loss"], metrics["skipped_rows"]) == pytest.approx((loss.item(), 0.25), abs=1e-5)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_each_update_makes_one_optimizer_step():
    update_policy(build_model(), ADVANTAGES, events := [], updates_per_step=2, num_iterations=2)
    assert events == ["on_pre_optimizer_step", "on_optimizer_step"] * 4


def test_a_loss_that_is_not_finite_changes_no_weight():
    model = build_model()
    with pytest.raises(FloatingPointError, match="policy's loss is not finite"):
        update_policy(model, ADVANTAGES * torch.inf, [])
    assert torch.equal(flatten_weights(model), flatten_weights(build_model()))
