"""Tests of runs that start from another run or from a LoRA adapter."""

import shutil

import pytest
import torch
import yaml
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from grpo_ext import compare, evaluate, export
from grpo_ext.evals.trained_questions import load_model_ids
from grpo_ext.inference.initial_model import resolve_run_weights
from grpo_ext.inference.model_source import find_single_model_source
from grpo_ext.inference.pretrained_policy import PretrainedPolicy
from grpo_ext.models.preparation import use_reference_model
from grpo_ext.validation import InputError
from helpers.hub_server import INPUT_IDS
from helpers.processes import mark_slow
from helpers.tiny import build_model, build_tiny_dataset, build_tokenizer, make_lora_settings, make_trainer, read_jsonl

SAVE_SETTINGS = {"save_strategy": "steps", "save_steps": 1}


@torch.no_grad()
def compute_logits(model):
    return model.eval()(INPUT_IDS).logits


def assert_logits_equal(model, expected):
    torch.testing.assert_close(compute_logits(model), expected, atol=2e-4, rtol=0)


def load_untrained_model(directory):
    return PretrainedPolicy(find_single_model_source(str(directory)).get_untrained_source()).load_for_inference()


def save_external_adapter(base, directory):
    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    model.save_pretrained(directory)
    return compute_logits(model)


@pytest.mark.parametrize("trains_adapter", [True, *mark_slow(False)])
def test_run_from_an_adapter_starts_resumes_and_exports_with_it(trains_adapter, run, model_path, tmp_path):
    def make_first_trainer(steps):
        settings = SAVE_SETTINGS | make_lora_settings()
        return make_trainer("dr_grpo", model_path(), tmp_path / "first", max_steps=steps, **settings)

    def make_second_trainer(name, steps):
        arguments = {"peft_config": LoraConfig() if trains_adapter else None, "processing_class": None}
        arguments |= {"train_dataset": build_tiny_dataset(16).skip(12), "eval_dataset": build_tiny_dataset(20)}
        settings = SAVE_SETTINGS | {"max_steps": steps, "beta": 0.1, "trainer_arguments": arguments}
        return make_trainer("grpo", str(tmp_path / "first"), tmp_path / name, **settings)

    first = make_first_trainer(1)
    first.train()
    initial_logits, second = compute_logits(first.model), make_second_trainer("second", 2)
    assert_logits_equal(second.model, initial_logits)
    assert len(second.eval_dataset) == 4  # neither run trained on these
    second.train()
    trained_logits = compute_logits(second.model)
    assert (trained_logits - initial_logits).abs().max() > 0.01
    resumed = make_second_trainer("resumed", 2)
    resumed.train(str(tmp_path / "second" / "checkpoint-1"))
    assert_logits_equal(resumed.model, trained_logits)
    with use_reference_model(resumed.model, resumed.ref_model, resumed.args) as reference:
        assert_logits_equal(reference, initial_logits)

    make_first_trainer(2).train(True)  # moves the initial adapter to model-1/
    assert_logits_equal(load_untrained_model(tmp_path / "second"), initial_logits)
    run("run=second", command=export)
    assert_logits_equal(AutoModelForCausalLM.from_pretrained(tmp_path / "second" / "export"), trained_logits)
    if trains_adapter:  # it needs only the original base model
        base = AutoModelForCausalLM.from_pretrained(model_path())
        assert_logits_equal(PeftModel.from_pretrained(base, tmp_path / "second" / "model"), trained_logits)
    with pytest.raises(InputError, match="first/model no longer holds the weights"):
        make_second_trainer("second", 3).train(True)
    shutil.rmtree(tmp_path / "first" / "model-1")
    with pytest.raises(InputError, match="no longer holds the weights"):
        load_untrained_model(tmp_path / "second")


def test_weights_in_a_runs_root_are_used_only_while_they_are_its_newest(model_path, tmp_path):
    trainer = make_trainer("grpo", model_path(), tmp_path, beta=0, max_completion_length=3)
    trainer.train()
    trainer.save_model()
    assert resolve_run_weights(str(tmp_path)) == str(tmp_path)
    shutil.copy(f"{model_path()}/model.safetensors", tmp_path)
    assert resolve_run_weights(str(tmp_path)) == str(tmp_path / "model")


def test_external_adapter_is_checked_and_inherits_its_bases_training_questions(model_path, tmp_path):
    make_trainer("dr_grpo", model_path(), tmp_path / "first").train()
    adapter = str(tmp_path / "adapter")
    expected = save_external_adapter(tmp_path / "first" / "model", adapter)
    assert len(load_model_ids(adapter, notes=[])) == len(load_model_ids(str(tmp_path / "first"), notes=[])) > 0
    arguments = {"peft_config": LoraConfig(r=2, target_modules=["v_proj", "q_proj"]), "processing_class": None}
    assert_logits_equal(make_trainer("prime", adapter, tmp_path / "run", trainer_arguments=arguments).model, expected)
    with pytest.raises(InputError, match=r"adapter with r=2.*with r=4.*grpo_ext.export"):
        make_trainer("dr_grpo", adapter, tmp_path / "run", **make_lora_settings())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first_peft", "second_peft"),
    [("lora", "lora"), ("none", "lora"), ("lora", "none"), ("qlora", "qlora"), ("qlora", "none")],
)
def test_commands_follow_a_run_that_starts_from_a_run(
    first_peft, second_peft, run, tiny_job, odd_reward, tmp_path, capsys
):
    build_model(hidden_size=64, intermediate_size=128, head_dim=16).save_pretrained(tmp_path / "base")
    build_tokenizer().save_pretrained(tmp_path / "base")
    job = [*tiny_job, odd_reward, "data=arithmetic", "steps=1", "learning_rate=1e-2", "trainer.warmup_steps=0"]
    rank = [] if first_peft == "none" else ["peft.r=4"]
    run(*job, "model.name=base", f"peft={first_peft}", *rank, "output_dir=first")
    second_job = [*job, "model.name=first", f"peft={second_peft}", "output_dir=second"]
    run(*second_job)
    config = yaml.safe_load((tmp_path / "second" / "config.yaml").read_text())
    assert config["model"]["name"] == config["resolved"]["model"] == "first/model"
    if first_peft == second_peft:
        assert config["peft"]["r"] == 4
        with pytest.raises(SystemExit, match="adapter with r=4"):
            run(*second_job, "peft.r=8", "output_dir=other")
    if first_peft == "qlora":
        with pytest.raises(SystemExit, match="Set peft=qlora"):
            run(*second_job, "peft=lora", "output_dir=other")
    [step] = [line for line in read_jsonl(tmp_path / "second" / "metrics.jsonl") if "kl" in line]
    assert step["kl"] == pytest.approx(0, abs=1e-6)
    first_model = PretrainedPolicy(find_single_model_source("first")).load_for_inference()
    assert_logits_equal(load_untrained_model("second"), compute_logits(first_model))

    run(*second_job)
    run("run=second", command=evaluate)
    run("first", "second", command=compare)
    output = capsys.readouterr().out
    assert "finished, and stays as it is" in output
    assert "first/model (untrained)" in output
