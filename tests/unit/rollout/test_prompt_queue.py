"""Retiring prompts: the queue alone, and then in a trainer."""

import json
from collections import Counter

import pytest
import torch
from datasets import Dataset

from grpo_ext.config.step_config import StepConfig
from grpo_ext.rollout.groups import RolloutGroup
from grpo_ext.rollout.prompt_queue import PromptQueue
from grpo_ext.runs.config import has_ended
from grpo_ext.runs.counters import RunCounters
from grpo_ext.runs.directory import RunDirectory
from grpo_ext.validation import InputError
from helpers.tiny import build_tiny_dataset, drop_time_metrics, flatten_weights, make_trainer, read_jsonl, run_trainer


def build_dataset(prompts):
    return Dataset.from_dict({"prompt": list(prompts)})


def build_queue(counters=None, **settings):
    return PromptQueue(StepConfig(use_cpu=True, **{"retire_pass_rate": 0.9} | settings), counters or RunCounters())


def take_prompts(queue, dataset, count, correct_by_prompt=None):
    """Return the next `count` prompts as one string, and report the accuracies in `correct_by_prompt` for them."""
    examples, groups = queue.peek_examples(dataset, count), []
    queue.skip_examples(dataset, count)
    for example in examples:
        correct = torch.tensor((correct_by_prompt or {}).get(example["prompt"], [0.0]), dtype=torch.float64)
        groups.append(RolloutGroup(example, [1], [], [], correct[:, None], correct, correct, {}))
    queue.retire_prompts(dataset, groups)
    return "".join(example["prompt"] for example in examples)


def test_a_prompt_is_retired_at_the_threshold_and_unscored_completions_count_as_wrong():
    queue, dataset = build_queue(shuffle_dataset=False), build_dataset("abcd")
    correct = {"a": [1] * 9 + [0], "b": [1] * 8 + [0] * 2, "c": [1] + [torch.nan] * 9, "d": [1] * 10}
    assert take_prompts(queue, dataset, 4, correct) == "abcd"
    assert take_prompts(queue, dataset, 5) == "bcbcb"


def test_later_epochs_keep_their_shuffled_order_without_the_retired_prompts():
    queue, dataset = build_queue(), build_dataset("abcdefgh")
    expected = take_prompts(build_queue(retire_pass_rate=None), dataset, 32, {"a": [1]})
    assert take_prompts(queue, dataset, 8, {"a": [1], "e": [1]}) == expected[:8]
    actual = "".join(take_prompts(queue, dataset, 3) for _ in range(6))
    assert actual == expected[8:].replace("a", "").replace("e", "")


def test_a_mixture_keeps_its_weights_until_a_source_is_empty():
    queue = build_queue(source_weights={"lower": 3, "upper": 1})
    mixture = {"lower": build_dataset("abc"), "upper": build_dataset("AB")}
    take_prompts(queue, mixture, 8, {"a": [1], "b": [1]})
    assert Counter(take_prompts(queue, mixture, 16, {"c": [1]})) == {"c": 12, "A": 2, "B": 2}
    assert queue.retire_prompts(mixture, []) == {
        "retired_prompts": 3,
        "retired_prompts/lower": 3,
        "retired_prompts/upper": 0,
        "all_prompts_retired": 0,
    }
    assert Counter(take_prompts(queue, mixture, 8, {"A": [1], "B": [1]})) == {"A": 4, "B": 4}
    assert queue.is_empty(mixture)


def test_a_replaced_dataset_keeps_its_own_rows():
    queue = build_queue(shuffle_dataset=False)
    take_prompts(queue, build_dataset("ab"), 2, {"a": [1], "b": [1]})
    assert take_prompts(queue, build_dataset("ay"), 2) == "yy"


def test_counters_from_json_continue_the_order():
    counters, restored_counters, dataset = RunCounters(), RunCounters(), build_dataset("abcdefgh")
    queue = build_queue(counters)
    take_prompts(queue, dataset, 8, {"a": [1], "e": [1]})
    take_prompts(queue, dataset, 7)
    restored_counters.load_state_dict(json.loads(json.dumps(counters.state_dict())))
    assert take_prompts(build_queue(restored_counters), dataset, 20) == take_prompts(queue, dataset, 20)


def accuracy_reward(answer, **kwargs):
    """Return rewards that are all 1 for an even `answer`, mixed for 1 and 5, and otherwise all 0."""
    return [float(int(value) % 2 == 0 or (value in "15" and row % 2)) for row, value in enumerate(answer)]


def test_a_resumed_run_with_prefetching_equals_a_serial_run(model_path, tmp_path):
    settings = {"retire_pass_rate": 1, "prompts_per_step": 3, "max_completion_length": 4, "updates_per_step": 1}
    settings |= {"max_steps": 4, "vllm_importance_sampling_correction": False, "save_strategy": "steps"}
    serial, expected_lines = run_trainer("dapo", model_path(), tmp_path / "serial", accuracy_reward, **settings)
    settings |= {"prefetch_rounds": True}
    run_trainer("dapo", model_path(), tmp_path / "run", accuracy_reward, **settings | {"max_steps": 2})
    resumed, lines = run_trainer(
        "dapo", model_path(), tmp_path / "run", accuracy_reward, resume_from_checkpoint=True, **settings
    )

    assert [line["retired_prompts"] for line in lines] == [6] * 4
    assert lines[0]["accuracy"] > 0.5 >= lines[1]["accuracy"]
    assert sum(line.pop("prefetched_tokens") for line in lines) > 0
    assert torch.equal(flatten_weights(resumed.model), flatten_weights(serial.model))
    for line, expected in zip(drop_time_metrics(lines), drop_time_metrics(expected_lines), strict=True):
        assert line == pytest.approx(expected, abs=1e-5)


def test_a_run_finishes_when_every_prompt_is_retired(model_path, tmp_path, caplog):
    datasets = {"train_dataset": build_tiny_dataset(5), "eval_dataset": build_dataset(["1+1="])}
    settings = {"retire_pass_rate": 0.9, "accuracy_from": "<lambda>", "trainer_arguments": datasets}
    settings |= {"eval_strategy": "steps", "eval_steps": 5, "save_strategy": "steps", "max_completion_length": 2}
    job, directory = ("dr_grpo", model_path(), tmp_path, lambda prompts, **kwargs: [1] * len(prompts)), tmp_path
    make_trainer(*job, max_steps=10, **settings).train()
    lines = read_jsonl(directory / "metrics.jsonl")
    assert [(line["step"], line.get("retired_prompts")) for line in lines] == [(0, None), (1, 4), (2, 5), (2, None)]
    assert (directory / "model").is_dir()
    assert has_ended(RunDirectory(directory).read_config(), lines)
    assert "ended at step 2, because every training prompt has reached retire_pass_rate=0.9" in caplog.text

    make_trainer(*job, max_steps=20, resume_from_checkpoint=True, **settings).train()
    assert read_jsonl(directory / "metrics.jsonl") == lines


def test_retiring_needs_an_accuracy_function(tmp_path):
    with pytest.raises(InputError, match=r"retire_pass_rate=0.9 needs each prompt's accuracy.*Set accuracy_from"):
        make_trainer("grpo", "no-such-model", tmp_path, retire_pass_rate=0.9)
