"""TRL scripts run with only their import changed, and stock TRL has the same gradients on their completions."""

import json
import runpy
import sys
from functools import partial

import datasets
import pytest
import torch
import trl

from grpo_ext import hardware
from grpo_ext.trainers import GRPOTrainer
from helpers.processes import mark_slow
from helpers.tiny import CASES_DIRECTORY, GradientRecorder, compute_relative_error

MULTI_TASK_OPTIONS = """
    --output_dir run --max_steps 2 --learning_rate 1e-3 --optim sgd --lr_scheduler_type linear --bf16 false
    --per_device_train_batch_size 6 --gradient_accumulation_steps 2 --num_generations 4 --max_completion_length 12
    --loss_type dapo --scale_rewards batch --beta 0.1 --use_bias_correction_kl true --reward_weights 1 2 0.5
    --eval_strategy steps --eval_steps 2 --per_device_eval_batch_size 4 --dataloader_num_workers 0
    --log_completions --num_completions_to_print 1
"""
OUR_OBJECTIVE = {"loss_type": "grpo", "beta": 0.04, "use_bias_correction_kl": False}
# For each script: its options, and the defaults of ours that stock TRL needs for the same objective.
SCRIPTS = {
    "quick_start": ([], OUR_OBJECTIVE | {"per_device_train_batch_size": 64, "bf16": False}),
    "gsm8k_lora": ([], OUR_OBJECTIVE),
    "multi_task": (MULTI_TASK_OPTIONS.split(), {}),
}


@pytest.fixture
def run_script(model_path, tmp_path, monkeypatch):
    """Return a function that runs a script's `source` in the new directory `name`, and returns its trainer."""
    rows = [{"question": f"{index}+{index % 2}=", "answer": f"a #### {index + index % 2}"} for index in range(8)]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    monkeypatch.setattr(hardware, "has_native_bf16", lambda use_cpu: False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def run_source(source, name, options):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        monkeypatch.setattr(sys, "argv", ["script.py", model_path(), str(tmp_path / "data.jsonl"), *options])
        (tmp_path / name / "script.py").write_text(source)
        return runpy.run_path("script.py", run_name="__main__")["trainer"]

    return run_source


def record_our_steps(monkeypatch):
    """Return the list that receives each step's groups, and the recorder of the gradients."""
    steps, recorder, update_models = [], GradientRecorder(), GRPOTrainer.update_models

    def record_and_update(trainer, result):
        if not steps:
            trainer.add_callback(recorder)
        steps.append(result.groups)
        update_models(trainer, result)

    monkeypatch.setattr(GRPOTrainer, "update_models", record_and_update)
    return steps, recorder


def replay_in_stock_trl(monkeypatch, steps, objective):
    """Make `trl.GRPOTrainer` train on the groups of `steps` with `objective`, and return its gradients' recorder."""
    recorder, remaining_steps, trainer_class = GradientRecorder(), iter(steps), trl.GRPOTrainer

    def replay_step(prompts, trainer):
        tokenizer, groups = trainer.processing_class, next(remaining_steps)
        is_chat = not isinstance(prompts[0], str)
        tokenize = partial(tokenizer.apply_chat_template, add_generation_prompt=True) if is_chat else tokenizer
        completion_ids = [row.ids for group in groups for row in group.completions]
        return {"prompt_ids": tokenize(prompts)["input_ids"], "completion_ids": completion_ids, "logprobs": None}

    def make_trainer(args=None, **arguments):
        args = args or trl.GRPOConfig("run", **objective)
        vars(args).update(objective, max_steps=len(steps), shuffle_dataset=False, eval_strategy="no")
        arguments["train_dataset"] = datasets.Dataset.from_list([group.example for step in steps for group in step])
        return trainer_class(args=args, callbacks=[recorder], rollout_func=replay_step, **arguments)

    monkeypatch.setattr(trl, "GRPOTrainer", make_trainer)
    return recorder


def get_gradient_norms(trainer):
    return [line["grad_norm"] for line in trainer.state.log_history if "grad_norm" in line]


@pytest.mark.parametrize("name", [*mark_slow("quick_start"), "gsm8k_lora", "multi_task"])
def test_a_trl_script_runs_with_a_changed_import_and_has_trls_gradients(name, run_script, monkeypatch):
    source, (options, objective) = (CASES_DIRECTORY / "trl_scripts" / f"{name}.py").read_text(), SCRIPTS[name]
    our_source = source.replace(", TrlParser\n", "\nfrom trl import TrlParser\n")
    our_source = our_source.replace("from trl import GRPO", "from grpo_ext.trainers import GRPO")
    steps, our_recorder = record_our_steps(monkeypatch)
    our_trainer = run_script(our_source, "ours", options)
    stock_recorder = replay_in_stock_trl(monkeypatch, steps, objective)
    stock_trainer = run_script(source, "stock", options)

    assert isinstance(our_trainer, GRPOTrainer) and not isinstance(stock_trainer, GRPOTrainer)
    assert len(steps) >= 2
    for gradient, expected in zip(our_recorder.steps, stock_recorder.steps, strict=True):
        assert compute_relative_error(gradient, expected) < 1e-4
    if name == "gsm8k_lora":  # it clips every gradient to the same norm
        torch.testing.assert_close(
            get_gradient_norms(our_trainer), get_gradient_norms(stock_trainer), rtol=1e-4, atol=0
        )
