"""What the newer model families need beyond the tests that run on every architecture."""

import pytest
import torch
from peft import LoraConfig

from grpo_ext.validation import InputError
from helpers.gradients import load_perturbed_model, run_our_step
from helpers.tiny import (
    CHECKPOINTING_FIELD,
    FAMILY_ARCHITECTURES,
    build_model,
    build_tiny_dataset,
    build_tokenizer,
    compute_relative_error,
    mixed_reward,
    read_jsonl,
    run_trainer,
)


def list_rows(completions):
    prompts = build_tokenizer()(build_tiny_dataset()[:4]["prompt"])["input_ids"]
    return [(prompts[index // 4], completion) for index, completion in enumerate(completions)]


@pytest.mark.slow
@pytest.mark.parametrize("has_adapter", [False, True])
@pytest.mark.parametrize("architecture", FAMILY_ARCHITECTURES)
def test_checkpointed_packed_gradient_equals_the_padded_one(architecture, has_adapter, model_path, tmp_path):
    gradients = []
    for share_prompts in (True, False):
        lora = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
        settings = {"share_prompts": share_prompts, "token_budget": 45, CHECKPOINTING_FIELD: share_prompts}
        directory = tmp_path / str(share_prompts)
        trainer, _ = run_our_step(
            "grpo", model_path(architecture), directory, {}, lora if has_adapter else None, **settings
        )
        assert trainer.packed == share_prompts
        gradients += trainer.gradients
    assert compute_relative_error(*gradients) < 1e-4


@pytest.mark.parametrize("share_prompts", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_each_row_gets_the_long_rope_of_its_own_length(share_prompts, tmp_path):
    build_model("phi3", original_max_position_embeddings=12).save_pretrained(tmp_path / "model")
    trainer, completions = run_our_step(
        "dr_grpo",
        str(tmp_path / "model"),
        tmp_path / "run",
        {},
        share_prompts=share_prompts,
        vllm_importance_sampling_correction=False,
    )
    model, rows = load_perturbed_model(str(tmp_path / "model")), list_rows(completions)
    assert {len(prompt) + len(ids) - 1 > 12 for prompt, ids in rows} == {False, True}
    answers = [answer for answer in build_tiny_dataset()[:4]["answer"] for _ in range(4)]
    rewards = torch.tensor(mixed_reward(completions, answers)).view(4, 4)
    for (prompt, ids), advantage in zip(rows, (rewards - rewards.mean(1, keepdim=True)).flatten(), strict=True):
        logits = model(torch.tensor([prompt + ids[:-1]])).logits[0, len(prompt) - 1 :]
        (-advantage * logits.log_softmax(1)[range(len(ids)), ids].sum() / (16 * 12)).backward()
    expected = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    assert compute_relative_error(trainer.gradients[0], expected) < 1e-4


@pytest.mark.parametrize("architecture", ["qwen3_moe", pytest.param("mixtral", marks=pytest.mark.slow)])
def test_router_balance_counts_every_token_of_every_row(architecture, model_path, tmp_path):
    settings = {"token_budget": 45, "skip_zero_advantage": False, CHECKPOINTING_FIELD: True}
    _, completions = run_our_step("dr_grpo", model_path(architecture), tmp_path, {}, **settings)
    model, counts = load_perturbed_model(model_path(architecture)), torch.zeros(2, 4)
    for prompt, ids in list_rows(completions):
        logits = torch.stack(model(torch.tensor([prompt + ids[:-1]]), output_router_logits=True).router_logits)
        counts += torch.nn.functional.one_hot(logits.topk(2).indices, 4).sum(dim=(1, 2))
    [line] = read_jsonl(tmp_path / "metrics.jsonl")
    assert line["router/max_load"] == pytest.approx((counts.amax(1) / counts.mean(1)).mean().item())
    assert line["router/unused_experts"] == 0
    assert "aux_loss" not in line


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["qwen3_5_text", "lfm2", "qwen3_moe", "gemma4_text"])
def test_an_update_that_skips_every_row_has_a_zero_gradient(architecture, model_path, tmp_path):
    _, [line] = run_trainer("dr_grpo", model_path(architecture), tmp_path, lambda prompts, **_: [1.0] * len(prompts))
    assert (line["skipped_rows"], line["grad_norm"]) == (1, 0)


def test_compilation_is_rejected_for_a_model_that_does_not_support_it(model_path, tmp_path, monkeypatch):
    monkeypatch.setattr("grpo_ext.hardware.has_cuda_kernels", lambda device: True)
    with pytest.raises(InputError, match="compile_layers=true is not supported for lfm2"):
        run_our_step("dr_grpo", model_path("lfm2"), tmp_path, {}, compile_layers=True)
