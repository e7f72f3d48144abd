"""Tests that a composite checkpoint trains only its language model, and is saved complete."""

import json

import pytest
import torch
from check_gpu import prepare_job_from_overrides
from safetensors.torch import load_file

from grpo_ext import export
from grpo_ext.inference.model_source import find_single_model_source
from grpo_ext.inference.pretrained_policy import PretrainedPolicy
from grpo_ext.launch.estimates import estimate_resources
from grpo_ext.models import loading
from grpo_ext.models.composite import find_towers, list_tower_parameters
from grpo_ext.models.preparation import unwrap_model
from grpo_ext.trainers import assembly
from grpo_ext.validation import InputError
from helpers.composites import COMPOSITE_TYPES, PROCESSOR_FILES, save_composite
from helpers.hub_server import INPUT_IDS
from helpers.processes import mark_slow
from helpers.tiny import build_tiny_dataset, flatten_weights, make_lora_settings, make_trainer

SAVE_SETTINGS = {"save_strategy": "steps", "save_steps": 1}
TOWER_WORDS = ("vis", "audio", "projector")


def is_tower_key(name):
    return any(word in name for word in TOWER_WORDS)


@pytest.mark.parametrize("has_adapter", [True, *mark_slow(False)])
@pytest.mark.parametrize("family", ["gemma3", *mark_slow(*sorted(set(COMPOSITE_TYPES) - {"gemma3"}))])
def test_only_the_language_model_trains_and_the_export_is_complete(family, has_adapter, run, tmp_path):
    base = save_composite(family, tmp_path / "base")

    def train(name, steps, resume=None):
        arguments = make_lora_settings()["trainer_arguments"] if has_adapter else {}
        settings = SAVE_SETTINGS | {"max_steps": steps, "beta": 0.1, "weight_decay": 0.1, "critic_warmup": 0}
        trainer = make_trainer(
            "ppo", base, tmp_path / name, trainer_arguments=arguments | {"processing_class": None}, **settings
        )
        trainer.train(resume)
        return trainer

    train("run", 1)
    trainer = train("run", 2, resume=True)
    assert torch.equal(flatten_weights(trainer.model), flatten_weights(train("uninterrupted", 2).model))
    parameters = dict(trainer.model.named_parameters())
    assert {
        name for name in parameters if is_tower_key(name) and ("lora" in name or parameters[name].requires_grad)
    } == set()
    assert len(trainer.optimizer.state) == sum(parameter.requires_grad for parameter in parameters.values())
    for model in trainer.models.list_models()[1:]:
        assert not any(map(is_tower_key, model.state_dict()))

    run("run=run", command=export)
    directories = [tmp_path / "base", tmp_path / "run" / "export"]
    initial, exported = (load_file(directory / "model.safetensors") for directory in directories)
    assert initial.keys() == exported.keys()
    changed = [name for name in initial if not torch.equal(initial[name], exported[name])]
    assert changed
    assert not any(map(is_tower_key, changed))
    configs = [json.loads((directory / "config.json").read_bytes()) for directory in directories]
    assert configs[0]["architectures"] == configs[1]["architectures"]
    for name, settings in PROCESSOR_FILES.items():
        assert json.loads((directories[1] / name).read_bytes()) == settings


@pytest.mark.parametrize("has_adapter", [False, *mark_slow(True)])
def test_checkpoint_that_has_optimizer_state_for_the_towers_resumes(has_adapter, monkeypatch, tmp_path):
    base = save_composite("gemma3", tmp_path / "base")

    def train(name, steps, resume=None):
        settings = SAVE_SETTINGS | (make_lora_settings() if has_adapter else {})
        trainer = make_trainer("dr_grpo", base, tmp_path / name, max_steps=steps, **settings)
        trainer.train(resume)
        return {name: weight for name, weight in trainer.model.named_parameters() if not is_tower_key(name)}

    with monkeypatch.context() as patches:  # as the first release trained
        patches.setattr(assembly, "freeze_towers", lambda model: None)
        patches.setattr(loading, "exclude_towers", lambda peft_config, model: peft_config)
        expected = train("first", 2)
    torch.testing.assert_close(train("second", 2, str(tmp_path / "first" / "checkpoint-1")), expected)


@pytest.mark.slow
def test_qlora_export_has_the_original_towers(run, tiny_job, odd_reward, tmp_path):
    pytest.importorskip("bitsandbytes")
    base = save_composite("gemma3", tmp_path / "base")
    run(*tiny_job, odd_reward, f"model.name={base}", "data=arithmetic", "peft=qlora", "eval_every=0", "output_dir=run")
    run("run=run", command=export)
    initial, exported = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "run/export"))
    assert all(torch.equal(exported[name], initial[name]) for name in filter(is_tower_key, initial))
    trained = PretrainedPolicy(find_single_model_source("run")).load_for_inference()
    logits = loading.load_model("run/export")(INPUT_IDS).logits
    torch.testing.assert_close(logits, trained(INPUT_IDS).logits, atol=2e-4, rtol=0)


def test_fp32_lm_head_is_rejected_with_tied_embeddings(tmp_path):
    with pytest.raises(InputError, match="composite model with tied embeddings"):
        make_trainer("dr_grpo", save_composite("gemma3", tmp_path / "base"), tmp_path, cast_lm_head_to_fp32=True)


def test_a_logit_cap_that_the_composite_class_ignores_is_rejected(tmp_path):
    model = loading.load_model(save_composite("gemma3", tmp_path / "base"))
    model.config.text_config.final_logit_softcapping = 30.0
    with pytest.raises(InputError, match="final_logit_softcapping=30"):
        make_trainer("dr_grpo", model, tmp_path / "run")


def test_estimate_counts_the_towers_once_and_without_optimizer_state(tiny_job, tmp_path):
    base = save_composite("gemma4", tmp_path / "base")
    job = prepare_job_from_overrides(
        [*tiny_job, f"model.name={base}", "data=arithmetic", "algo=prime", f"output_dir={tmp_path}/run"]
    )
    model, estimate = loading.load_model(base), estimate_resources(job)
    assert set(find_towers(model)) == {
        f"model.{name}" for name in ("vision_tower", "audio_tower", "embed_vision", "embed_audio")
    }
    tower_count = sum(parameter.numel() for parameter in list_tower_parameters(model))
    text_count = model.num_parameters() - tower_count
    assert (estimate.parameter_count, estimate.trainable_parameter_count) == (tower_count + text_count, text_count)
    # The policy and the reward model with their AdamW moments, the reference model, and one set of gradients.
    assert estimate.state_bytes == 4 * (tower_count + (3 + 3 + 1 + 1) * text_count)


def test_chat_template_of_the_processor_is_used(tmp_path):
    base, template_path = save_composite("mistral3", tmp_path / "base"), tmp_path / "base" / "chat_template.jinja"
    template = template_path.read_text()
    template_path.unlink()
    (tmp_path / "base" / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    dataset = build_tiny_dataset().map(lambda row: {"prompt": [{"role": "user", "content": row["prompt"]}]})
    arguments = {"processing_class": None, "train_dataset": dataset}
    trainer = make_trainer("dr_grpo", base, tmp_path / "run", trainer_arguments=arguments)
    assert trainer.processing_class.chat_template == template
    assert type(unwrap_model(trainer.model)).__name__ == "Mistral3ForConditionalGeneration"
