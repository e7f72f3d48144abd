"""The gradient of the real training step against stock TRL's, on the same rollout, in fp32."""

from itertools import product

import pytest
import torch
from peft import LoraConfig

from helpers.gradients import compute_trl_gradients, load_perturbed_model, run_our_step
from helpers.processes import mark_slow
from helpers.tiny import (
    CHECKPOINTING_FIELD,
    PACKED_ARCHITECTURES,
    PADDED_ARCHITECTURES,
    build_tiny_dataset,
    build_tokenizer,
    compute_relative_error,
    mixed_reward,
    read_jsonl,
)

ALGOS, ARCHITECTURES = ["grpo", "dr_grpo", "dapo", "gpg"], ["llama", "qwen2", "qwen3", "mistral_sliding"]


@pytest.fixture(autouse=True)
def allow_rollout_func(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("architecture", ["llama", "mistral_sliding", *mark_slow("qwen2", "qwen3")])
def test_gradient_matches_trl_for_any_budget_skipping_and_checkpointing(algo, architecture, model_path, tmp_path):
    path, expected, first_completions = model_path(architecture), None, None
    # A third of the combinations in each case, so that every algorithm and every architecture covers them all.
    combinations = list(product((True, False), (True, False), (1, 45, 10_000)))
    rotation = ALGOS.index(algo) + ARCHITECTURES.index(architecture)
    for index in range(4):
        skip, checkpointing, budget = combinations[3 * index + (index + rotation) % 3]
        directory = tmp_path / f"{budget}-{skip}-{checkpointing}"
        settings = {"token_budget": budget, "skip_zero_advantage": skip, CHECKPOINTING_FIELD: checkpointing}
        trainer, completions = run_our_step(algo, path, directory, {}, **settings)
        if expected is None:
            first_completions, [expected] = (
                completions,
                compute_trl_gradients(algo, path, tmp_path / "stock", {}, completions),
            )
        assert trainer.packed
        assert completions == first_completions
        assert compute_relative_error(trainer.gradients[0], expected) < 1e-4
        skipped = read_jsonl(directory / "metrics.jsonl")[0]["skipped_rows"]
        if algo != "dapo":  # whose length penalty can separate equal rewards
            assert (skipped > 0) == (skip and algo != "grpo")


@pytest.mark.parametrize("architecture", PACKED_ARCHITECTURES | PADDED_ARCHITECTURES)
def test_gradient_matches_trl_on_every_architecture_and_packing_is_used_only_where_exact(
    architecture, model_path, tmp_path
):
    path = model_path(architecture)
    trainer, completions = run_our_step("grpo", path, tmp_path / "ours", {}, token_budget=60)
    assert trainer.packed == (architecture in PACKED_ARCHITECTURES)
    assert read_jsonl(tmp_path / "ours" / "metrics.jsonl")[0]["sampling/sampling_logp_difference/mean"] < 1e-5
    if architecture == "gpt2":
        return  # TRL pads on the left without position ids, which shifts GPT-2's learned positions
    expected = compute_trl_gradients("grpo", path, tmp_path / "stock", {}, completions)[0]
    assert compute_relative_error(trainer.gradients[0], expected) < 1e-4


@pytest.mark.parametrize(
    ("algo", "architecture", "common_settings", "settings"),
    [
        ("dapo", "llama", {"mask_truncated_completions": True}, {}),
        ("grpo", "llama", {"mask_truncated_completions": True}, {}),
        ("grpo", "llama", {"temperature": 0.7, "top_k": 12}, {}),
        ("grpo", "llama", {"cast_lm_head_to_fp32": True}, {}),
        ("dr_grpo", "llama", {"entropy_coef": 0.05}, {"token_budget": 45}),
        ("dr_grpo", "qwen2_sliding", {"max_completion_length": 80}, {}),
        ("dr_grpo", "llama", {}, {"share_prompts": False, "token_budget": 45}),
        ("dr_grpo", "mixtral", {"router_aux_loss_coef": 0.01}, {}),
        ("dr_grpo", "qwen3_moe", {"router_aux_loss_coef": 0.1}, {}),
        ("dapo", "llama", {"num_iterations": 3, "optim": "sgd", "learning_rate": 0.1, "weight_decay": 0.0}, {}),
        ("rloo", "llama", {}, {"token_budget": 45}),
        ("gspo", "llama", {"num_iterations": 3, "optim": "sgd", "learning_rate": 0.0005}, {"token_budget": 45}),
        ("cispo", "llama", {"num_iterations": 3, "optim": "sgd", "learning_rate": 0.1, "epsilon_high": 1.2}, {}),
    ],
    ids=str,
)
def test_gradient_matches_trl_with_other_settings(algo, architecture, common_settings, settings, model_path, tmp_path):
    path = model_path(architecture)
    trainer, completions = run_our_step(algo, path, tmp_path / "ours", common_settings, **settings)
    expected = compute_trl_gradients(algo, path, tmp_path / "stock", common_settings, completions)
    for gradient, reference in zip(trainer.gradients, expected, strict=True):
        assert compute_relative_error(gradient, reference) < 1e-4
    if "router_aux_loss_coef" in common_settings:
        assert read_jsonl(tmp_path / "ours" / "metrics.jsonl")[0]["aux_loss"] >= 2  # a balanced router gives 2
    if "num_iterations" in common_settings:
        assert read_jsonl(tmp_path / "ours" / "metrics.jsonl")[0]["clip_ratio/region_mean"] > 0


@pytest.mark.parametrize("temperatures", [{}, *mark_slow({"sapo_temperature_pos": 3.0, "sapo_temperature_neg": 0.5})])
def test_sapo_gradient_matches_trl_off_policy(temperatures, model_path, tmp_path):
    settings = {"num_iterations": 3, "optim": "sgd", "learning_rate": 0.3} | temperatures
    trainer, completions = run_our_step("sapo", model_path(), tmp_path / "ours", settings, token_budget=45)
    expected = compute_trl_gradients("sapo", model_path(), tmp_path / "stock", settings, completions)
    assert compute_relative_error(expected[2], expected[0]) > 0.1
    for gradient, reference in zip(trainer.gradients, expected, strict=True):
        assert compute_relative_error(gradient, reference) < 1e-4


def test_gradient_matches_trl_with_lora(model_path, tmp_path):
    def make_lora_config():
        return LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")

    trainer, completions = run_our_step(
        "grpo", model_path(), tmp_path / "ours", {}, make_lora_config(), **{CHECKPOINTING_FIELD: True}
    )
    expected = compute_trl_gradients("grpo", model_path(), tmp_path / "stock", {}, completions, make_lora_config())
    assert trainer.packed
    assert compute_relative_error(trainer.gradients[0], expected[0]) < 1e-4


def test_several_updates_follow_a_plain_loop_over_disjoint_mini_batches(model_path, tmp_path):
    """TRL shuffles rows between updates, so here the reference is DAPO written out, one row at a time."""
    settings = {"optim": "sgd", "learning_rate": 0.2, "overlong_factor": 0.0, "weight_decay": 0.0, "max_grad_norm": 0.5}
    trainer, completions = run_our_step(
        "dapo", model_path(), tmp_path, {}, updates_per_step=3, token_budget=45, **settings
    )

    model, examples = load_perturbed_model(model_path()), build_tiny_dataset()[:4]
    prompts = [ids for ids in build_tokenizer()(examples["prompt"])["input_ids"] for _ in range(4)]
    rewards = torch.tensor(mixed_reward(completions, [answer for answer in examples["answer"] for _ in range(4)])).view(
        4, 4
    )
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()

    def compute_logps(row):
        logits = model(torch.tensor([prompts[row] + completions[row]])).logits[0, len(prompts[row]) - 1 : -1]
        return logits.log_softmax(-1)[range(len(logits)), completions[row]]

    old_logps, optimizer = (
        [compute_logps(row).detach() for row in range(16)],
        torch.optim.SGD(model.parameters(), lr=0.2),
    )
    for rows in (range(6), range(6, 11), range(11, 16)):
        ratios = {row: (compute_logps(row) - old_logps[row]).exp() for row in rows}
        objectives = [
            torch.minimum(ratio * advantages[row], ratio.clamp(0.8, 1.28) * advantages[row])
            for row, ratio in ratios.items()
        ]
        optimizer.zero_grad()
        (-torch.cat(objectives).mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()

    initial, actual, expected = (
        torch.nn.utils.parameters_to_vector(module.parameters())
        for module in (load_perturbed_model(model_path()), trainer.model, model)
    )
    assert compute_relative_error(actual - initial, expected - initial) < 1e-4
    [line] = read_jsonl(tmp_path / "metrics.jsonl")
    assert line["clip_ratio/region_mean"] > 0
    assert line["grad_clipped"] > 0
