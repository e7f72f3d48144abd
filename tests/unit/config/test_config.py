"""Settings that the trainers reject in Python. The model does not exist, so each error precedes loading it."""

import dataclasses
import pickle

import pytest
import trl
from datasets import Dataset
from peft import PromptTuningConfig

from grpo_ext import hardware
from grpo_ext.trainers import (
    TRAINERS,
    CISPOConfig,
    DAPOConfig,
    GPGConfig,
    GPGTrainer,
    GRPOConfig,
    PPOConfig,
    PRIMEConfig,
)
from grpo_ext.validation import InputError
from helpers.tiny import build_tiny_dataset, make_lora_settings, make_trainer, mixed_reward


@pytest.mark.parametrize(
    ("config_class", "settings", "message"),
    [
        (GRPOConfig, {"prompts_per_stp": 4}, "Did you mean 'prompts_per_step'"),
        (GRPOConfig, {"per_device_train_batch_size": 6}, "prompts_per_step"),
        (GRPOConfig, {"steps_per_generation": 3, "gradient_accumulation_steps": 2}, "updates_per_step"),
        (GRPOConfig, {"num_generations": 1}, "2 or more"),
        (GRPOConfig, {"learning_rate": float("nan")}, "learning_rate=nan"),
        (GRPOConfig, {"temperature": 0}, "greater than 0"),
        (GRPOConfig, {"max_completion_length": None}, "max_completion_length"),
        (GRPOConfig, {"loss_type": "drgrpo"}, "Did you mean 'dr_grpo'"),
        (GRPOConfig, {"updates_per_step": 65}, "64 rows"),
        (GRPOConfig, {"use_vllm": True, "top_k": 5, "temperature": 0.7}, "temperature of 1"),
        (GRPOConfig, {"use_vllm": True, "vllm_server_port": 1}, "rollout=vllm_server"),
        (GRPOConfig, {"use_vllm": True, "vllm_mode": "server", "sampler_memory_gb": 9}, "no effect on a server"),
        (GRPOConfig, {"max_logprob_gap": 1}, "no effect without rollout=vllm"),
        (GRPOConfig, {"deepspeed": "ds.json"}, "set distributed to zero2"),
        (GRPOConfig, {"distributed": "zero_3"}, "Did you mean 'zero3'"),
        (GRPOConfig, {"distributed": "fsdp", "offload": True}, "use zero3"),
        (GRPOConfig, {"distributed": "fsdp", "optim": "adafactor"}, "cannot be sharded"),
        (GRPOConfig, {"distributed": "zero3", "sync_ref_model": True}, "use fsdp or zero2"),
        (GRPOConfig, {"repetition_penalty": 1.2}, "repetition_penalty is not supported"),
        (GRPOConfig, {"off_policy_mask_threshold": 0.0}, "off_policy_mask_threshold is not supported"),
        (GRPOConfig, {"hub_token": "x"}, "HF_TOKEN"),
        (GRPOConfig, {"model_init_kwargs": {"token": "x"}}, "HF_TOKEN"),
        (GRPOConfig, {"warmup_steps": 5, "lr_scheduler_type": "constant"}, "constant_with_warmup"),
        (GRPOConfig, {"vllm_importance_sampling_clip_max": -1}, "greater than 0"),
        (GRPOConfig, {"lr_scheduler_type": "cosine_with_min_lr"}, "min_lr"),
        (GRPOConfig, {"lr_scheduler_kwargs": {"min_lr": 0}}, "no effect"),
        (GRPOConfig, {"report_to": "wandbb"}, "Did you mean 'wandb'"),
        (GRPOConfig, {"optim": "galore_adamw"}, "cannot be used"),
        (GRPOConfig, {"metric_for_best_model": "eval_acuracy"}, "Did you mean 'accuracy'"),
        (GPGConfig, {"sync_ref_model": True}, "set beta"),
        (DAPOConfig, {"warmup_steps": 10, "lr_scheduler_type": "constant"}, "constant_with_warmup"),
        (DAPOConfig, {"overlong_buffer": 100}, "less than or equal to 1"),
        (GPGConfig, {"updates_per_step": 4}, "no ratio"),
        (GPGConfig, {"epsilon": 0.1}, "no ratio"),
        (GRPOConfig, {"importance_sampling_level": "sequence"}, "algo=gspo"),
        (PPOConfig, {"scale_rewards": "group"}, "whitens"),
        (PPOConfig, {"lam": 1.5}, "less than or equal to 1"),
        (PPOConfig, {"num_generations": 0}, "num_generations=0"),
        (PRIMEConfig, {"num_generations": 1}, "2 or more"),
        (PRIMEConfig, {"accuracy_lower": 0.3, "accuracy_upper": 0.4, "num_generations": 4}, "widen the range"),
        (PRIMEConfig, {"beta": 0.1, "sync_ref_model": True}, "frozen reference"),
        (CISPOConfig, {"epsilon": 0.2}, "no lower clip"),
        (CISPOConfig, {"epsilon_high": 0.28}, "greater than or equal to 1"),
    ],
    ids=str,
)
def test_an_invalid_setting_is_rejected_with_a_remedy(config_class, settings, message):
    with pytest.raises(InputError, match=message):
        config_class(**settings)


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ({"train_dataset": Dataset.from_dict({"question": ["a"]})}, {}, "'prompt' column"),
        ({"train_dataset": build_tiny_dataset().to_iterable_dataset()}, {}, "datasets.Dataset"),
        ({"train_dataset": Dataset.from_dict({"prompt": ["a"]})}, {}, "mixed_reward needs a column 'answer'"),
        ({"tools": [len]}, {}, "The tool len cannot be described"),
        ({"peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)}, {}, "use LoRA"),
        (make_lora_settings(alora_invocation_tokens=[5])["trainer_arguments"], {}, "alora_invocation_tokens"),
        (make_lora_settings()["trainer_arguments"], {"sync_ref_model": True}, "adapter"),
        ({}, {"eval_strategy": "steps"}, "eval_dataset"),
        ({}, {"accuracy_from": "mixd_reward"}, "Did you mean 'mixed_reward'"),
        ({}, {"reward_weights": [1, 2]}, "2 reward_weights"),
        ({}, {"model_init_kwargs": {"dtype": "bfloat16"}}, "round most updates away"),
        ({}, {"model_init_kwargs": {"attn_implementation": "eager"}}, "share_prompts"),
    ],
)
def test_an_invalid_argument_is_rejected_before_the_model_loads(arguments, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        make_trainer("grpo", "no/such-model", tmp_path, trainer_arguments=arguments, **settings)


@pytest.mark.parametrize("algo", ["dapo", "prime"])
def test_an_ambiguous_accuracy_reward_is_rejected(algo, tmp_path):
    with pytest.raises(InputError, match="accuracy_from"):
        make_trainer(algo, "no/such-model", tmp_path, [mixed_reward, mixed_reward])


@pytest.mark.parametrize("config_class", [DAPOConfig, trl.GRPOConfig])
def test_another_algorithms_config_is_rejected(config_class):
    with pytest.raises(InputError, match="GPGConfig"):
        GPGTrainer("no/such-model", mixed_reward, config_class(use_cpu=True), build_tiny_dataset())


@pytest.mark.parametrize("trainer_class", TRAINERS.values())
def test_a_config_can_be_copied(trainer_class):
    config = trainer_class.config_class(prompts_per_step=3, num_generations=5, eval_strategy="steps")
    assert dataclasses.replace(config, seed=1).to_dict() == config.to_dict() | {"seed": 1}
    assert pickle.loads(pickle.dumps(config)).to_dict() == config.to_dict()


def test_trls_argument_parser_reads_a_config():
    [config] = trl.TrlParser(DAPOConfig).parse_args_into_dataclasses(["--prompts_per_step", "3"])
    assert (config.prompts_per_step, config.epsilon_high) == (3, 0.28)


def test_precision_follows_the_hardware_unless_it_is_set():
    assert GRPOConfig(use_cpu=True).bf16 == hardware.has_native_bf16(use_cpu=True)
    assert [GRPOConfig(use_cpu=True, bf16=choice).bf16 for choice in (True, False)] == [True, False]
