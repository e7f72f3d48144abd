"""The reward manager, built with no trainer."""

import asyncio
import math

import pytest
import torch
from transformers import AutoModelForSequenceClassification, TrainerState

from grpo_ext.rewards.calls import RewardError
from grpo_ext.rewards.manager import RewardManager, RewardModelScorer
from helpers.tiny import build_model, build_tokenizer

EXAMPLES = [{"prompt": f"{index}+1=", "answer": str(index + 1), "data_row": index + 1} for index in range(3)]
TEXTS, COMPLETION_IDS = ["1", "5", "33"], [[5], [9], [7, 7]]


def score_rows(manager, examples=EXAMPLES):
    return manager.score_completions(examples, TEXTS, COMPLETION_IDS, TrainerState(global_step=7))


def test_scores_are_weighted_and_none_is_not_zero():
    def accuracy(completions, answer, log_extra, **kwargs):
        log_extra("expected", answer)
        return [float(completions[0] == answer[0]), float(completions[1] == answer[1]), None]

    def length(completion_ids, trainer_state, log_metric, **kwargs):
        log_metric("step", trainer_state.global_step)
        return [len(completion_ids.pop(0)), None, None]

    manager = RewardManager([length, accuracy], ["length", "accuracy"], torch.tensor([0.5, 2.0]), accuracy_index=1)
    outputs = score_rows(manager)
    assert manager.sum_scores(outputs.scores).tolist() == pytest.approx([2.5, 0, math.nan], nan_ok=True)
    assert manager.get_correctness(outputs.scores).tolist() == pytest.approx([1, 0, math.nan], nan_ok=True)
    assert (outputs.extras, outputs.metrics) == ({"expected": ["1", "2", "3"]}, {"step": [7]})
    assert len(COMPLETION_IDS) == 3


def test_asynchronous_functions_run_concurrently_even_inside_an_event_loop():
    barrier = asyncio.Barrier(2)

    async def wait_for_other(completions, **kwargs):
        await asyncio.wait_for(barrier.wait(), 30)
        return [float(text) for text in completions]

    async def run_notebook_cell():
        return score_rows(RewardManager([wait_for_other, wait_for_other], ["first", "second"]))

    assert asyncio.run(run_notebook_cell()).scores.tolist() == [[1, 1], [5, 5], [33, 33]]


def test_an_error_names_the_function_and_the_row():
    manager = RewardManager([lambda completions, **kwargs: [1 / (int(text) - 5) for text in completions]], ["inverse"])
    with pytest.raises(RewardError, match=r"inverse raised ZeroDivisionError.*data row 2"):
        score_rows(manager)


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_reward_model_scores_each_prompt_with_its_completion(is_chat):
    model = AutoModelForSequenceClassification.from_config(build_model(num_labels=1).config).eval()
    tokenizer = build_tokenizer()
    examples = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} if is_chat else row for row in EXAMPLES]
    manager = RewardManager([RewardModelScorer(model, tokenizer, {}, torch.device("cpu"))], ["model"])
    separator = "<end>" if is_chat else ""
    texts = [f"{row['prompt']}{separator}{text}{separator}" for row, text in zip(EXAMPLES, TEXTS, strict=True)]
    expected = [model(**tokenizer(text, return_tensors="pt")).logits.item() for text in texts]
    assert score_rows(manager, examples).scores[:, 0].tolist() == pytest.approx(expected, abs=1e-5)
