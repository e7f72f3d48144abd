"""TRL's options in complete runs: stop strings, fp16, `log_completions` and the start-up line."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from datasets import Dataset

from grpo_ext import evaluate
from grpo_ext.inference.model_source import find_single_model_source
from grpo_ext.inference.pretrained_policy import PretrainedPolicy
from grpo_ext.launch.command import run_command
from grpo_ext.launch.trainer_config import build_trainer_config
from grpo_ext.serving.app import ChatConfig, stream_assistant_message
from grpo_ext.serving.chat_config import build_chat_fields
from grpo_ext.trainers import GRPOConfig, GRPOTrainer
from grpo_ext.validation import InputError
from helpers.episodes import LetterGame, build_agent_model, build_chat_dataset, build_chat_tokenizer, parity_reward
from helpers.tiny import (
    build_tiny_dataset,
    compute_relative_error,
    flatten_weights,
    make_trainer,
    mixed_reward,
    read_jsonl,
    run_trainer,
)

DIGITS = list("0123456789")


def ends_at_first_digit(text):
    return not any(map(str.isdigit, text[:-1]))


def test_the_command_lines_options_reach_training_evaluation_and_chat(run, tiny_job, odd_reward, tmp_path, capsys):
    options = "algo.loss_type=bnpo algo.delta=2 algo.top_entropy_quantile=0.5 trainer.fp16=true data=arithmetic"
    options += " algo.multi_objective_aggregation=normalize_then_sum trainer.dataloader_num_workers=2 output_dir=run"
    run(*tiny_job, odd_reward, *options.split(), f"trainer.stop_strings=[{','.join(DIGITS)},</answer>]")
    output = capsys.readouterr().out
    assert "fp16 compute" in output and "dataloader_num_workers" in output and "differ from TRL" not in output
    records = read_jsonl(tmp_path / "run" / "completions.jsonl")
    assert all(ends_at_first_digit(record["completion"]) for record in records)
    assert {record["truncated"] for record in records if record["completion"][-1:].isdigit()} == {False}

    for name, overrides in (("default", []), ("none", ["stop_strings=[]"])):
        run("run=run", "baseline=false", "num_generations=4", f"output_dir={name}", *overrides, command=evaluate)
        [path] = (tmp_path / name).rglob("*.jsonl")
        texts = [completion["text"] for problem in read_jsonl(path) for completion in problem["completions"]]
        assert all(map(ends_at_first_digit, texts)) == (name == "default")

    source = find_single_model_source("run")
    assert source.get_export_settings()["stop_strings"] == [*DIGITS, "</answer>"]
    policy = PretrainedPolicy(source)
    chat_config = ChatConfig(**build_chat_fields(source, policy, "run") | {"stop_ids": []})
    messages = [{"role": "user", "content": "1+1="}]
    torch.manual_seed(0)
    *_, message = stream_assistant_message(policy.load_for_inference(), policy.tokenizer, chat_config, messages, 1, 99)
    assert message["content"][-1].isdigit() and ends_at_first_digit(message["content"]) and not message["note"]


def test_the_command_line_names_every_unsupported_key(run, tiny_job):
    with pytest.raises(SystemExit, match=r"(?s)- trainer\.repetition_penalty is not.*- algo\.loss_type=vespo is not"):
        run(*tiny_job, "algo.loss_type=vespo", "trainer.repetition_penalty=1.1")


def test_a_stop_string_ends_a_turn_and_the_template_closes_it(tmp_path):
    tokenizer, episodes_seen = build_chat_tokenizer("qwen2_5"), []

    def record_reward(episodes, **kwargs):
        episodes_seen.extend(episodes)
        return parity_reward(**kwargs)

    arguments = {
        "train_dataset": build_chat_dataset(),
        "processing_class": tokenizer,
        "environment_factory": LetterGame,
    }
    settings = {"stop_strings": ["ab", "b"], "max_completion_length": 24, "skip_zero_advantage": False}
    model = build_agent_model(tokenizer)
    _, [line] = run_trainer("dr_grpo", model, tmp_path, record_reward, trainer_arguments=arguments, **settings)
    assert line["sampling/sampling_logp_difference/mean"] < 1e-4
    texts = [tokenizer.decode(episode.token_ids) for episode in episodes_seen]
    assert any("b<|im_end|>\n<|im_start|>user" in text for text in texts)
    assert not any("b<|im_start|>" in text or "b\n<|im_start|>" in text for text in texts)


def test_fp16_repeats_an_update_that_overflows_and_has_the_fp32_gradient(model_path, tmp_path):
    def large_reward(**kwargs):
        return [1000 * reward for reward in mixed_reward(**kwargs)]

    settings = {"updates_per_step": 1, "max_grad_norm": 0, "max_completion_length": 3}
    expected, _ = run_trainer("dr_grpo", model_path(), tmp_path / "fp32", large_reward, **settings)
    trainer, [line] = run_trainer("dr_grpo", model_path(), tmp_path / "fp16", large_reward, fp16=True, **settings)
    assert line["loss_scale"] < 2**16
    assert 1e-5 < compute_relative_error(trainer.gradients[0], expected.gradients[0]) < 1e-2


def test_each_models_loss_scale_is_restored_from_a_checkpoint(model_path, tmp_path):
    def large_reward(**kwargs):
        return [1000 * reward for reward in mixed_reward(**kwargs)]

    def get_scaler_states(trainer):
        return [engine.loss_scaler.state_dict() for engine in trainer.models.list_engines()]

    settings = {"fp16": True, "max_steps": 2, "save_strategy": "steps", "save_steps": 1, "updates_per_step": 2}
    expected, _ = run_trainer("ppo", model_path(), tmp_path / "full", large_reward, **settings)
    resumed = make_trainer("ppo", model_path(), tmp_path / "resumed", large_reward, **settings)
    resumed.train(str(tmp_path / "full" / "checkpoint-1"))
    assert get_scaler_states(resumed) == get_scaler_states(expected)
    assert len({json.dumps(state) for state in get_scaler_states(expected)}) == 2
    assert torch.equal(flatten_weights(resumed.model), flatten_weights(expected.model))


def test_log_completions_prints_and_saves_every_logged_step(model_path, tmp_path, capsys):
    def logging_reward(log_extra, **kwargs):
        log_extra("note", ["\x1b[2J"] * len(kwargs["answer"]))
        return mixed_reward(**kwargs)

    settings = {"log_completions": True, "num_completions_to_print": 2, "logging_steps": 2, "max_steps": 2}
    run_trainer("grpo", model_path(), tmp_path, logging_reward, **settings)
    output = capsys.readouterr().out
    assert (output.count("Step 2"), output.count("Step 1"), output.count("defaults that differ from TRL's")) == (
        1,
        0,
        1,
    )
    assert "\x1b[2J" not in output
    [path] = (tmp_path / "completions").iterdir()
    table = Dataset.from_parquet(str(path), cache_dir=str(tmp_path / "cache"))
    first_group = [record for record in read_jsonl(tmp_path / "completions.jsonl") if record["step"] == 2]
    assert len(table) == 16
    assert table[:4]["completion"] == [record["completion"] for record in first_group]
    assert table[:4]["logging_reward"] == pytest.approx([record["reward"] for record in first_group])


def test_an_epoch_of_batch_fields_has_no_incomplete_rollout(model_path, tmp_path):
    args = replace(GRPOConfig(str(tmp_path), per_device_train_batch_size=4, num_generations=2, beta=0))
    for row_count, step_count in ((9, 4), (1, 1)):
        trainer = GRPOTrainer(model_path(), mixed_reward, args, build_tiny_dataset(row_count))
        assert len(trainer.get_train_dataloader()) == step_count


@pytest.mark.parametrize(("name", "value"), [("gradient_accumulation_steps", 4), ("generation_kwargs", {"stop": "a"})])
def test_a_converted_option_cannot_be_assigned_after_the_constructor(name, value, model_path, tmp_path):
    setattr(args := GRPOConfig(str(tmp_path)), name, value)
    with pytest.raises(InputError, match=f"args.{name} was assigned"):
        GRPOTrainer(model_path(), mixed_reward, args, build_tiny_dataset())


def test_a_stop_string_on_the_command_line_can_have_line_breaks(run, tiny_job, monkeypatch):
    value, expected, results = r"[\n\n,\nQuestion:,\neq]", ["\n\n", "\nQuestion:", r"\neq"], []
    monkeypatch.setattr("grpo_ext.evaluation.evaluator.evaluate_models", lambda settings, _: results.append(settings))
    run(tiny_job[0], f"stop_strings={value}", command=evaluate)
    monkeypatch.setattr(sys, "argv", ["train", *tiny_job, "data=arithmetic", f"trainer.stop_strings={value}"])
    run_command("train", lambda settings: results.append(build_trainer_config(settings)))
    assert [settings.stop_strings for settings in results] == [expected, expected]
