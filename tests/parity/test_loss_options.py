"""TRL's loss options against stock TRL's gradient, with one micro-batch for each of its updates."""

import pytest
import torch

from grpo_ext.trainers.maths.advantages import compute_scaled_advantages
from helpers.gradients import compute_trl_gradients, run_our_step
from helpers.tiny import compute_relative_error, read_jsonl

OFF_POLICY = {"num_iterations": 2, "optim": "sgd", "learning_rate": 0.1, "weight_decay": 0.0}


def length_reward(completion_ids, answer, **kwargs):
    """Score only some rows, on another scale than `mixed_reward`."""
    rows = enumerate(zip(completion_ids, answer, strict=True))
    return [None if reference == "2" or row % 5 == 0 else 10.0 * len(ids) for row, (ids, reference) in rows]


@pytest.fixture(autouse=True)
def allow_rollout_func(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("grpo", {"scale_rewards": "batch", "loss_type": "bnpo", "mask_truncated_completions": True}),
        pytest.param("dapo", {"scale_rewards": "batch"}, marks=pytest.mark.slow),
        pytest.param("gspo", {"loss_type": "luspo", **OFF_POLICY, "learning_rate": 1e-4}, marks=pytest.mark.slow),
        ("grpo", {"loss_type": "cispo", "epsilon_high": 1.2, "use_bias_correction_kl": True, **OFF_POLICY}),
        pytest.param("grpo", {"loss_type": "sapo", "sapo_temperature_neg": 3.0, **OFF_POLICY}, marks=pytest.mark.slow),
        ("dr_grpo", {"delta": 1.25, **OFF_POLICY, "learning_rate": 0.5}),
        ("dr_grpo", {"top_entropy_quantile": 0.3, "temperature": 0.8, **OFF_POLICY}),
        ("grpo", {"top_entropy_quantile": 0.2, "entropy_coef": 0.05, "mask_truncated_completions": True}),
    ],
    ids=str,
)
def test_a_loss_option_has_trls_gradient_in_small_micro_batches(algo, settings, model_path, tmp_path):
    trainer, completions = run_our_step(algo, model_path(), tmp_path / "ours", settings, token_budget=30)
    expected = compute_trl_gradients(algo, model_path(), tmp_path / "stock", settings, completions)
    for gradient, reference in zip(trainer.gradients, expected, strict=True):
        assert compute_relative_error(gradient, reference) < 1e-4
    if "delta" in settings:
        plain_trainer, _ = run_our_step(algo, model_path(), tmp_path / "plain", settings | {"delta": None})
        assert compute_relative_error(trainer.gradients[1], plain_trainer.gradients[1]) > 0.01
        [line], [plain_line] = (read_jsonl(tmp_path / name / "metrics.jsonl") for name in ("ours", "plain"))
        assert line["clip_ratio/region_mean"] > plain_line["clip_ratio/region_mean"]


def test_normalize_then_sum_has_trls_gradient_with_missing_and_constant_scores(model_path, tmp_path):
    settings = {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [1.0, 0.3]}
    options = {"other_rewards": [length_reward]}
    trainer, completions = run_our_step("dr_grpo", model_path(), tmp_path / "ours", settings, **options)
    [expected] = compute_trl_gradients("dr_grpo", model_path(), tmp_path / "stock", settings, completions, **options)
    assert compute_relative_error(trainer.gradients[0], expected) < 1e-4


def test_the_batch_scale_leaves_out_padding_groups_and_unscored_rows():
    rewards = torch.tensor([0.0, 2.0, torch.nan, 4.0, 100.0, -100.0], dtype=torch.float64)
    advantages = compute_scaled_advantages(rewards, 2, "batch", is_trained=torch.arange(6) < 4)
    assert advantages[:4].tolist() == pytest.approx([-1 / 2.0001, 1 / 2.0001, 0, 0])
