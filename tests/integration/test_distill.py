"""On-policy distillation, against a plain loop and through the commands."""

import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

from grpo_ext import check
from grpo_ext.runs.directory import RunDirectory
from grpo_ext.trainers import GRPOConfig, SAPOConfig
from grpo_ext.validation import InputError
from helpers.processes import mark_slow
from helpers.tiny import (
    build_model,
    build_tokenizer,
    compute_relative_error,
    flatten_weights,
    make_lora_settings,
    make_trainer,
    read_jsonl,
    run_trainer,
)

HELD_OUT = Dataset.from_dict({"prompt": [f"e{index}+{index}=" for index in range(24)]})


def compute_logps(model, prompt, completion, temperature):
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1] / temperature
    return logits.log_softmax(-1)[range(len(completion)), completion]


@pytest.mark.parametrize("architecture", ["gpt2", *mark_slow("qwen3")])  # a padded teacher and a packed one
def test_distillation_matches_a_plain_loop(architecture, model_path, tmp_path):
    steps, temperature = [], 0.8

    def record_rows(prompts, completion_ids, **kwargs):
        steps.append(list(zip(build_tokenizer()(prompts)["input_ids"], completion_ids, strict=True)))
        return [None if row % 2 else row for row in range(len(prompts))]  # neither may affect the update

    settings = {"max_steps": 2, "updates_per_step": 2, "optim": "sgd", "learning_rate": 0.05, "token_budget": 40}
    settings |= {"teacher": model_path(architecture), "temperature": temperature}
    trainer, lines = run_trainer("distill", model_path(), tmp_path, record_rows, **settings)

    student, teacher = build_model(), AutoModelForCausalLM.from_pretrained(model_path(architecture))
    optimizer = torch.optim.SGD(student.parameters(), lr=0.05)
    for rows, line in zip(steps, lines, strict=True):
        with torch.no_grad():
            old = [compute_logps(student, *row, temperature) for row in rows]
            advantages = [compute_logps(teacher, *row, temperature) - old[i] for i, row in enumerate(rows)]
        assert line["teacher_kl"] == pytest.approx(-torch.cat(advantages).mean().item(), rel=1e-4)
        for batch in (range(8), range(8, 16)):
            objectives = [(compute_logps(student, *rows[i], temperature) - old[i]).exp() * advantages[i] for i in batch]
            optimizer.zero_grad()
            (-torch.cat(objectives).mean()).backward()
            torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
            optimizer.step()
    initial = flatten_weights(build_model())
    assert compute_relative_error(flatten_weights(trainer.model) - initial, flatten_weights(student) - initial) < 1e-4


@pytest.mark.parametrize("settings", [{}, *mark_slow({"bf16": True})])
def test_with_no_reward_the_held_out_kl_falls_and_is_the_score(settings, model_path, tmp_path):
    settings = settings | {"teacher": model_path("qwen3"), "max_steps": 8, "max_completion_length": 4}
    settings |= {"eval_strategy": "steps", "eval_steps": 8, "max_steps_without_signal": 2, "num_generations": 8}
    run_trainer("distill", model_path(), tmp_path, None, trainer_arguments={"eval_dataset": HELD_OUT}, **settings)
    first, last = (line for line in read_jsonl(tmp_path / "metrics.jsonl") if "eval_problems" in line)
    assert 0 < last["eval_teacher_kl"] < 0.7 * first["eval_teacher_kl"]
    scores = read_jsonl(tmp_path / "held_out_scores.jsonl")[-1]["scores"]
    assert -sum(scores) == pytest.approx(last["eval_teacher_kl"] * last["eval_generated_tokens"])


@pytest.mark.slow
def test_an_adapter_resumes_exactly_and_only_with_the_same_teacher(model_path, tmp_path):
    teacher = shutil.copytree(model_path("qwen3"), tmp_path / "teacher")
    job = ("distill", model_path())
    settings = {"teacher": str(teacher), "save_strategy": "steps", **make_lora_settings()}
    expected, _ = run_trainer(*job, tmp_path / "full", max_steps=2, **settings)
    run_trainer(*job, tmp_path / "run", max_steps=1, **settings)
    resumed, _ = run_trainer(*job, tmp_path / "run", max_steps=2, resume_from_checkpoint=True, **settings)
    assert torch.equal(flatten_weights(resumed.model), flatten_weights(expected.model))

    build_model("qwen2").save_pretrained(teacher)
    with pytest.raises(InputError, match="teacher_weights"):
        run_trainer(*job, tmp_path / "run", max_steps=3, resume_from_checkpoint=True, **settings)


def test_the_teacher_is_checked_before_any_model_loads(model_path, tmp_path):
    tokenizer = build_tokenizer()
    tokenizer.add_tokens(["<extra>"])
    student = tmp_path / "student"  # it has no weights, so loading it would raise another error
    student.mkdir()
    shutil.copy(Path(model_path(), "config.json"), student)
    for teacher, message in (
        (None, "needs a teacher; set algo.teacher"),
        (str(tmp_path / "a" / "missing"), "teacher=.*missing cannot be loaded"),
        (model_path(), "another tokenizer than the student: 1 of 25 tokens differ, such as '<extra>'"),
    ):
        with pytest.raises(InputError, match=message):
            make_trainer("distill", str(student), tmp_path, None, {"processing_class": tokenizer}, teacher=teacher)


def test_the_command_needs_no_answers_and_other_algorithms_need_a_reward(run, tiny_job, model_path, capsys):
    Path("prompts.csv").write_text("\n".join(["question", *(f"{index}+{index}=" for index in range(20))]))
    job = [*tiny_job, "data.path=prompts.csv", "reward=none", "prompt=none", "output_dir=run"]
    run(*job, "algo=distill", f"algo.teacher={model_path('qwen3')}")
    assert "held out, step 2: reward -" in capsys.readouterr().out
    assert RunDirectory("run").read_metrics()[-1]["eval_teacher_kl"] > 0
    with pytest.raises(SystemExit, match="reward=none is only for algo=distill"):
        run(*job, "output_dir=other")


@pytest.mark.slow
def test_with_rewards_the_commands_also_report_greedy_accuracy(run, tiny_job, model_path, capsys):
    job = [*tiny_job, "data=arithmetic", "algo=distill", f"algo.teacher={model_path('qwen3')}", "output_dir=run"]
    run(*job, command=check)
    assert "KL divergence to the teacher" in capsys.readouterr().out
    run(*job)
    assert "does not learn from rewards" in capsys.readouterr().out
    assert {"eval_accuracy", "eval_teacher_kl"} <= RunDirectory("run").read_metrics()[-1].keys()


def test_sapos_temperatures_are_rejected_by_other_algorithms():
    assert SAPOConfig(sapo_temperature_neg=2).sapo_temperature_neg == 2
    with pytest.raises(InputError, match="sapo_temperature_neg=2 is invalid: it is a setting of SAPO"):
        GRPOConfig(sapo_temperature_neg=2)
