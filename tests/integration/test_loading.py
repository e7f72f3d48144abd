"""Tests that `export`, `evaluate` and `chat` load the trained weights, and run no untrusted code."""

import gc
import json
import shutil
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from check_gpu import prepare_job_from_overrides
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from grpo_ext import chat, evaluate, export, hardware
from grpo_ext.evaluation.model import EvaluatedModel
from grpo_ext.inference.model_source import find_single_model_source
from grpo_ext.inference.pretrained_policy import PretrainedPolicy
from grpo_ext.launch.trainer_config import _get_scaling_fields
from grpo_ext.models.loading import MissingWeightsError
from grpo_ext.validation import InputError
from helpers.composites import COMPOSITE_TYPES, save_composite
from helpers.hub_server import INPUT_IDS, hub_repositories  # noqa: F401
from helpers.processes import mark_slow
from helpers.tiny import (
    PACKED_ARCHITECTURES,
    PADDED_ARCHITECTURES,
    build_model,
    build_tokenizer,
    make_lora_settings,
    make_trainer,
)

# The other architectures use the same loading code.
_FAMILIES = ("llama", "gemma3", "mixtral", "gemma4_text", "composite_qwen3_5", "composite_mistral3")
_ALL_FAMILIES = (*PACKED_ARCHITECTURES, *PADDED_ARCHITECTURES, *(f"composite_{name}" for name in COMPOSITE_TYPES))


def save_checkpoint(family, directory):
    if family.startswith("composite_"):
        return save_composite(family.removeprefix("composite_"), directory)
    build_model(family).save_pretrained(directory)
    build_tokenizer().save_pretrained(directory)
    return str(directory)


@torch.no_grad()
def assert_loaded_logits_match_trainer(trainer, run, directory):
    expected = trainer.model.eval()(INPUT_IDS).logits
    run(f"run={directory}", command=export)
    architecture = getattr(transformers, AutoConfig.from_pretrained(directory / "export").architectures[0])
    source = find_single_model_source(str(directory))
    # `chat` uses `PretrainedPolicy`, and `evaluate` uses this subclass.
    assert EvaluatedModel.load_for_inference is PretrainedPolicy.load_for_inference
    for model in (architecture.from_pretrained(directory / "export"), PretrainedPolicy(source).load_for_inference()):
        torch.testing.assert_close(model(INPUT_IDS).logits, expected, atol=2e-4, rtol=0)
    untrained_model = PretrainedPolicy(source.get_untrained_source()).load_for_inference()
    assert (untrained_model(INPUT_IDS).logits - expected).abs().max() > 0.01


@pytest.mark.parametrize("has_adapter", [False, True])
@pytest.mark.parametrize(
    "family",
    [*_FAMILIES, *mark_slow(*(name for name in _ALL_FAMILIES if name not in _FAMILIES))],
)
def test_every_command_reproduces_the_trainer_logits(family, has_adapter, run, tmp_path):
    settings = make_lora_settings() if has_adapter else {}
    if has_adapter and family == "mamba_recurrent":  # PEFT rejects an adapter on Mamba's `out_proj`
        settings["trainer_arguments"]["peft_config"].target_modules = {"in_proj", "x_proj"}
    trainer = make_trainer("dr_grpo", save_checkpoint(family, tmp_path / "base"), tmp_path / "run", **settings)
    trainer.train()
    assert_loaded_logits_match_trainer(trainer, run, tmp_path / "run")


def test_adapter_trained_on_a_composite_language_model_loads_on_that_submodel(run, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_checkpoint("composite_qwen3_5", tmp_path / "base"))
    trainer = make_trainer("dr_grpo", model, tmp_path / "run", **make_lora_settings())
    trainer.train()
    assert_loaded_logits_match_trainer(trainer, run, tmp_path / "run")


@pytest.mark.parametrize("family", ["gemma4_text", "composite_qwen3_5"])
def test_the_commands_train_and_evaluate_other_families(family, run, tiny_job, odd_reward, tmp_path, capsys):
    base = save_checkpoint(family, tmp_path / "base")
    run(*tiny_job, odd_reward, f"model.name={base}", "data=arithmetic", "peft=lora", "steps=1", "output_dir=run")
    run("run=run", command=evaluate)
    assert "(untrained)" in capsys.readouterr().out


def remove_weight(path):
    weights = load_file(path)
    del weights[next(name for name in weights if "down_proj" in name)]
    save_file(weights, path, {"format": "pt"})


def test_missing_weight_raises_an_error(tmp_path):
    base = save_checkpoint("llama", tmp_path / "base")
    make_trainer("dr_grpo", base, tmp_path / "run", **make_lora_settings()).train()
    remove_weight(tmp_path / "run" / "model" / "adapter_model.safetensors")
    with pytest.raises(MissingWeightsError, match=r"adapter.*down_proj"):
        PretrainedPolicy(find_single_model_source(str(tmp_path / "run"))).load_for_inference()
    remove_weight(tmp_path / "base" / "model.safetensors")
    with pytest.raises(MissingWeightsError, match=r"lacks 1 .*down_proj"):
        make_trainer("dr_grpo", base, tmp_path / "other")


@pytest.mark.parametrize("has_identity", [True, False])
def test_base_model_is_found_after_its_run_is_extended(has_identity, run, model_path, tmp_path):
    save_settings, base = {"save_strategy": "steps", "save_steps": 1}, str(tmp_path / "first" / "model")
    make_trainer("dr_grpo", model_path(), tmp_path / "first", **save_settings).train()
    trainer = make_trainer("dr_grpo", base, tmp_path / "second", **save_settings, **make_lora_settings())
    trainer.train()
    if not has_identity:  # format version 1 does not require this file
        (tmp_path / "second" / "model" / "base_weights.json").unlink()
    make_trainer("dr_grpo", model_path(), tmp_path / "first", max_steps=2, **save_settings).train(True)
    assert_loaded_logits_match_trainer(trainer, run, tmp_path / "second")
    untrained_source = find_single_model_source(str(tmp_path / "second")).get_untrained_source()
    assert PretrainedPolicy(untrained_source).weights_path == f"{base}-1"

    with pytest.raises(InputError, match="no longer holds the weights"):
        make_trainer("dr_grpo", base, tmp_path / "second", max_steps=2, **save_settings, **make_lora_settings()).train(
            True
        )
    if has_identity:
        shutil.rmtree(f"{base}-1")
    else:
        Path(f"{base}-1", "model.safetensors").touch()
    with pytest.raises(SystemExit, match="no longer holds the weights"):
        run("run=second", "output_dir=again", command=export)


def test_moved_run_executes_its_code_only_with_trust_run_code(run, tiny_job, odd_reward, tmp_path):
    job = [*tiny_job, odd_reward, "data=arithmetic", "steps=1"]
    run(*job, "output_dir=rewards")
    run(*job, "output_dir=remote", "trainer.trust_remote_code=true")
    run("run=remote", command=export)
    for name in ("rewards", "remote"):
        shutil.move(tmp_path / name, tmp_path / f"downloaded_{name}")
    for command in (chat, export):
        with pytest.raises(SystemExit, match=r"trust_remote_code.*trust_run_code=true"):
            run("run=downloaded_remote", command=command)
    for path in ("downloaded_rewards", "downloaded_rewards/model"):
        with pytest.raises(SystemExit, match=r"odd.py:odd.*trust_run_code=true"):
            run(f"run={path}", command=evaluate)
    run("run=downloaded_rewards", command=export)  # an export calls no reward function
    run("run=downloaded_remote", "trust_run_code=true", command=evaluate)
    assert list((tmp_path / "downloaded_remote" / "evaluations").iterdir())


def test_push_to_hub_sends_only_model_files_to_a_private_repository(model_path, tmp_path, request):
    base, repositories = model_path(), request.getfixturevalue("hub_repositories")
    settings = {"push_to_hub": True, "save_strategy": "steps", "save_steps": 1}
    repositories["me/open"] = {"private": False, "files": {}}
    with pytest.raises(InputError, match=r"is public.*hub_private_repo=false"):
        make_trainer("dr_grpo", "no model is loaded", tmp_path / "run", hub_model_id="me/open", **settings)
    trainer = make_trainer("dr_grpo", base, tmp_path / "run", **settings, **make_lora_settings())
    trainer.train()
    trainer.push_to_hub("End of training", dataset_name="sums")  # TRL's scripts end with this call
    assert repositories["me/run"]["private"]
    files = repositories["me/run"]["files"]
    model_files = {"config.json", "generation_config.json", "model.safetensors", "README.md", "grpo_ext.json"}
    assert set(files) == model_files | {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    assert json.loads(files["config.json"])["architectures"] == ["LlamaForCausalLM"]
    assert b"The data is sums" in files["README.md"]
    assert not list((tmp_path / "run").glob(".push*"))


def test_repeating_a_finished_run_repeats_its_push(run, tiny_job, request):
    repositories, job = (
        request.getfixturevalue("hub_repositories"),
        [*tiny_job, "data=arithmetic", "steps=1", "output_dir=run"],
    )
    run(*job)
    run(*job, "trainer.push_to_hub=true")
    assert "model.safetensors" in repositories["me/run"]["files"]


def test_an_adapter_is_never_merged_into_vllms_bf16_weights(run, tiny_job, monkeypatch):
    job = [*tiny_job, "data=arithmetic", "output_dir=run"]
    settings = {name: prepare_job_from_overrides([*job, f"peft={name}"]).settings for name in ("none", "lora", "qlora")}
    with pytest.raises(SystemExit, match=r"merged into bf16.*rollout=local"):
        run(*job, "peft=lora", "rollout=vllm", "trainer.bf16=true")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(hardware, "has_cuda_and_vllm", lambda: True)
    uses_vllm = {name: _get_scaling_fields(config, {"bf16": False})["use_vllm"] for name, config in settings.items()}
    assert [name for name in uses_vllm if uses_vllm[name]] == ["none"]


def test_a_closed_trainers_embeddings_are_freed_under_the_8_bit_optimizer(model_path, tmp_path):
    pytest.importorskip("bitsandbytes")
    trainer = make_trainer("ppo", model_path(), tmp_path, optim="adamw_8bit")
    trainer.train()
    trainer.close()
    embeddings = [weakref.ref(model.get_input_embeddings()) for model in (trainer.model, trainer.critic.model.backbone)]
    trainer.accelerator.free_memory()
    del trainer
    gc.collect()
    assert [reference() for reference in embeddings] == [None, None]


@pytest.mark.parametrize("has_adapter", [False, True])
def test_model_modified_in_memory_is_saved_in_the_run(has_adapter, run, model_path, tmp_path):
    def make_changed_model(factor):
        model = AutoModelForCausalLM.from_pretrained(model_path())
        model.model.layers[0].mlp.down_proj.weight.data *= factor
        return model

    def make_run(name, factor, **settings):
        settings |= {"save_strategy": "steps", "save_steps": 1} | (make_lora_settings() if has_adapter else {})
        return make_trainer("dr_grpo", make_changed_model(factor), tmp_path / name, **settings)

    make_run("unchanged", 1).train()
    assert not (tmp_path / "unchanged" / "base_snapshot").exists()
    make_run("run", 3).train()
    trainer = make_run("run", 3, max_steps=2)
    trainer.train(True)
    assert_loaded_logits_match_trainer(trainer, run, tmp_path / "run")
    shutil.move(tmp_path / "run", tmp_path / "moved")
    untrained = PretrainedPolicy(find_single_model_source("moved").get_untrained_source()).load_for_inference()
    assert torch.equal(untrained(INPUT_IDS).logits, make_changed_model(3)(INPUT_IDS).logits)
    if has_adapter:
        with pytest.raises(InputError, match="not those that"):
            make_run("moved", 2, max_steps=3).train(True)


def test_corrupt_weights_are_not_exported(run, model_path, tmp_path):
    make_trainer("dr_grpo", model_path(), tmp_path / "run", save_strategy="steps", save_steps=1).train()
    (tmp_path / "run" / "checkpoint-1" / "optimizer.pt").unlink()
    run("run=run/checkpoint-1", command=export)
    path = tmp_path / "run" / "checkpoint-1" / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1000] + bytes(1000))
    with pytest.raises(SystemExit, match=r"model\.safetensors is damaged"):
        run("run=run/checkpoint-1", "output_dir=again", command=export)
