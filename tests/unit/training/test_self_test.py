"""The start-up self-test, which an accelerator runs before its first update."""

import pytest
import torch

from grpo_ext.kernels import packed_batch
from grpo_ext.kernels.kv_cache import DecodeBatch
from grpo_ext.rollout.self_test import SelfTestError, check_sampler
from grpo_ext.training.self_test import check_sampler_gap
from helpers.sampling import PROMPTS, sample_groups
from helpers.tiny import build_model, flatten_weights, make_trainer, run_trainer


def test_a_sampler_that_ignores_the_sliding_window_is_stopped(monkeypatch):
    model, get_visible_slots = build_model("mistral_sliding"), DecodeBatch.get_visible_slots
    check_sampler(model, PROMPTS, sample_groups(model), 1.0, torch.float32, is_compiled=False)
    monkeypatch.setattr(DecodeBatch, "get_visible_slots", lambda batch, window: get_visible_slots(batch, None))
    with pytest.raises(SelfTestError, match=r"local sampler.*share_prompts=false.*compile_layers=false"):
        check_sampler(model, PROMPTS, sample_groups(model), 1.0, torch.float32, is_compiled=True)


def test_a_packed_pass_whose_rows_attend_to_each_other_is_stopped_before_any_update(model_path, tmp_path, monkeypatch):
    trainers = [make_trainer("dr_grpo", model_path(), tmp_path / name) for name in ("intact", "broken")]
    initial_weights = flatten_weights(trainers[0].model)
    for trainer in trainers:
        trainer.needs_self_test = True
    trainers[0].train()
    assert not trainers[0].needs_self_test
    monkeypatch.setattr(
        packed_batch, "make_additive_mask", lambda visible, dtype: torch.zeros_like(visible, dtype=dtype)
    )
    with pytest.raises(SelfTestError, match=r"packed pass.*share_prompts=false"):
        trainers[1].train()
    assert torch.equal(flatten_weights(trainers[1].model), initial_weights)


def test_a_sampler_on_stale_weights_is_stopped_at_a_later_step(model_path, tmp_path):
    trainer, [line] = run_trainer("dr_grpo", model_path(), tmp_path / "current")
    check_sampler_gap(trainer.micro_batch_runner, line)
    stale = make_trainer("dr_grpo", model_path(), tmp_path / "stale", max_steps=2)
    stale.rollout_worker.sampler.model = build_model()
    stale.train()
    with pytest.raises(SelfTestError, match="local sampler and the update"):
        check_sampler_gap(stale.micro_batch_runner, stale.step_metrics)


def test_a_stale_sampler_is_stopped_before_the_update_so_the_previous_step_is_saved(model_path, tmp_path):
    trainer = make_trainer("gpg", model_path(), tmp_path, max_steps=3)
    trainer.rollout_worker.sampler.model, trainer.checks_sampler_gap = build_model(), True
    with pytest.raises(SelfTestError, match="local sampler and the update"):
        trainer.train()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]
