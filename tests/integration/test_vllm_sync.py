"""Tests of the checks that keep vLLM consistent with the trainer. They do not require vLLM."""

import pytest

from grpo_ext.config.scaling_checks import get_logprobs_mode
from grpo_ext.rollout import Sampling
from grpo_ext.training.self_test import check_weight_sync
from grpo_ext.validation import TrainingStoppedError
from helpers.tiny import make_trainer


def test_sampler_with_stale_weights_stops_the_run(model_path, tmp_path):
    trainer = make_trainer("gpg", model_path(), tmp_path)
    groups = trainer.collect_rollout(None).groups
    assert check_weight_sync(trainer.micro_batch_runner, groups) < 1e-5
    trainer.model.lm_head.weight.data.neg_()
    with pytest.raises(TrainingStoppedError, match="above max_logprob_gap"):
        check_weight_sync(trainer.micro_batch_runner, groups)


@pytest.mark.parametrize(
    ("settings", "mode"), [({}, None), ({"temperature": 0.7}, "processed_logprobs"), ({"top_p": 0.9}, "raw_logprobs")]
)
def test_vllm_logprobs_mode_matches_the_log_probs_that_the_trainer_computes(settings, mode):
    assert get_logprobs_mode(Sampling(2, 8, [1], **settings)) == mode
