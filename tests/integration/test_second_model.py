"""PPO's critic and PRIME's reward model, through the real training loop."""

import math

import pytest
import torch

from grpo_ext.rollout import Completion
from grpo_ext.trainers import Rollout, RolloutGroup
from grpo_ext.validation import InputError
from helpers.processes import mark_slow
from helpers.tiny import (
    CHECKPOINTING_FIELD,
    PACKED_ARCHITECTURES,
    PADDED_ARCHITECTURES,
    build_model,
    compute_relative_error,
    flatten_weights,
    list_architectures,
    make_lora_settings,
    make_mixed_accuracy_reward,
    make_trainer,
    mixed_reward,
    run_trainer,
)

HIGH_LEARNING_RATES = {"ppo": {"critic_learning_rate": 5e-3}, "prime": {"prm_learning_rate": 5e-3}}
parametrize_algo = pytest.mark.parametrize("algo", HIGH_LEARNING_RATES)


@parametrize_algo
@pytest.mark.parametrize("architecture", list_architectures(PACKED_ARCHITECTURES | PADDED_ARCHITECTURES))
def test_values_and_log_probs_equal_a_plain_padded_forward_pass(algo, architecture, model_path, tmp_path):
    trainer, _ = run_trainer(algo, model_path(architecture), tmp_path, token_budget=40, **HIGH_LEARNING_RATES[algo])
    prompts = [[5], [6, 7, 8, 9, 10, 11, 12], [13, 14]]
    completions = [[Completion(list(range(4, 4 + n)), [0.0] * n, False) for n in (3, 11, 1, 7)] for _ in prompts]
    ones = torch.ones(4)
    groups = [
        RolloutGroup({}, prompt, rows, [], ones, ones, ones, {})
        for prompt, rows in zip(prompts, completions, strict=True)
    ]
    [second_model] = trainer.second_models
    scores = second_model.score(Rollout(groups, 3, mask_truncated=False))

    rows = [(prompt, row.ids) for prompt, group in zip(prompts, completions, strict=True) for row in group]
    batch = trainer.processing_class.pad({"input_ids": [prompt + ids for prompt, ids in rows]}, return_tensors="pt")
    with torch.no_grad():
        if algo == "ppo":
            padded_output = second_model.model.head(second_model.model.backbone(**batch).last_hidden_state)
        else:
            logps = second_model.model(**batch).logits.log_softmax(dim=2)
            padded_output = logps.gather(2, batch["input_ids"].roll(-1, 1)[..., None])
    for index, (prompt, ids) in enumerate(rows):
        expected = padded_output[index, len(prompt) - 1 : len(prompt) - 1 + len(ids), 0]
        assert compute_relative_error(scores[index, : len(ids)], expected) < 1e-4
        assert not scores[index, len(ids) :].any()


@pytest.mark.parametrize("bf16", [True, *mark_slow(False)])
@pytest.mark.parametrize(
    ("architecture", "settings", "lora"),
    [
        ("llama", {"token_budget": 30, "temperature": 0.7, CHECKPOINTING_FIELD: True}, None),
        ("llama", {"beta": 0.1}, None),
        ("llama", {"cast_lm_head_to_fp32": True, "beta": 0.1}, None),
        ("gpt2", {"disable_dropout": False}, None),
        ("gpt2", {"disable_dropout": False, "beta": 0.1}, None),
        ("qwen2", {}, {}),
        ("qwen2", {"beta": 0.1}, {"use_dora": True}),
        ("qwen2", {"disable_dropout": False}, {"init_lora_weights": False, "lora_dropout": 0.5}),
    ],
    ids=str,
)
def test_process_rewards_start_at_exactly_zero(architecture, settings, lora, bf16, model_path, tmp_path):
    settings = settings | HIGH_LEARNING_RATES["prime"] | ({} if lora is None else make_lora_settings(**lora))
    _, [first_line, second_line] = run_trainer(
        "prime", model_path(architecture), tmp_path, max_steps=2, bf16=bf16, **settings
    )
    assert (first_line["prm_log_ratio"], first_line["prm_accuracy"]) == (0, 0.5)
    assert second_line["prm_log_ratio"] > 0


@parametrize_algo
def test_with_lora_all_models_share_the_base_weights_and_nothing_else(algo, model_path, tmp_path):
    trainer, lines = run_trainer(
        algo, model_path(), tmp_path, max_steps=2, beta=0.1, **HIGH_LEARNING_RATES[algo] | make_lora_settings()
    )
    base = {weight.data_ptr() for weight in trainer.model.parameters() if not weight.requires_grad}
    adapter = {weight.data_ptr() for weight in trainer.model.parameters() if weight.requires_grad}
    model_copy = trainer.second_models[0].model
    for model in filter(None, (model_copy, trainer.ref_model)):
        for name, parameter in model.named_parameters():
            is_unshared = "lora_" in name or name.startswith("head.")
            assert (parameter.data_ptr() in base) != is_unshared
            assert parameter.data_ptr() not in adapter
    assert all(parameter.any() for name, parameter in model_copy.named_parameters() if "lora_B" in name)
    assert 0 < lines[0]["kl"] < lines[1]["kl"]
    assert torch.equal(flatten_weights(trainer.model.unload()), flatten_weights(build_model()))


@parametrize_algo
def test_the_second_model_learns_to_predict_correctness(algo, model_path, tmp_path):
    def accuracy_reward(completion_ids, **kwargs):
        return [float(ids[0] < 12) for ids in completion_ids]

    settings = {"max_steps": 12, "num_generations": 32, "max_completion_length": 2, "learning_rate": 0}
    trainer, lines = run_trainer(algo, model_path(), tmp_path, accuracy_reward, **settings | HIGH_LEARNING_RATES[algo])
    metric, minimum = {"ppo": ("explained_variance", 0.3), "prime": ("prm_accuracy", 0.75)}[algo]
    assert lines[-1][metric] > minimum
    assert torch.equal(flatten_weights(trainer.model), flatten_weights(build_model()))


@parametrize_algo
def test_the_second_model_has_the_policys_activation_checkpointing(algo, model_path, tmp_path):
    trainer, _ = run_trainer(algo, model_path(), tmp_path, **{CHECKPOINTING_FIELD: True})
    model_copy = trainer.second_models[0].model
    assert all(layer.gradient_checkpointing for layer in getattr(model_copy, "backbone", model_copy).base_model.layers)


def test_during_warm_up_the_policy_and_its_optimizer_are_unchanged(model_path, tmp_path):
    settings = {"critic_warmup": 2, "weight_decay": 0.5}
    with pytest.warns(match="only the critic"):
        warmup_trainer, _ = run_trainer("ppo", model_path(), tmp_path / "a", max_steps=2, **settings)
    assert torch.equal(flatten_weights(warmup_trainer.model), flatten_weights(build_model()))
    assert not any(value.any() for state in warmup_trainer.optimizer.state.values() for value in state.values())

    trainer, lines = run_trainer("ppo", model_path(), tmp_path / "b", max_steps=3, **settings)
    assert [("value_loss" in line, "grad_norm" in line) for line in lines] == [(True, False)] * 2 + [(True, True)]
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {4}
    assert {int(state["step"]) for state in trainer.critic.optimizer.state.values()} == {12}
    assert {group["weight_decay"] for group in trainer.critic.optimizer.param_groups} == {0}


@pytest.mark.parametrize("algo", ["ppo", "reinforce_pp"])
def test_one_completion_per_prompt_is_enough(algo, model_path, tmp_path):
    def accuracy_reward(completions, **kwargs):
        return [float("7" in text) for text in completions]

    settings = {"max_steps": 10, "prompts_per_step": 32, "max_completion_length": 4, "learning_rate": 5e-3}
    _, lines = run_trainer(algo, model_path(), tmp_path, accuracy_reward, num_generations=1, **settings)
    assert lines[0]["accuracy"] < 0.4
    assert lines[-1]["accuracy"] > 0.75
    assert "frac_reward_zero_std" not in lines[0]


@parametrize_algo
@pytest.mark.parametrize("exclusion", ["unscored", "truncated"])
def test_a_row_outside_the_loss_does_not_affect_the_second_model(algo, exclusion, model_path, tmp_path):
    def train_weights(name, truncated_reward):
        def accuracy_reward(completion_truncated, **kwargs):
            assert any(completion_truncated)
            return [
                truncated_reward if is_truncated else float(row % 2)
                for row, is_truncated in enumerate(completion_truncated)
            ]

        settings = HIGH_LEARNING_RATES[algo] | {
            "optim": "sgd",
            "mask_truncated_completions": truncated_reward is not None,
        }
        if algo == "prime":
            settings |= {"accuracy_lower": 0, "accuracy_upper": 1, "max_rounds": 1}
        trainer, [line] = run_trainer(algo, model_path(), tmp_path / name, accuracy_reward, **settings)
        assert all(map(math.isfinite, line.values()))
        model = trainer.second_models[0].model
        return flatten_weights(model.head) if algo == "ppo" else flatten_weights(model) - flatten_weights(build_model())

    actual = train_weights("a", None if exclusion == "unscored" else 1.0)
    assert compute_relative_error(actual, train_weights("b", 0.0)) < 1e-2


def test_prime_refills_on_correctness_not_on_the_total_reward(model_path, tmp_path):
    _, [line] = run_trainer("prime", model_path(), tmp_path, [mixed_reward, make_mixed_accuracy_reward(*"3569")])
    assert (line["rounds"], line["hit_round_cap"]) == (3, 0)


def test_at_prime_max_rounds_rejected_groups_affect_neither_model(model_path, tmp_path):
    settings = {"updates_per_step": 1, "optim": "sgd", "prm_learning_rate": 1.0, "max_rounds": 2}
    rewards = [mixed_reward, make_mixed_accuracy_reward("0")]
    capped, [line] = run_trainer("prime", model_path(), tmp_path / "a", rewards, **settings)
    single_group, _ = run_trainer("prime", model_path(), tmp_path / "b", rewards, prompts_per_step=1, **settings)
    assert (line["rounds"], line["hit_round_cap"], line["skipped_rows"]) == (2, 1, 0.75)
    assert compute_relative_error(capped.gradients[0], single_group.gradients[0]) < 1e-5
    changes = [
        flatten_weights(trainer.prm.model) - flatten_weights(build_model()) for trainer in (capped, single_group)
    ]
    assert compute_relative_error(*changes) < 1e-4


def test_a_gradient_that_overflows_is_not_applied(model_path, tmp_path):
    trainer = make_trainer("ppo", model_path(), tmp_path, lambda prompts, **kwargs: [3e38] * len(prompts))
    with pytest.raises(FloatingPointError, match="critic_learning_rate"):
        trainer.train()
    assert not trainer.critic.model.head.weight.any()


def test_a_checkpoint_without_the_second_model_is_not_resumed(model_path, tmp_path):
    settings = {"save_strategy": "steps", "save_only_model": True}
    run_trainer("ppo", model_path(), tmp_path, **settings)
    with pytest.raises(InputError, match="save_only_model"):
        make_trainer("ppo", model_path(), tmp_path, max_steps=2, **settings).train(resume_from_checkpoint=True)
