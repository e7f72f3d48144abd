"""fp16 with loss scaling, with the CUDA kernels and with the PyTorch fallbacks that a T4 uses."""

import math

import pytest

from grpo_ext import hardware
from helpers.tiny import compute_relative_error, make_lora_settings, make_trainer, mixed_reward, read_jsonl, run_trainer

pytestmark = pytest.mark.gpu

GPU_SETTINGS = {"use_cpu": False, "bf16": False}


@pytest.fixture(autouse=True, params=["cuda_kernels", "t4_fallbacks"])
def select_kernels(request, monkeypatch):
    if request.param == "t4_fallbacks":
        monkeypatch.setattr(hardware, "has_cuda_kernels", lambda device: False)


def large_reward(**kwargs):
    """Return rewards at which the initial loss scale overflows."""
    return [1000 * reward for reward in mixed_reward(**kwargs)]


@pytest.mark.parametrize("has_adapter", [False, True])
def test_fp16_repeats_an_update_that_overflows_and_has_the_fp32_gradient(has_adapter, model_path, tmp_path):
    settings = GPU_SETTINGS | {"updates_per_step": 1, "max_grad_norm": 0, "max_completion_length": 3}
    settings |= make_lora_settings(init_lora_weights=False) if has_adapter else {}
    trainer = make_trainer("dr_grpo", model_path(), tmp_path / "fp16", large_reward, fp16=True, **settings)
    groups, sample_groups = [], trainer.rollout_worker.sampler.sample

    def sample_once(*arguments):
        """Give both trainers the same completions, since rounding could change a sampled token."""
        groups[:] = groups or sample_groups(*arguments)
        return groups

    trainer.rollout_worker.sampler.sample = sample_once
    trainer.train()
    [line] = read_jsonl(tmp_path / "fp16" / "metrics.jsonl")
    assert line["loss_scale"] < 2**16 and line["sampling/sampling_logp_difference/mean"] < 0.01

    expected = make_trainer("dr_grpo", model_path(), tmp_path / "fp32", large_reward, **settings)
    expected.rollout_worker.sampler.sample = sample_once
    expected.train()
    assert 1e-5 < compute_relative_error(trainer.gradients[0], expected.gradients[0]) < 1e-2


def test_ppo_resumes_with_the_loss_scale_of_each_model(model_path, tmp_path):
    settings = GPU_SETTINGS | {"fp16": True, "max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    trainer, lines = run_trainer("ppo", model_path(), tmp_path / "full", large_reward, **settings)
    assert all(math.isfinite(line[name]) for line in lines for name in ("grad_norm", "critic_grad_norm"))
    resumed = make_trainer("ppo", model_path(), tmp_path / "resumed", large_reward, **settings)
    resumed.train(str(tmp_path / "full" / "checkpoint-1"))
    states, expected_states = (
        [engine.loss_scaler.state_dict() for engine in each.models.list_engines()] for each in (resumed, trainer)
    )
    assert states == expected_states and states[1]["scale"] < 2**16
