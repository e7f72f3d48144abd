"""Tests of training with QLoRA."""

import inspect

import pytest
import torch
from check_gpu import parity_reward, prepare_job_from_overrides
from safetensors.torch import load_file

from helpers.processes import mark_slow
from helpers.tiny import build_model, build_tokenizer, drop_time_metrics, read_jsonl


@pytest.mark.parametrize("algo", ["ppo", *mark_slow("grpo", "prime")])
def test_qlora_trains_adapters_on_4_bit_weights_and_resumes(algo, run, tiny_job, tmp_path):
    pytest.importorskip("bitsandbytes")
    build_model(hidden_size=64, intermediate_size=128, head_dim=16).save_pretrained(tmp_path / "wide")
    build_tokenizer().save_pretrained(tmp_path / "wide")
    job = [*tiny_job, "model.name=wide", f"algo={algo}", "peft=qlora", "data=arithmetic", "num_generations=4"]
    job += [
        "steps=3",
        "save_every=2",
        "learning_rate=1e-2",
        f"reward.accuracy.function={inspect.getfile(parity_reward)}:parity_reward",
    ]
    run(*job, "output_dir=a")
    run(*job, "output_dir=b", "trainer.resume_from_checkpoint=a/checkpoint-2")

    lines = [drop_time_metrics(read_jsonl(tmp_path / name / "metrics.jsonl")) for name in "ab"]
    assert lines[0][-2:] == lines[1][-2:]
    assert lines[0][-2]["sampling/sampling_logp_difference/mean"] < 0.05
    original, resumed = (load_file(tmp_path / name / "model" / "adapter_model.safetensors") for name in "ab")
    assert all(
        torch.equal(weight, resumed[name]) and weight.any() and weight.dtype == torch.float32
        for name, weight in original.items()
    )
    layer = prepare_job_from_overrides([*job, "output_dir=c"]).make_trainer().model.get_base_model().model.layers[0]
    assert layer.mlp.up_proj.base_layer.weight.nbytes == 64 * 128 / 2
