"""The trainers from plain Python: their run directory, rewards, evaluation and resuming."""

import os

import pytest
import torch
import transformers
import trl
import yaml
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpo_ext.rewards import accuracy_reward
from grpo_ext.validation import InputError
from helpers.tiny import (
    PACKED_ARCHITECTURES,
    PADDED_ARCHITECTURES,
    build_model,
    build_tiny_dataset,
    drop_time_metrics,
    flatten_weights,
    list_architectures,
    make_lora_settings,
    make_trainer,
    mixed_reward,
    read_jsonl,
    run_trainer,
)


def make_eval_settings(lora=False):
    arguments = {"eval_dataset": build_tiny_dataset(5)} | (make_lora_settings()["trainer_arguments"] if lora else {})
    return {"trainer_arguments": arguments, "eval_strategy": "steps", "eval_steps": 2}


def test_the_run_directory_holds_the_metrics_config_completions_and_model(model_path, tmp_path):
    trainer = make_trainer(
        "grpo",
        model_path(),
        tmp_path,
        [mixed_reward, accuracy_reward],
        max_steps=3,
        logging_steps=10,
        **make_eval_settings(),
    )
    trainer.train()

    lines = read_jsonl(tmp_path / "metrics.jsonl")
    steps = [line for line in lines if "reward" in line]
    assert [line["step"] for line in steps] == [1, 2, 3]
    assert [line["step"] for line in lines if "eval_accuracy" in line] == [0, 2, 3]
    assert steps[-1]["total_generated_tokens"] == sum(line["generated_tokens"] for line in steps)
    assert steps[0]["kl"] == 0 < steps[1]["kl"]
    for line in steps:
        assert line["reward"] == pytest.approx(line["rewards/mixed_reward/mean"] + line["accuracy"])
        assert line["step_time"] == pytest.approx(line["rollout_time"] + line["reward_time"] + line["update_time"])
        assert line["sampling/sampling_logp_difference/mean"] < 1e-5
        assert 0 < line["truncated"] < 1
        assert 1 < line["entropy"] < 3.2  # log(24) is 3.18

    config = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert (config["format_version"], config["versions"]["trl"]) == (1, trl.__version__)
    assert config["resolved"]["args"]["beta"] == 0.04
    assert {record["split"] for record in read_jsonl(tmp_path / "completions.jsonl")} == {"train", "held_out"}

    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    batch = AutoTokenizer.from_pretrained(tmp_path / "model")(
        ["1+2=", "ab"], padding=True, padding_side="left", return_tensors="pt"
    )
    assert torch.equal(saved.generate(**batch, max_new_tokens=5), trainer.model.generate(**batch, max_new_tokens=5))
    assert saved.config.use_cache
    assert not torch.equal(saved.lm_head.weight, build_model().lm_head.weight)


@pytest.mark.parametrize(
    ("algo", "lora"),
    [
        ("dapo", False),
        ("ppo", False),
        ("prime", True),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("prime", False), ("ppo", True)]),
    ],
)
def test_a_resumed_run_equals_an_uninterrupted_run(algo, lora, model_path, tmp_path):
    class InterruptCallback(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 3:
                raise KeyboardInterrupt

    settings = {"max_steps": 5, "save_strategy": "steps", "save_steps": 2, "shuffle_dataset": True}
    uninterrupted, interrupted, resumed = (
        make_trainer(algo, model_path(), tmp_path / name, **settings | make_eval_settings(lora)) for name in "abb"
    )
    uninterrupted.train()
    interrupted.add_callback(InterruptCallback())
    with pytest.raises(KeyboardInterrupt):
        interrupted.train()
    resumed.train(resume_from_checkpoint=True)

    assert all(map(torch.equal, resumed.model.parameters(), uninterrupted.model.parameters()))
    for name in ("metrics.jsonl", "completions.jsonl"):
        assert drop_time_metrics(read_jsonl(tmp_path / "b" / name)) == drop_time_metrics(
            read_jsonl(tmp_path / "a" / name)
        )


@pytest.mark.parametrize("architecture", list_architectures(PACKED_ARCHITECTURES | PADDED_ARCHITECTURES))
def test_a_checkpoint_restores_every_weight(architecture, model_path, tmp_path):
    settings = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2}
    uninterrupted, _ = run_trainer("dr_grpo", model_path(architecture), tmp_path / "a", **settings)
    checkpoint = str(tmp_path / "a" / "checkpoint-1")
    resumed, _ = run_trainer(
        "dr_grpo", model_path(architecture), tmp_path / "b", resume_from_checkpoint=checkpoint, **settings
    )
    assert torch.equal(flatten_weights(resumed.model), flatten_weights(uninterrupted.model))


def test_a_run_is_never_overwritten_but_a_failed_start_can_be_retried(model_path, tmp_path):
    def broken_reward(**kwargs):
        raise KeyError("oops")

    with pytest.raises(InputError, match="KeyError"):
        make_trainer("grpo", model_path(), tmp_path, broken_reward).train()
    make_trainer("grpo", model_path(), tmp_path).train()
    before = (tmp_path / "metrics.jsonl").read_text()
    with pytest.raises(InputError, match="another output_dir"):
        make_trainer("gpg", model_path(), tmp_path).train()
    assert (tmp_path / "metrics.jsonl").read_text() == before


def test_the_seed_determines_the_run(model_path, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        make_trainer("gpg", model_path(), tmp_path / name, seed=seed, max_steps=2).train()
    first, repeated, reseeded = (drop_time_metrics(read_jsonl(tmp_path / name / "metrics.jsonl")) for name in "abc")
    assert first == repeated != reseeded


def test_reward_functions_get_what_trl_gives_them(model_path, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "very-secret-value")
    chat = Dataset.from_list([{"prompt": [{"role": "user", "content": f"{n}+1"}], "topic": f"t{n}"} for n in range(4)])

    async def topic_reward(
        prompts, completions, topic, completion_truncated, completion_ids, log_metric, log_extra, **kwargs
    ):
        assert [prompt[0]["content"][0] for prompt in prompts] == [name[1] for name in topic] == sorted("0123" * 4)
        assert completions[0][0]["role"] == "assistant"
        assert completion_truncated == [ids[-1] not in (1, 2) for ids in completion_ids]
        log_metric("row_count", 16)
        log_extra("note", ["very-secret-value"] * 16)
        return [None if name == "t3" else 1.0 for name in topic]

    def none_reward(prompts, **kwargs):
        return [None] * len(prompts)

    make_trainer(
        "grpo", model_path(), tmp_path, [topic_reward, none_reward], {"train_dataset": chat}, reward_weights=[3, 1]
    ).train()
    [line] = read_jsonl(tmp_path / "metrics.jsonl")
    assert (line["reward"], line["rewards/row_count"]) == (3, 16)
    assert "accuracy" not in line  # neither function is known to score correctness
    assert read_jsonl(tmp_path / "completions.jsonl")[0]["extra"]["note"] == "<REDACTED>"


def test_accuracy_can_come_from_any_reward_on_any_scale(model_path, tmp_path):
    def signed_reward(prompts, **kwargs):
        return [1.0 if row % 4 == 0 else -1.0 for row in range(len(prompts))]

    trainer = make_trainer("dapo", model_path(), tmp_path, [mixed_reward, signed_reward], accuracy_from="signed_reward")
    assert trainer.evaluate(build_tiny_dataset(8))["eval_accuracy"] == 0.25


def test_a_gradient_that_overflows_is_not_applied(model_path, tmp_path):
    def huge_reward(prompts, **kwargs):
        return [3e38 * (row % 2) for row in range(len(prompts))]

    trainer = make_trainer("dr_grpo", model_path(), tmp_path, huge_reward)
    with pytest.raises(FloatingPointError, match="step 1"):
        trainer.train()
    assert all(map(torch.equal, trainer.model.parameters(), build_model().parameters()))


def test_a_half_precision_model_is_trained_in_fp32(tmp_path):
    model = build_model().bfloat16()
    before = model.lm_head.weight.detach().float()
    make_trainer("gpg", model, tmp_path, learning_rate=1e-6, bf16=True).train()
    assert (model.lm_head.weight != before).float().mean() > 0.9


def test_the_reference_is_the_model_that_training_starts_from(model_path, tmp_path):
    first = make_trainer("gpg", model_path(), tmp_path / "a", max_steps=2)
    first.train()
    make_trainer("grpo", first.model, tmp_path / "b").train()
    assert read_jsonl(tmp_path / "b" / "metrics.jsonl")[0]["kl"] == 0
    with pytest.raises(InputError, match="save_pretrained"):
        make_trainer("grpo", build_model(), tmp_path / "c")


def test_a_model_does_not_keep_an_earlier_trainers_precision(model_path, tmp_path):
    first, _ = run_trainer("gpg", model_path(), tmp_path / "a", bf16=True)
    _, [line] = run_trainer("grpo", first.model, tmp_path / "b", bf16=False)
    assert line["kl"] == 0


@pytest.mark.parametrize(("architecture", "lora"), [("llama", False), ("mixtral", False), ("llama", True)])
def test_the_best_model_is_chosen_by_held_out_reward(architecture, lora, model_path, tmp_path):
    settings = {"max_steps": 6, "save_strategy": "steps", "save_steps": 2, "load_best_model_at_end": True}
    trainer = make_trainer("gpg", model_path(architecture), tmp_path, **settings | make_eval_settings(lora))
    trainer.train()
    rewards = [line["eval_reward"] for line in read_jsonl(tmp_path / "metrics.jsonl")[1:] if "eval_reward" in line]
    assert trainer.evaluate()["eval_reward"] == max(rewards)


def test_dropout_is_off(tmp_path):
    make_trainer("gpg", build_model(attention_dropout=0.5), tmp_path).train()
    assert read_jsonl(tmp_path / "metrics.jsonl")[0]["sampling/sampling_logp_difference/mean"] < 1e-5


@pytest.mark.parametrize("init_kwargs", [None, {"use_kernels": True}])
def test_kernels_come_from_the_hub_only_if_requested(init_kwargs, model_path, tmp_path, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    trainer = make_trainer("grpo", model_path(), tmp_path, model_init_kwargs=init_kwargs, use_cpu=True)
    assert trainer.model.use_kernels == trainer.ref_model.use_kernels == bool(init_kwargs)
    assert "USE_HUB_KERNELS" not in os.environ
