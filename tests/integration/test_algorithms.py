"""The behavior specific to each algorithm, through the real training loop."""

import pytest
import torch

from grpo_ext.trainers import TRAINERS, DAPOConfig, DrGRPOConfig, GPGConfig, GRPOConfig
from helpers.processes import mark_slow
from helpers.tiny import build_tiny_dataset, compute_relative_error, make_mixed_accuracy_reward, read_jsonl, run_trainer

REWARD_ALGOS = [algo for algo, trainer_class in TRAINERS.items() if trainer_class.config_class.learns_from_rewards]


def test_presets_follow_their_papers():
    grpo, dr_grpo, dapo, gpg = GRPOConfig(), DrGRPOConfig(), DAPOConfig(), GPGConfig()
    assert [config.updates_per_step for config in (grpo, dr_grpo, dapo, gpg)] == [1, 4, 4, 1]
    assert {config.learning_rate for config in (grpo, dr_grpo, dapo, gpg)} == {1e-6}
    assert (dr_grpo.adam_beta1, dr_grpo.adam_beta2, dr_grpo.max_grad_norm) == (0.9, 0.95, 1.0)
    assert (dapo.epsilon, dapo.epsilon_high, dapo.warmup_steps, dapo.weight_decay) == (0.2, 0.28, 10, 0.1)
    assert (dapo.dynamic_sampling, dapo.max_rounds, dapo.mask_truncated_completions) == (True, 10, False)
    assert (gpg.valid_threshold, gpg.max_rounds, gpg.get_warmup_steps(100)) == (0.6, 20, 3)

    ppo, prime, gspo, cispo = (TRAINERS[algo].config_class() for algo in ("ppo", "prime", "gspo", "cispo"))
    assert {config.updates_per_step for config in (ppo, prime, gspo, cispo)} == {4}
    assert (ppo.learning_rate, ppo.critic_learning_rate, ppo.critic_warmup, ppo.beta) == (1e-6, 1e-5, 0, 0)
    assert (prime.learning_rate, prime.prm_learning_rate, prime.beta, cispo.epsilon_high) == (5e-7, 1e-6, 0, 5)
    assert type(ppo)(learning_rate=2e-5).critic_learning_rate == 2e-4
    assert type(prime)(learning_rate=2e-5).prm_learning_rate == 4e-5


@pytest.mark.parametrize("algo", [*REWARD_ALGOS[:6], *mark_slow(*REWARD_ALGOS[6:])])
@pytest.mark.parametrize("bf16", [True, *mark_slow(False)])
def test_training_raises_accuracy(algo, bf16, model_path, tmp_path):
    def accuracy_reward(completions, **kwargs):
        return [float("7" in text) for text in completions]

    settings = {"max_steps": 10, "num_generations": 8, "max_completion_length": 4, "bf16": bf16, "learning_rate": 5e-3}
    trainer, lines = run_trainer(algo, model_path(), tmp_path, accuracy_reward, **settings)
    assert lines[0]["accuracy"] < 0.4
    assert lines[-1]["accuracy"] > 0.75
    assert {parameter.dtype for parameter in trainer.model.parameters()} == {torch.float32}


def test_dapo_refills_on_accuracy_and_counts_what_it_discards(model_path, tmp_path):
    sampled = []

    def length_reward(completion_ids, **kwargs):  # gives every group unequal totals
        sampled.extend(completion_ids)
        return [len(ids) / 100 for ids in completion_ids]

    trainer, [line] = run_trainer(
        "dapo", model_path(), tmp_path, [length_reward, make_mixed_accuracy_reward(*"3569")], updates_per_step=2
    )
    assert (line["rounds"], line["hit_round_cap"], len(sampled)) == (3, 0, 48)
    assert line["generated_tokens"] == sum(map(len, sampled))
    assert line["accuracy"] == pytest.approx(8 / 48)
    assert line["overlong_penalty"] < 0
    assert read_jsonl(tmp_path / "completions.jsonl")[0]["answer"] == "3"
    assert len(trainer.gradients) == 2


def test_at_dapo_max_rounds_rejected_groups_are_in_neither_the_loss_nor_its_denominator(model_path, tmp_path):
    settings = {"updates_per_step": 1, "max_grad_norm": 0}
    capped, [line] = run_trainer(
        "dapo", model_path(), tmp_path / "a", make_mixed_accuracy_reward("0"), max_rounds=2, **settings
    )
    single_group, _ = run_trainer(
        "dapo", model_path(), tmp_path / "b", make_mixed_accuracy_reward("0"), prompts_per_step=1, **settings
    )
    assert (line["rounds"], line["hit_round_cap"], line["skipped_rows"]) == (2, 1, 0.75)
    assert compute_relative_error(capped.gradients[0], single_group.gradients[0]) < 1e-5


def test_gpg_resamples_to_its_threshold(model_path, tmp_path):
    _, [line] = run_trainer("gpg", model_path(), tmp_path, make_mixed_accuracy_reward(*"259"))
    assert (line["rounds"], line["hit_round_cap"], line["skipped_rows"]) == (3, 0, 0.25)
    assert line["alpha"] == pytest.approx(4 / 3)


@pytest.mark.parametrize(
    ("algo", "rounds", "updates"),
    [("gpg", 20, 1), ("dapo", 10, 4), ("dr_grpo", 1, 4), ("ppo", 1, 4), ("prime", 10, 4), ("reinforce_pp", 1, 4)],
)
def test_with_no_signal_the_optimizer_still_steps_on_a_zero_gradient(algo, rounds, updates, model_path, tmp_path):
    trainer, [line] = run_trainer(algo, model_path(), tmp_path, make_mixed_accuracy_reward())
    assert (line["rounds"], line["loss"], line["frac_reward_zero_std"], line["skipped_rows"]) == (rounds, 0, 1, 1)
    assert not any(gradient.any() for gradient in trainer.gradients)
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {updates}
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())


def test_the_sampler_correction_scales_the_gradient_and_can_be_disabled(model_path, tmp_path):
    def compute_gradient(name, **settings):
        settings |= {"vllm_importance_sampling_clip_max": 0.5, "updates_per_step": 1, "max_grad_norm": 0}
        trainer, _ = run_trainer("dr_grpo", model_path(), tmp_path / name, make_mixed_accuracy_reward("2"), **settings)
        return trainer.gradients[0]

    corrected, uncorrected = compute_gradient("on"), compute_gradient("off", vllm_importance_sampling_correction=False)
    assert compute_relative_error(corrected, uncorrected / 2) < 1e-5


def test_warm_up_counts_rollouts_and_epochs_follow_the_data(model_path, tmp_path):
    settings = {"max_steps": -1, "num_train_epochs": 2, "warmup_steps": 4}
    _, lines = run_trainer("dr_grpo", model_path(), tmp_path, make_mixed_accuracy_reward("2"), **settings)
    assert len(lines) == 2 * len(build_tiny_dataset()) / 4
    assert [line["learning_rate"] for line in lines] == pytest.approx([0, 0.0025, 0.005, 0.0075, 0.01, 0.01])
