"""Tests that thinking mode and the token limit suit each other, with the models' real chat templates."""

import pytest
from check_gpu import prepare_job_from_overrides

from grpo_ext.inference.model_source import resolve_model_name
from grpo_ext.inference.thinking import add_thinking_defaults
from grpo_ext.models.thinking import ThinkingSettings, choose_thinking_settings
from grpo_ext.models.tokenization import ends_in_reasoning, render_prompts
from grpo_ext.rewards import format_reward
from grpo_ext.trainers import GRPOConfig, GRPOTrainer, assembly
from helpers.episodes import build_chat_dataset, build_chat_tokenizer, parity_reward
from helpers.tiny import build_model, make_trainer

ON, OFF = {"enable_thinking": True}, {"enable_thinking": False}


def save_chat_model(template, directory):
    tokenizer = build_chat_tokenizer(template)
    build_model(vocab_size=len(tokenizer), max_position_embeddings=32768).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


@pytest.mark.parametrize(
    ("template", "options", "limit", "needs_thinking", "expected", "note"),
    [  # a limit of None is the default
        ("qwen3", None, None, False, (OFF, 512), "is off"),
        ("qwen3_5_think", None, 1024, False, (OFF, 1024), "is off"),
        ("smollm3", None, None, False, (OFF, 512), "is off"),
        ("qwen3", None, 8192, False, (None, 8192), ""),
        ("qwen3", ON, None, False, (ON, 4096), "defaults to 4096"),
        ("qwen3", ON, 512, False, (ON, 512), "may truncate"),
        ("qwen3", None, None, True, (None, 4096), "defaults to 4096"),
        ("qwen3", OFF, None, True, (OFF, 512), "writes none"),
        ("qwen3_5_nothink", None, None, False, (None, 512), ""),
        ("qwen3_5_nothink", None, None, True, (ON, 4096), "is on"),
        ("gemma4", None, None, False, (None, 512), ""),
        ("qwen3_thinking_2507", None, None, False, (None, 4096), "defaults to 4096"),
        ("qwen3_instruct_2507", None, None, True, (None, 512), ""),
        ("qwen2_5", None, None, True, (None, 512), ""),
    ],
)
def test_defaults_for_each_template(template, options, limit, needs_thinking, expected, note):
    given = ThinkingSettings(options, limit or 512)
    chosen = choose_thinking_settings(build_chat_tokenizer(template), given, not limit, needs_thinking, 32768)
    assert chosen == ThinkingSettings(*expected)
    assert note in " ".join(chosen.notes) if note else not chosen.notes


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_nothink"])
def test_the_think_prompt_can_earn_the_format_reward(template, tmp_path):
    model = save_chat_model(template, tmp_path / "base")
    overrides = ["data=arithmetic", "prompt=think", "reward=format", f"output_dir={tmp_path}/run"]
    job = prepare_job_from_overrides([f"model.name={model}", *overrides])
    assert job.args.max_completion_length == job.sources[0].settings.max_completion_length == 4096
    assert not job.sources[0].first_prompt.rstrip().endswith("</think>")
    [prompt_ids] = render_prompts(job.tokenizer, job.args, [job.datasets["train"][0]["prompt"]])
    is_prefilled = ends_in_reasoning(job.tokenizer, prompt_ids)
    completion = ("" if is_prefilled else "<think>\n") + "1 and 1\n</think>\n\n<answer>2</answer>"
    assert format_reward([completion], think_prefilled=is_prefilled) == [1.0]


def test_a_bare_model_name_has_the_same_defaults_in_training_and_evaluation(run, tiny_job, tmp_path, capsys):
    model = save_chat_model("qwen3", tmp_path / "base")
    job = [*tiny_job, f"model.name={model}", "data=arithmetic", "steps=1", "eval_every=0", "output_dir=run"]
    run(*job)
    run(*job)
    output = capsys.readouterr().out
    assert "Thinking mode is off" in output
    assert "finished, and stays as it is" in output
    [trained], [plain] = resolve_model_name("run"), resolve_model_name(model)
    for source in (trained, trained.get_untrained_source(), plain):
        assert add_thinking_defaults(source).args["chat_template_kwargs"] == OFF
    assert add_thinking_defaults(plain, prompt="Use <think>.").config["max_completion_length"] == 4096


def test_python_has_the_same_defaults(tmp_path):
    model = save_chat_model("qwen3_5_think", tmp_path / "base")

    def get_settings(reward, **settings):
        args = GRPOConfig(output_dir=str(tmp_path / "run"), beta=0, **settings)
        trainer = GRPOTrainer(model, reward, args, train_dataset=build_chat_dataset())
        return args.chat_template_kwargs, trainer.sampling.max_tokens

    assert get_settings(parity_reward) == (OFF, 512)
    assert get_settings(format_reward) == (None, 4096)
    assert get_settings(format_reward, max_completion_length=512) == (None, 512)


def test_a_run_that_started_without_the_defaults_resumes(monkeypatch, tmp_path):
    model = save_chat_model("qwen3", tmp_path / "base")

    def train(steps, resume=None):
        arguments = {"train_dataset": build_chat_dataset(), "processing_class": None}
        settings = {"max_steps": steps, "save_strategy": "steps", "save_steps": 1, "prompts_per_step": 1}
        trainer = make_trainer("dr_grpo", model, tmp_path / "run", parity_reward, arguments, **settings)
        trainer.train(resume)
        return trainer

    with monkeypatch.context() as patches:  # as the first release trained
        patches.setattr(assembly, "apply_thinking_defaults", lambda *arguments: [])
        train(1)
    trainer = train(2, resume=True)
    assert (trainer.state.global_step, trainer.args.chat_template_kwargs) == (2, None)
