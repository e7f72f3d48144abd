"""Complete training runs on a GPU.

Two runs are compared in fp32 only. GPU kernels are not bitwise deterministic, and in bf16 the smallest difference in
the weights changes the next rollout.
"""

import math
from types import SimpleNamespace

import pytest
import torch

from grpo_ext.models.metadata import build_nf4_config
from grpo_ext.trainers import TRAINERS
from helpers.tiny import (
    build_model,
    build_tiny_dataset,
    compute_relative_error,
    flatten_weights,
    make_lora_settings,
    make_mixed_accuracy_reward,
    make_trainer,
    read_jsonl,
)

pytestmark = pytest.mark.gpu

LOGP_GAP = "sampling/sampling_logp_difference/mean"
WIDE_MODEL_CONFIG = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "head_dim": 16,
}  # bitsandbytes quantizes no small tensor
# With AdamW's usual epsilon, a gradient that is only rounding noise moves its weight as far as any other.
FP32_SETTINGS = {"bf16": False, "max_steps": 3, "adam_epsilon": 1e-3, "learning_rate": 3e-3}


def accuracy_reward(completion_ids, **kwargs):
    return [float(sum(ids) % 2) for ids in completion_ids]


def get_trainable_weights(model):
    return torch.cat(
        [parameter.detach().flatten().cpu() for parameter in model.parameters() if parameter.requires_grad]
    )


def run_training(algo, path, directory, rewards=accuracy_reward, **settings):
    """Train, by default for two steps in bf16, and check the run. Returns the trainer and its steps' metrics."""
    settings = {"use_cpu": False, "bf16": True, "max_steps": 2} | settings
    trainer = make_trainer(algo, path, directory, rewards, **settings)
    initial_weights = get_trainable_weights(trainer.model)
    trainer.train()

    weights = get_trainable_weights(trainer.model)
    assert trainer.model.device.type == "cuda"
    assert weights.dtype == torch.float32
    assert weights.isfinite().all()
    assert not torch.equal(weights, initial_weights)
    lines = [line for line in read_jsonl(directory / "metrics.jsonl") if "loss" in line]
    assert lines[-1]["step"] == settings["max_steps"]
    for line in lines:
        assert all(value is not None and math.isfinite(value) for value in line.values()), line
        assert line["grad_norm"] > 0, line
        assert line[LOGP_GAP] < (0.03 if settings["bf16"] else 1e-4), f"{LOGP_GAP}={line[LOGP_GAP]} in {line}"
    return trainer, lines


def check_equal_updates(actual_trainer, expected_trainer):
    """Assert that two trainers, which both started from the default tiny model, made the same weight update."""
    initial_weights = flatten_weights(build_model())
    updates = (flatten_weights(trainer.model).cpu() - initial_weights for trainer in (actual_trainer, expected_trainer))
    error = compute_relative_error(*updates)
    assert error < 2e-3, f"the weight updates have a relative error of {error:.3g}"


def check_reference_equals_policy(algo, first_line):
    """Assert that the policy's and the reference's log-probs are equal in the first step, before any update."""
    if metric := {"grpo": "kl", "prime": "prm_log_ratio"}.get(algo):
        assert first_line[metric] == 0, f"{metric}={first_line[metric]} in the first step"


@pytest.mark.parametrize(
    ("algo", "compile_layers"),
    [
        *(pytest.param(algo, False, id=algo) for algo in TRAINERS),
        *(pytest.param(algo, True, id=f"{algo}-compiled") for algo in ("grpo", "prime")),
    ],
)
def test_algorithm_trains_in_bf16(algo, compile_layers, model_path, tmp_path):
    settings = {"teacher": model_path("qwen3")} if algo == "distill" else {}
    _, lines = run_training(algo, model_path(), tmp_path, compile_layers=compile_layers, **settings)
    assert len(lines) == 2
    check_reference_equals_policy(algo, lines[0])


@pytest.mark.parametrize("algo", ["grpo", "ppo", "prime"])
def test_lora_trains_only_the_adapter(algo, model_path, tmp_path):
    trainer, lines = run_training(algo, model_path(), tmp_path, **make_lora_settings())
    check_reference_equals_policy(algo, lines[0])
    frozen = [
        parameter.detach().flatten().cpu()
        for name, parameter in trainer.model.named_parameters()
        if "lora_" not in name
    ]
    assert torch.equal(torch.cat(frozen), flatten_weights(build_model()))


@pytest.mark.parametrize("algo", ["grpo", "prime"])
def test_qlora_trains_on_4_bit_weights(algo, save_model, tmp_path):
    pytest.importorskip("bitsandbytes")
    arguments = make_lora_settings()["trainer_arguments"] | {
        "quantization_config": build_nf4_config(SimpleNamespace(bf16=True))
    }
    trainer, lines = run_training(algo, save_model(**WIDE_MODEL_CONFIG), tmp_path / "run", trainer_arguments=arguments)
    check_reference_equals_policy(algo, lines[0])
    assert trainer.model.get_base_model().model.layers[0].mlp.up_proj.base_layer.weight.nbytes == 64 * 128 / 2


def test_8_bit_adamw_trains(save_model, tmp_path):
    pytest.importorskip("bitsandbytes")
    trainer, _ = run_training("gpg", save_model(**WIDE_MODEL_CONFIG), tmp_path / "run", optim="adamw_8bit")
    state = trainer.optimizer.state[trainer.model.model.layers[0].mlp.up_proj.weight]
    assert (state["state1"].dtype, state["state2"].dtype) == (torch.uint8, torch.uint8)


@pytest.mark.parametrize("algo", ["grpo", "prime"])
def test_offload_keeps_the_reference_in_host_memory(algo, model_path, tmp_path):
    trainer, lines = run_training(algo, model_path(), tmp_path, offload=True)
    check_reference_equals_policy(algo, lines[0])
    assert {parameter.device.type for parameter in trainer.ref_model.parameters()} == {"cpu"}


def test_offload_does_not_change_the_weights(model_path, tmp_path):
    expected, _ = run_training("grpo", model_path(), tmp_path / "resident", **FP32_SETTINGS)
    actual, _ = run_training("grpo", model_path(), tmp_path / "offloaded", offload=True, **FP32_SETTINGS)
    check_equal_updates(actual, expected)


@pytest.mark.parametrize("algo", ["grpo", "ppo"])
def test_resumed_run_matches_an_uninterrupted_run(algo, model_path, tmp_path):
    settings = FP32_SETTINGS | {"save_strategy": "steps", "save_steps": 2}
    expected, _ = run_training(algo, model_path(), tmp_path / "uninterrupted", **settings)
    checkpoint = str(tmp_path / "uninterrupted" / "checkpoint-2")
    actual, _ = run_training(algo, model_path(), tmp_path / "resumed", resume_from_checkpoint=checkpoint, **settings)
    assert 3 * len(actual.gradients) == len(expected.gradients)  # only the last step ran again
    check_equal_updates(actual, expected)


def test_prefetched_rounds_match_serial_rounds(model_path, tmp_path):
    job = {"algo": "dapo", "path": model_path(), "rewards": make_mixed_accuracy_reward(*"3569")} | FP32_SETTINGS
    serial, serial_lines = run_training(directory=tmp_path / "serial", prefetch_rounds=False, **job)
    prefetched, lines = run_training(directory=tmp_path / "prefetched", prefetch_rounds=True, **job)
    assert lines[0]["rounds"] == 3
    assert lines[0]["prefetched_tokens"] > 0
    assert not any(line.get("prefetched_tokens") for line in serial_lines)
    for metric in ("rounds", "generated_tokens"):
        assert [line[metric] for line in lines] == [line[metric] for line in serial_lines], metric
    check_equal_updates(prefetched, serial)


def test_evaluation_is_greedy_and_does_not_change_training(model_path, tmp_path):
    """Greedy and sampled decoding alternate at the same batch size, so only the sampling settings tell them apart."""
    calls = []

    def record_reward(prompts, completion_ids, **kwargs):
        calls.append(list(zip(prompts, completion_ids, strict=True)))
        return accuracy_reward(completion_ids)

    expected, _ = run_training("grpo", model_path(), tmp_path / "plain", **FP32_SETTINGS)
    settings = {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "trainer_arguments": {"eval_dataset": build_tiny_dataset(10)},
    }
    trainer, _ = run_training("grpo", model_path(), tmp_path / "evaluated", record_reward, **FP32_SETTINGS | settings)
    assert [len(rows) for rows in calls] == [10, 16, 10, 16, 10, 16, 10]
    check_equal_updates(trainer, expected)

    model = build_model()
    model.load_state_dict(trainer.model.state_dict())
    for prompt, ids in calls[-1]:
        inputs = torch.tensor([trainer.processing_class(prompt)["input_ids"]])
        assert ids == model.generate(inputs, do_sample=False, max_new_tokens=12)[0, inputs.size(1) :].tolist(), prompt
