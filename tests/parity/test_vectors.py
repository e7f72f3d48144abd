"""The normative reference numbers for every algorithm."""

import json
import math

import pytest
import torch

from grpo_ext.rollout import Completion
from grpo_ext.rollout.dynamic_sampling import select_groups
from grpo_ext.rollout.groups import Rollout, RolloutGroup
from grpo_ext.trainers import TRAINERS
from grpo_ext.trainers.dapo import is_mixed, overlong_penalty
from grpo_ext.trainers.maths import losses, process_rewards, returns
from grpo_ext.trainers.maths.advantages import gpg_alpha, group_advantages, leave_one_out
from grpo_ext.trainers.prime import prime_returns
from helpers.tiny import CASES_DIRECTORY

VECTORS = json.loads((CASES_DIRECTORY / "algorithm_vectors.json").read_text())
ENTRIES = [entry for entry in VECTORS["entries"] if entry["use"] == "normative"]
LOSS_TYPES = {"seq_mean": "grpo", "const": "dr_grpo", "token_mean": "dapo"}


def make_tensor(values):
    return torch.tensor([math.nan if value is None else value for value in values], dtype=torch.float64)


def make_groups(rewards, size):
    rows = [Completion([1], [0.0], False)] * size
    return [RolloutGroup({}, [1], rows, [], r[:, None], r, r, {}) for r in make_tensor(rewards).split(size)]


def make_modelless_trainer(algo, **settings):
    """Return a trainer of `algo` without a model, which its advantage, loss and refill hooks do not need."""
    trainer = object.__new__(TRAINERS[algo])
    trainer.args, trainer.step_metrics = trainer.config_class(**settings), {}
    return trainer


def compute_loss_and_gradient(loss, inputs):
    return {"loss": loss, "grad": torch.autograd.grad(loss, inputs)[0]}


def run_group_advantage(rewards, G, method, eps=None):
    if method == "rloo":
        return {"advantages": leave_one_out(make_tensor(rewards), G)}
    return {"advantages": group_advantages(make_tensor(rewards), G, scale=method == "std")}


def run_gpg_rollout(rounds, G, threshold, f_norm, world_size):
    trainer = make_modelless_trainer("gpg", num_generations=G, valid_threshold=threshold, scale_rewards=f_norm == "std")
    round_groups = [make_groups(rewards, G) for rewards in rounds]
    group_indices = {id(group): [r, g] for r, groups in enumerate(round_groups) for g, group in enumerate(groups)}
    selection = select_groups(round_groups.__getitem__, trainer.refill())
    rollout = Rollout(selection.groups, selection.trained_groups, mask_truncated=False)
    assert rollout.loss_mask.all()
    scaled, alpha = trainer.advantages(rollout), gpg_alpha(rollout.rewards, G)
    return {
        "rounds_used": selection.rounds,
        "selected": [group_indices[id(group)] for group in selection.groups],
        "advantages": scaled / alpha,
        "inverse_alpha": 1 / alpha if scaled.any() else 0,
        "scaled_advantages": scaled,
    }


def run_gpg_loss(logp, mask, advantages, inverse_alpha):
    logps = make_tensor(logp).requires_grad_()
    token_losses = losses.compute_policy_gradient_loss(logps, make_tensor(advantages)[:, None] / inverse_alpha)
    return compute_loss_and_gradient(
        (losses.compute_token_weights(make_tensor(mask), "dapo", 0) * token_losses).sum(), logps
    )


def run_policy_loss(logp, old_logp, mask, advantages, agg, eps_low, eps_high, world_size=1, grad_accum=1, **options):
    assert not options.get("kl_times_ratio")
    trainer = make_modelless_trainer("gspo" if options.get("level") == "sequence" else options.get("surrogate", "grpo"))
    trainer.epsilon_low, trainer.epsilon_high = eps_low, eps_high
    logps, mask, advantages = (
        make_tensor(logp).requires_grad_(),
        make_tensor(mask),
        make_tensor(advantages).view(len(mask), -1),
    )
    old_logps = logps.detach() if old_logp is None else make_tensor(old_logp)
    weights = losses.compute_token_weights(mask, LOSS_TYPES[agg], options.get("L_max"))
    loss = 0
    for rows in torch.arange(len(mask)).chunk(world_size * grad_accum):
        token_losses, _ = trainer.token_loss(logps[rows], old_logps[rows], advantages[rows], mask[rows])
        if "beta" in options:
            kl = losses.compute_kl_penalty(logps[rows], make_tensor(options["ref_logp"])[rows])
            token_losses = token_losses + options["beta"] * kl
        loss = loss + (weights[rows] * token_losses).sum()
    return compute_loss_and_gradient(loss, logps)


def run_soft_overlong(lengths, L_max, L_cache, factor):
    return {"penalty": overlong_penalty([[0] * length for length in lengths], L_max, L_cache, factor)}


def run_dynamic_sampling(metric, G):
    return {"keep": [is_mixed(group) for group in make_groups(metric, G)]}


def run_ppo_token_rewards(scores, old_logp, ref_logp, mask, kl_coef):
    penalty = kl_coef * (make_tensor(old_logp) - make_tensor(ref_logp))
    return {"token_rewards": returns.token_rewards(make_tensor(scores), penalty, make_tensor(mask).bool())}


def run_gae(token_rewards, values, mask, gamma, lam):
    values, mask = make_tensor(values), make_tensor(mask).bool()
    raw = returns.gae(make_tensor(token_rewards), values, mask, gamma, lam)
    return {"raw_advantages": raw, "returns": raw + values * mask, "advantages": returns.whiten(raw, mask)}


def run_value_loss(vpreds, old_values, returns, mask, clip):
    values = make_tensor(vpreds).requires_grad_()
    token_losses = losses.compute_value_loss(values, make_tensor(old_values), make_tensor(returns), clip)
    return compute_loss_and_gradient(
        (losses.compute_token_weights(make_tensor(mask), "dapo", 0) * token_losses).sum(), values
    )


def run_reinforce_pp(token_rewards, mask, gamma):
    mask = make_tensor(mask).bool()
    return {"advantages": returns.whiten(returns.discounted_returns(make_tensor(token_rewards), mask, gamma), mask)}


def run_prime_ce(prm_logp, ref_logp, mask, labels, beta):
    logps = make_tensor(prm_logp).requires_grad_()
    row_losses = process_rewards.compute_prm_loss(
        logps, make_tensor(ref_logp), make_tensor(mask), make_tensor(labels), beta
    )
    return compute_loss_and_gradient(row_losses.mean(), logps)


def run_prime_advantage(prm_logp, ref_logp, mask, labels, G, beta, variant):
    log_ratios, mask = make_tensor(prm_logp) - make_tensor(ref_logp), make_tensor(mask).bool()
    process = process_rewards.compute_process_rewards(log_ratios, mask)
    raw = prime_returns(make_tensor(labels), process, mask, G)
    return {
        "raw_process": log_ratios * mask,
        "process": process,
        "returns": raw,
        "advantages": returns.whiten(raw, mask),
    }


def run_prime_filter(labels, G, lower, upper):
    rule = make_modelless_trainer("prime", num_generations=G, accuracy_lower=lower, accuracy_upper=upper).refill()
    return {"keep": [rule.keeps(group) for group in make_groups(labels, G)]}


# Each function takes an entry's `inputs`, and returns the keys of its `expected`.
FUNCTIONS_BY_KIND = {
    "group_advantage": run_group_advantage,
    "gpg_rollout": run_gpg_rollout,
    "gpg_loss": run_gpg_loss,
    "policy_loss": run_policy_loss,
    "soft_overlong": run_soft_overlong,
    "dynamic_sampling": run_dynamic_sampling,
    "ppo_token_rewards": run_ppo_token_rewards,
    "gae": run_gae,
    "value_loss": run_value_loss,
    "reinforce_pp": run_reinforce_pp,
    "prime_ce": run_prime_ce,
    "prime_advantage": run_prime_advantage,
    "prime_filter": run_prime_filter,
    "accumulated_loss": run_policy_loss,
}


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry["id"])
def test_normative_vector(entry):
    results = FUNCTIONS_BY_KIND[entry["kind"]](**entry["inputs"])
    for name, expected in entry["expected"].items():
        actual, expected = (torch.as_tensor(value, dtype=torch.float64) for value in (results[name], expected))
        torch.testing.assert_close(actual, expected, atol=entry.get("atol", VECTORS["atol"]), rtol=VECTORS["rtol"])
