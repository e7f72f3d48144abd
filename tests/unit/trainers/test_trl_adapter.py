"""The private names of TRL and transformers that the adapter relies on."""

import inspect
from types import SimpleNamespace

import pytest
import trl
from transformers import TrainerCallback

from grpo_ext.rewards.identity import identify_scorer
from grpo_ext.trainers import TRAINERS
from grpo_ext.trainers.trl_adapter import TRLAdapter
from helpers.tiny import flatten_weights, make_trainer, read_jsonl

PRIVATE_METHODS = {
    "_build_accelerator_args": ["kwargs"],
    "_clip_grad_norm": ["model"],
    "_get_grad_norm": ["model", "grad_norm"],
    "_load_best_model": [],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_rng_state": ["checkpoint"],
    "_prepare_for_training": ["max_steps", "train_dataloader", "resume_from_checkpoint"],
    "_save": ["output_dir", "state_dict"],
    "_save_checkpoint": ["model", "trial"],
    "_save_rng_state": ["output_dir"],
    "_send_telemetry": [],
}


def get_parameter_names(method_name):
    return list(inspect.signature(getattr(trl.GRPOTrainer, method_name)).parameters)[1:]


def test_the_private_methods_have_the_expected_parameters():
    assert {name: get_parameter_names(name) for name in PRIVATE_METHODS} == PRIVATE_METHODS
    assert "epoch" in get_parameter_names("_run_epoch")
    overridden = {name for name, value in vars(TRLAdapter).items() if name[0] == "_" != name[1] and callable(value)}
    assert overridden <= {*PRIVATE_METHODS, "_run_epoch"}
    for trainer_class in TRAINERS.values():
        assert issubclass(trainer_class, trl.GRPOTrainer)
        assert trainer_class._send_telemetry is TRLAdapter._send_telemetry


@pytest.mark.parametrize(("distributed", "expected"), [("none", (0, 0)), ("zero3", (1, 0)), ("fsdp", (0, 1))])
def test_vllm_weight_sync_knows_how_the_weights_are_sharded(distributed, expected, model_path, tmp_path, monkeypatch):
    trainer = make_trainer("gpg", model_path(), tmp_path)
    trainer.args.distributed = distributed
    # Only the engine's start-up needs vLLM; the rest of `VLLMGeneration` is TRL's own.
    monkeypatch.setattr("trl.generation.vllm_generation.VLLMGeneration._init_vllm", lambda self: None)
    monkeypatch.setattr("trl.generation.vllm_generation.LLM", SimpleNamespace, raising=False)
    backend = trainer.start_vllm({}, {})._dist
    assert (backend.is_zero3, backend.is_fsdp) == expected


def test_the_trainer_adds_no_optimizer_step_or_event_to_ours(model_path, tmp_path):
    events = []

    class EventRecorder(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **kwargs):
            events.append("before")

        def on_optimizer_step(self, args, state, control, **kwargs):
            events.append("after")

    trainer = make_trainer("dr_grpo", model_path(), tmp_path, max_steps=2, updates_per_step=3)
    trainer.add_callback(EventRecorder())
    trainer.create_optimizer().register_step_post_hook(lambda *arguments: events.append("step"))
    trainer.train()
    assert events == ["before", "step", "after"] * 6
    assert trainer.lr_scheduler.last_epoch == 2
    assert "reward" in trainer.state.log_history[0]  # through TRL's `_metrics`


def test_an_optimizer_that_replaces_the_first_one_is_the_one_that_steps(model_path, tmp_path):
    settings = {"max_steps": 2, "lr_scheduler_type": "linear", "save_strategy": "steps", "save_steps": 2}
    trainer = make_trainer("gpg", model_path(), tmp_path, **settings)
    trainer.train()
    weights = flatten_weights(trainer.model)
    trainer.optimizer, trainer.args.max_steps = None, 4
    trainer.train(resume_from_checkpoint=True)
    assert [line["learning_rate"] for line in read_jsonl(tmp_path / "metrics.jsonl")[2:]] == [5e-3, 2.5e-3]
    assert not flatten_weights(trainer.model).equal(weights)


def test_reward_functions_that_replace_the_first_ones_are_called_and_recorded(model_path, tmp_path):
    def constant_reward(completions, **kwargs):
        return [7.0] * len(completions)

    trainer = make_trainer("gpg", model_path(), tmp_path, max_rounds=1)
    trainer.reward_funcs = [constant_reward]
    trainer.train()
    [record] = trainer.run_logger.run_directory.read_config()["resolved"]["reward_history"]
    assert (trainer.step_metrics["reward"], record["scorers"]) == (7, [identify_scorer(constant_reward)])
