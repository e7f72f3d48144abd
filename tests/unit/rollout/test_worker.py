"""The rollout worker, built with no trainer."""

from dataclasses import replace

import torch
from transformers import TrainerState

from grpo_ext.config.step_config import StepConfig
from grpo_ext.models.prompt_tokenizer import PromptTokenizer
from grpo_ext.rewards.manager import RewardManager
from grpo_ext.rollout import LocalSampler, Sampling
from grpo_ext.rollout.dynamic_sampling import Refill
from grpo_ext.rollout.groups import RolloutGroup
from grpo_ext.rollout.worker import RolloutWorker
from grpo_ext.runs.counters import RunCounters
from grpo_ext.signals import SignalHandler
from helpers.tiny import STOP_IDS, build_model, build_tiny_dataset, build_tokenizer

REFILL = Refill(RolloutGroup.has_signal, share=1.0, max_rounds=5, trains_on_rejected=False)


def vary_on_odd_answers(answer, **kwargs):
    return [float(int(value) % 2 and row % 2) for row, value in enumerate(answer)]


def build_worker(counters, **settings):
    args = StepConfig(prompts_per_step=2, num_generations=4, shuffle_dataset=False, use_cpu=True, **settings)
    model = build_model()
    return RolloutWorker(
        LocalSampler(model, torch.float32),
        Sampling(args.num_generations, max_tokens=6, stop_ids=STOP_IDS),
        PromptTokenizer(build_tokenizer(), model.config, args),
        RewardManager([vary_on_odd_answers], ["odd"]),
        args,
        counters,
        SignalHandler(),
    )


def test_rounds_continue_until_the_rule_is_met_and_advance_the_counters():
    counters = RunCounters()
    result, metrics = build_worker(counters).collect_rollout(build_tiny_dataset(), REFILL, TrainerState())
    assert [group.example["answer"] for group in result.groups] == ["1", "3"]
    assert (metrics["rounds"], metrics["hit_round_cap"], counters.prompts) == (2, 0, 4)
    assert counters.generated_tokens == sum(len(row.ids) for group in result.sampled for row in group.completions)


def test_restored_counters_continue_with_the_same_rollout():
    counters, dataset = RunCounters(), build_tiny_dataset()
    worker = build_worker(counters)
    worker.collect_rollout(dataset, REFILL, TrainerState())
    restored_counters = RunCounters()
    restored_counters.load_state_dict(counters.state_dict())
    expected, _ = worker.collect_rollout(dataset, REFILL, TrainerState(global_step=1))
    actual, _ = build_worker(restored_counters).collect_rollout(dataset, REFILL, TrainerState(global_step=1))
    assert [group.example["answer"] for group in actual.groups] == ["5", "7"]
    assert [group.completions for group in actual.groups] == [group.completions for group in expected.groups]


def test_no_round_starts_after_the_token_limit():
    worker = build_worker(RunCounters(), max_generated_tokens=1)
    _, metrics = worker.collect_rollout(build_tiny_dataset(), REFILL, TrainerState())
    assert (metrics["rounds"], metrics["hit_round_cap"]) == (1, 1)


def test_greedy_evaluation_leaves_the_counters_unchanged():
    counters = RunCounters(prompts=3)
    initial_counters = replace(counters)
    groups, _ = build_worker(counters).collect_greedy(build_tiny_dataset(5), TrainerState())
    assert [len(group.completions) for group in groups] == [1] * 5
    assert counters == initial_counters
