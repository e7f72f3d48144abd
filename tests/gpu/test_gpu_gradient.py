"""The gradient of the training step on a GPU, against stock TRL's on the same rollout."""

import gc

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig

from helpers import gradients, tiny
from helpers.gradients import compute_trl_gradients, run_our_step
from helpers.tiny import CHECKPOINTING_FIELD, PACKED_ARCHITECTURES, compute_relative_error

pytestmark = pytest.mark.gpu

SMALL_BUDGET, LARGE_BUDGET = 130, 10_000  # a few rows in each micro-batch, and all of them in one
# TRL has no sampler log-probs to correct for, and in bf16 that correction is not 1.
NO_CORRECTION_SETTINGS = {"vllm_importance_sampling_correction": False}


@pytest.fixture
def shared_prefix_prompts(monkeypatch):
    """Give both trainers a prefix of 70 tokens in three of every four prompts."""
    columns, prefix = tiny.build_tiny_dataset()[:], "abcde 0123456:" * 5
    columns["prompt"] = [prefix + text if index % 4 else text for index, text in enumerate(columns["prompt"])]
    for module in (tiny, gradients):
        monkeypatch.setattr(module, "build_tiny_dataset", lambda: Dataset.from_dict(columns))


def check_gradients(path, directory, bf16, variants, has_adapter=False, compile_layers=False):
    """Compare GRPO's gradient with TRL's in fp32, for each `(token_budget, checkpointing)` of `variants`."""

    def make_adapter():
        settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"}
        return LoraConfig(**settings) if has_adapter else None

    def compute_trl_gradient(completions, bf16):
        common_settings = {"use_cpu": False, "bf16": bf16}
        return compute_trl_gradients("grpo", path, directory / "trl", common_settings, completions, make_adapter())[0]

    previous_completions, errors = None, {}
    for budget, checkpointing in variants:
        settings = NO_CORRECTION_SETTINGS | {"token_budget": budget, CHECKPOINTING_FIELD: checkpointing}
        common_settings, name = {"use_cpu": False, "bf16": bf16}, f"token_budget={budget},checkpointing={checkpointing}"
        trainer, completions = run_our_step(
            "grpo", path, directory / name, common_settings, make_adapter(), compile_layers=compile_layers, **settings
        )
        assert trainer.packed
        assert trainer.gradients[0].device.type == "cuda"
        if completions != previous_completions:
            previous_completions, expected = completions, compute_trl_gradient(completions, bf16=False)
            tolerance = (
                2 * compute_relative_error(compute_trl_gradient(completions, bf16=True), expected) if bf16 else 1e-4
            )
        errors[name] = compute_relative_error(trainer.gradients[0], expected), tolerance
    assert all(error < limit for error, limit in errors.values()), f"(relative error, tolerance): {errors}"


@pytest.mark.usefixtures("shared_prefix_prompts")
@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("architecture", PACKED_ARCHITECTURES)
def test_gradient_matches_trl(architecture, bf16, model_path, tmp_path):
    checkpointing = list(PACKED_ARCHITECTURES).index(architecture) % 2 == 0  # the pairs alternate between architectures
    variants = [(SMALL_BUDGET, checkpointing), (LARGE_BUDGET, not checkpointing)]
    check_gradients(model_path(architecture), tmp_path, bf16, variants)


@pytest.mark.usefixtures("shared_prefix_prompts")
@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_lora_gradient_matches_trl(architecture, bf16, model_path, tmp_path):
    check_gradients(
        model_path(architecture), tmp_path, bf16, [(SMALL_BUDGET, True), (LARGE_BUDGET, False)], has_adapter=True
    )


@pytest.mark.usefixtures("shared_prefix_prompts")
@pytest.mark.parametrize("compile_layers", [True], ids=["compiled"])
@pytest.mark.parametrize(
    ("architecture", "has_adapter"),
    [("llama", False), ("mistral_sliding", False), ("llama", True), ("phi3", False), ("mistral3_composite", False)],
    ids=["llama", "mistral_sliding", "lora", "phi3", "mistral3_composite"],
)
def test_compiled_gradient_matches_trl(architecture, has_adapter, compile_layers, model_path, tmp_path):
    variants = [(SMALL_BUDGET, False), (LARGE_BUDGET, True)]
    check_gradients(model_path(architecture), tmp_path, True, variants, has_adapter, compile_layers)


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-4), (True, 0.03)], ids=["fp32", "bf16"])
def test_out_of_memory_retry_keeps_the_gradient(bf16, tolerance, save_model, tmp_path):
    """The activations of one micro-batch take several GB, and the weights take 25 MB."""
    path = save_model(intermediate_size=16_384, num_hidden_layers=4, initializer_range=0.05)
    settings = {"prompts_per_step": 12, "num_generations": 32, "max_completion_length": 48, "sampler_memory_gb": 0.1}
    settings |= {"token_budget": 16_384, CHECKPOINTING_FIELD: False, "skip_zero_advantage": False}

    def compute_gradient(name):
        trainer, completions = run_our_step(
            "dr_grpo", path, tmp_path / name, {"use_cpu": False, "bf16": bf16}, **settings
        )
        trainer.close()
        return trainer.gradients[0].cpu(), completions

    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    expected, expected_completions = compute_gradient("unconstrained")
    required_bytes = torch.cuda.max_memory_allocated() - initial_bytes

    gc.collect()
    torch.cuda.empty_cache()
    limit_bytes = torch.cuda.memory_reserved() + 0.4 * required_bytes
    initial_error_count = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
    try:
        actual, completions = compute_gradient("constrained")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)

    error_count = torch.cuda.memory_stats()["num_ooms"] - initial_error_count
    assert error_count > 0, f"the update fitted in {limit_bytes:.3g} bytes; unconstrained, {required_bytes:.3g}"
    assert completions == expected_completions
    error = compute_relative_error(actual, expected)
    assert error < tolerance, f"relative error {error:.3g} after {error_count} out-of-memory errors"
