"""How a config converts, accepts or rejects the options of a TRL script."""

import dataclasses
import pickle

import pytest
import trl

from grpo_ext.config.trl_defaults import describe_different_defaults
from grpo_ext.trainers import TRAINERS, DAPOConfig, GPGConfig, GRPOConfig
from grpo_ext.validation import InputError


@pytest.mark.parametrize("process_count", [1, 2])
@pytest.mark.parametrize(
    "settings",
    [
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 6},
        {"gradient_accumulation_steps": 1},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "steps_per_generation": 8},
        {"per_device_train_batch_size": 3, "generation_batch_size": 36},
    ],
    ids=str,
)
def test_batch_fields_give_trls_rollout_and_update_sizes(settings, process_count, monkeypatch):
    monkeypatch.setattr(trl.GRPOConfig, "world_size", process_count)
    stock = trl.GRPOConfig(num_generations=4, use_cpu=True, **settings)
    config = DAPOConfig(num_generations=4, **settings)
    assert config.prompts_per_step * 4 == stock.generation_batch_size
    assert config.updates_per_step == stock.steps_per_generation / stock.gradient_accumulation_steps


def test_step_counts_are_converted_once_with_the_batch_fields():
    step_counts = {"max_steps": 100, "save_steps": 10, "warmup_steps": 0.1}
    config = GRPOConfig(steps_per_generation=2, num_iterations=2, **step_counts)
    assert [getattr(config, name) for name in step_counts] == [25, 3, 0.1]
    assert "max_steps=25, save_steps=3" in config.notes[0]
    assert dataclasses.replace(pickle.loads(pickle.dumps(config))).to_dict() == config.to_dict()
    assert GRPOConfig(num_iterations=2, max_steps=100).max_steps == 100


def test_the_evaluation_delay_and_the_schedulers_step_counts_are_converted():
    schedule = {"lr_scheduler_type": "warmup_stable_decay", "lr_scheduler_kwargs": {"num_decay_steps": 20}}
    config = GRPOConfig(steps_per_generation=4, eval_strategy="steps", eval_delay=40, warmup_steps=8, **schedule)
    assert (config.eval_delay, config.lr_scheduler_kwargs) == (10, {"num_decay_steps": 5})
    assert "0 in all updates of the first" in config.notes[0]
    assert GRPOConfig(steps_per_generation=4, eval_strategy="epoch", eval_delay=2).eval_delay == 2


@pytest.mark.parametrize(
    ("config_class", "settings", "message"),
    [
        (GRPOConfig, {"per_device_train_batch_size": 15}, "are prompts_per_step=2, updates_per_step=1"),
        (
            GRPOConfig,
            {"gradient_accumulation_steps": 4, "steps_per_generation": 2},
            "prompts_per_step=4, updates_per_step=1",
        ),
        (GRPOConfig, {"generation_batch_size": 8, "steps_per_generation": 1}, "remove one"),
        (GRPOConfig, {"gradient_accumulation_steps": 2, "prompts_per_step": 8}, "contradicts prompts_per_step=8"),
        (GRPOConfig, {"gradient_accumulation_steps": 0}, "greater than or equal to 1"),
        (GPGConfig, {"steps_per_generation": 2}, "no ratio.*prompts_per_step=2"),
        (GRPOConfig, {"loss_type": "cispo", "delta": 2}, "delta=2 is invalid"),
        (GRPOConfig, {"loss_type": "cispo", "epsilon_high": 0.28}, "greater than or equal to 1"),
        (DAPOConfig, {"loss_type": "cispo"}, "CISPOTrainer"),
        (DAPOConfig, {"loss_type": "sapo"}, "SAPOTrainer"),
        (DAPOConfig, {"multi_objective_aggregation": "normalize_then_sum"}, "overlong_factor=0"),
        (GRPOConfig, {"multi_objective_aggregation": "normalize_then_sum", "scale_rewards": False}, "no effect"),
        (GRPOConfig, {"delta": 0.5}, "greater than 1"),
        (GRPOConfig, {"stop_strings": [""]}, "at least 1"),
        (GRPOConfig, {"fp16": True, "bf16": True}, "set one"),
        (GRPOConfig, {"fp16": True, "distributed": "fsdp"}, "use bf16"),
    ],
    ids=str,
)
def test_an_inexact_or_conflicting_option_is_rejected_with_a_remedy(config_class, settings, message):
    with pytest.raises(InputError, match=message):
        config_class(**settings)


def test_every_unsupported_option_is_in_one_error_and_only_a_typo_gets_a_suggestion():
    settings = {"loss_type": "vespo", "optim": "lomo", "repetition_penalty": 1.1, "torch_compile": True}
    settings |= {"generation_kwargs": {"num_beams": 2}, "max_prompt_length": 9, "gamma": 0.9, "temprature": 0.5}
    with pytest.raises(InputError, match=r"^8 settings") as error:
        GRPOConfig(**settings)
    lines = str(error.value).splitlines()[1:]
    assert all(any(name in line for line in lines) for name in settings)
    assert ["temprature" in line for line in lines] == ["Did you mean" in line for line in lines]


@pytest.mark.parametrize(
    ("setting", "rejecting_algos"),
    [
        ({"delta": 2.0}, {"gpg", "cispo", "sapo", "distill"}),
        ({"scale_rewards": "batch"}, {"distill", "ppo", "prime", "rloo", "reinforce_pp"}),
        (
            {"multi_objective_aggregation": "normalize_then_sum"},
            {"distill", "dapo", "gpg", "ppo", "prime", "rloo", "reinforce_pp"},
        ),
        ({"use_bias_correction_kl": True}, {"distill", "ppo", "rloo", "reinforce_pp"}),
    ],
    ids=lambda value: str(sorted(value)),
)
def test_an_algorithm_rejects_a_loss_option_that_it_would_ignore(setting, rejecting_algos):
    for algo, trainer_class in TRAINERS.items():
        if algo in rejecting_algos:
            with pytest.raises(InputError, match=next(iter(setting))):
                trainer_class.config_class(**setting)
        else:
            assert setting.items() <= trainer_class.config_class(**setting).to_dict().items()


def test_an_option_without_effect_is_reset_and_reported():
    config = GRPOConfig(dataloader_num_workers=4, use_liger_kernel=True)
    assert config.notes == [
        "These settings have no effect on this training step: dataloader_num_workers, use_liger_kernel."
    ]
    assert (config.dataloader_num_workers, config.use_liger_kernel) == (0, False)


@pytest.mark.parametrize("options", [{"stop": ["a"]}, {"stop_strings": "a"}], ids=str)
def test_generation_kwargs_set_the_stop_strings(options):
    assert GRPOConfig(generation_kwargs=options).stop_strings == ["a"]


def test_the_defaults_line_lists_only_the_defaults_in_force():
    line = describe_different_defaults(GRPOConfig(bf16=False))
    for difference in ("beta=0.04 (TRL: 0)", "loss_type=grpo (TRL: dapo)", "prompts_per_step=8 (TRL: 1)"):
        assert difference in line
    assert "vllm" not in line and "bf16" not in line and "\n" not in line
    settings = {"beta": 0, "loss_type": "grpo", "lr_scheduler_type": "cosine", "gradient_accumulation_steps": 2}
    config = GRPOConfig(**settings, logging_steps=1, save_strategy="no", bf16=False)
    assert describe_different_defaults(config) == "defaults that differ from TRL's: disable_dropout=True (TRL: False)"
