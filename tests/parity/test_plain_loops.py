"""The algorithms that stock TRL lacks, against the same algorithm written out one row and one token at a time."""

import pytest
import torch
from torch.nn.functional import binary_cross_entropy

from helpers.tiny import (
    CHECKPOINTING_FIELD,
    build_model,
    build_tiny_dataset,
    build_tokenizer,
    compute_relative_error,
    flatten_weights,
    run_trainer,
)

ROW_COUNT, GROUP_SIZE, STEP_COUNT = 16, 4, 3
MINI_BATCHES = [range(initial, initial + 4) for initial in range(0, ROW_COUNT, 4)]
POLICY_SETTINGS = {"optim": "sgd", "learning_rate": 0.05, "max_steps": STEP_COUNT}
parametrize_layouts = pytest.mark.parametrize(
    "layout", [{"token_budget": 30, CHECKPOINTING_FIELD: True}, {"share_prompts": False}], ids=["packed", "padded"]
)


def train_and_record_rows(algo, path, directory, **settings):
    """Train, and return the trainer, its metrics and each step's rows as (prompt, completion, label, reward)."""
    steps = []

    def accuracy_reward(prompts, completion_ids, **kwargs):
        labels = [float(sum(ids) % 2) for ids in completion_ids]
        rewards = [label + len(ids) / 20 for label, ids in zip(labels, completion_ids, strict=True)]
        steps.append(list(zip(build_tokenizer()(prompts)["input_ids"], completion_ids, labels, rewards, strict=True)))
        return labels

    def length_reward(completion_ids, **kwargs):
        return [len(ids) / 20 for ids in completion_ids]

    trainer, lines = run_trainer(algo, path, directory, [accuracy_reward, length_reward], **POLICY_SETTINGS | settings)
    assert len(steps) == STEP_COUNT == len(build_tiny_dataset()) / GROUP_SIZE
    return trainer, lines, steps


def compute_logps(model, row):
    prompt, completion, *_ = row
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(completion)), completion]


def whiten_rows(rows):
    tokens = torch.cat(rows)
    return [(row - tokens.mean()) / (tokens.var() + 1e-8).sqrt() for row in rows]


def take_sgd_step(model, losses, learning_rate, max_norm=1.0):
    model.zero_grad()
    loss = torch.cat(losses).mean()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    torch.optim.SGD(model.parameters(), lr=learning_rate).step()
    return loss.item()


def update_policy(policy, rows, advantages):
    old = [compute_logps(policy, row).detach() for row in rows]
    for batch in MINI_BATCHES:
        ratios = {i: (compute_logps(policy, rows[i]) - old[i]).exp() for i in batch}
        objectives = [
            torch.minimum(ratio * advantages[i], ratio.clamp(0.8, 1.2) * advantages[i]) for i, ratio in ratios.items()
        ]
        take_sgd_step(policy, [-objective for objective in objectives], 0.05)


@torch.no_grad()
def compute_token_rewards(policy, row, beta):
    rewards = -beta * (compute_logps(policy, row) - compute_logps(build_model(), row))
    rewards[-1] += row[3]
    return rewards


def assert_same_change(actual, expected, initial):
    initial = flatten_weights(initial)
    assert compute_relative_error(flatten_weights(actual) - initial, flatten_weights(expected) - initial) < 1e-3


def build_critic():
    head = torch.nn.Linear(32, 1)
    head.weight.data.zero_(), head.bias.data.zero_()
    return torch.nn.ModuleList([build_model().model, head])


@parametrize_layouts
@pytest.mark.parametrize(
    "settings", [{}, {"gamma": 0.9, "lam": 0.8, "beta": 0.3, "cliprange_value": 0.05, "critic_warmup": 1}], ids=str
)
def test_ppo_matches_a_plain_loop(layout, settings, model_path, tmp_path):
    trainer, lines, steps = train_and_record_rows(
        "ppo", model_path(), tmp_path, critic_learning_rate=0.1, **layout | settings
    )
    paper_settings = {"gamma": 1, "lam": 1, "beta": 0, "cliprange_value": 0.5, "critic_warmup": 0}
    gamma, lam, beta, clip, warmup = (paper_settings | settings).values()
    policy, critic = build_model(), build_critic()

    def compute_values(row):
        prompt, completion, *_ = row
        return critic[1](critic[0](torch.tensor([prompt + completion])).last_hidden_state)[0, len(prompt) - 1 : -1, 0]

    for step, (rows, line) in enumerate(zip(steps, lines, strict=True)):
        old = [compute_values(row).detach() for row in rows]
        advantages = [compute_token_rewards(policy, row, beta) - value for row, value in zip(rows, old, strict=True)]
        for advantage, value in zip(advantages, old, strict=True):
            for t in reversed(range(len(value) - 1)):
                advantage[t] += gamma * value[t + 1] + gamma * lam * advantage[t + 1]
        returns = [advantage + value for advantage, value in zip(advantages, old, strict=True)]

        def compute_value_loss(new, old, target):
            return torch.maximum((new - target) ** 2, (old + (new - old).clamp(-clip, clip) - target) ** 2) / 2

        losses = [
            take_sgd_step(critic, [compute_value_loss(compute_values(rows[i]), old[i], returns[i]) for i in batch], 0.1)
            for batch in MINI_BATCHES
        ]
        assert line["value_loss"] == pytest.approx(sum(losses) / 4, rel=1e-3)
        unexplained = torch.cat(advantages).var() / torch.cat(returns).var()
        assert line["explained_variance"] == pytest.approx(1 - unexplained.item(), abs=1e-3)
        if step >= warmup:
            update_policy(policy, rows, whiten_rows(advantages))

    assert_same_change(trainer.critic.model, critic, build_critic())
    assert_same_change(trainer.model, policy, build_model())


@parametrize_layouts
def test_prime_matches_a_plain_loop(layout, model_path, tmp_path):
    settings = {"prm_learning_rate": 0.5, "accuracy_lower": 0, "accuracy_upper": 1}
    trainer, lines, steps = train_and_record_rows("prime", model_path(), tmp_path, **layout | settings)
    policy, prm, reference = build_model(), build_model(), build_model()

    def compute_log_ratios(row):
        return compute_logps(prm, row) - compute_logps(reference, row).detach()

    def compute_prm_loss(row):
        return binary_cross_entropy((0.05 * compute_log_ratios(row).sum()).sigmoid(), torch.tensor(row[2]))[None]

    def compute_suffix_sums(tokens):
        return tokens.flip(0).cumsum(0).flip(0)

    for rows, line in zip(steps, lines, strict=True):
        q = [compute_log_ratios(row).detach() for row in rows]
        losses = [
            take_sgd_step(prm, [compute_prm_loss(rows[i]) for i in batch], 0.5, max_norm=10) for batch in MINI_BATCHES
        ]
        assert line["prm_loss"] == pytest.approx(sum(losses) / 4, rel=1e-3)
        process = [row_q / (max(compute_suffix_sums(other).abs().max() for other in q) + 1e-6) for row_q in q]
        returns, wins = [], []
        for i, row in enumerate(rows):
            group = range(i - i % GROUP_SIZE, i - i % GROUP_SIZE + GROUP_SIZE)
            outcome = row[3] - sum(rows[j][3] for j in group if j != i) / (GROUP_SIZE - 1)
            returns.append(
                outcome
                + compute_suffix_sums(
                    (GROUP_SIZE * process[i] - sum(process[j].mean() for j in group)) / (GROUP_SIZE - 1)
                )
            )
            wins += [((q[i].sum() - q[j].sum()).sign().item() + 1) / 2 for j in group if row[2] > rows[j][2]]
        assert line["prm_accuracy"] == pytest.approx(sum(wins) / len(wins))
        update_policy(policy, rows, whiten_rows(returns))

    assert_same_change(trainer.prm.model, prm, build_model())
    assert_same_change(trainer.model, policy, build_model())
    assert torch.equal(flatten_weights(trainer.ref_model), flatten_weights(reference))


def test_reinforce_pp_matches_a_plain_loop(model_path, tmp_path):
    trainer, _, steps = train_and_record_rows("reinforce_pp", model_path(), tmp_path, gamma=0.9, beta=0.3)
    policy = build_model()
    for rows in steps:
        returns = [compute_token_rewards(policy, row, 0.3) for row in rows]
        for row in returns:
            for t in reversed(range(len(row) - 1)):
                row[t] += 0.9 * row[t + 1]
        update_policy(policy, rows, whiten_rows(returns))
    assert_same_change(trainer.model, policy, build_model())


def test_rloo_with_kl_in_its_reward_matches_a_plain_loop(model_path, tmp_path):
    trainer, _, steps = train_and_record_rows("rloo", model_path(), tmp_path, beta=0.3)
    policy = build_model()
    for rows in steps:
        rewards = torch.stack([compute_token_rewards(policy, row, 0.3).sum() for row in rows]).view(-1, GROUP_SIZE)
        advantages = (rewards - (rewards.sum(dim=1, keepdim=True) - rewards) / (GROUP_SIZE - 1)).flatten()
        take_sgd_step(
            policy, [-advantages[i, None] * compute_logps(policy, row).sum() / 12 for i, row in enumerate(rows)], 0.05
        )
    assert_same_change(trainer.model, policy, build_model())
