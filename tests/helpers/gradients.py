"""The gradient of our step and of stock TRL's, on the same rollout."""

import torch
import trl

from grpo_ext.models.loading import load_model
from helpers.tiny import (
    CHECKPOINTING_FIELD,
    DEFAULT_TRAINER_SETTINGS,
    GradientRecorder,
    build_tiny_dataset,
    build_tokenizer,
    make_trainer,
    mixed_reward,
)

# These are written out instead of read from our configs, so that they also pin the presets to the papers.
TRL_SETTINGS = {
    "grpo": {"loss_type": "grpo", "scale_rewards": "group", "beta": 0.04, "use_bias_correction_kl": False},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none", "beta": 0.0},
    "dapo": {"loss_type": "dapo", "scale_rewards": "group", "beta": 0.0, "epsilon_high": 0.28},
    "gpg": {"loss_type": "dapo", "scale_rewards": "none", "beta": 0.0},
    "rloo": {"loss_type": "dr_grpo", "scale_rewards": "none", "beta": 0.0},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo"},
    "sapo": {"loss_type": "sapo"},
}
SINGLE_ROUND_SETTINGS = {"dapo": {"dynamic_sampling": False}, "gpg": {"valid_threshold": 0.0}}


def load_perturbed_model(path):
    """Load the model at `path` with added noise, so that the KL term against its reference has a gradient."""
    model = load_model(path)
    torch.manual_seed(1)
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return model


def run_our_step(algo, path, directory, common_settings, lora=None, other_rewards=(), **settings):
    """Train for one step, and return our trainer and the completions that it sampled."""
    completions = []

    def record_reward(completion_ids, **kwargs):
        completions.extend(completion_ids)
        return mixed_reward(completion_ids, **kwargs)

    settings = SINGLE_ROUND_SETTINGS.get(algo, {}) | common_settings | settings
    settings = {"updates_per_step": 1, "max_grad_norm": 0} | settings
    trainer = make_trainer(
        algo, load_perturbed_model(path), directory, [record_reward, *other_rewards], {"peft_config": lora}, **settings
    )
    if trainer.ref_model is not None:
        trainer.ref_model.load_state_dict(load_model(path).state_dict(), strict=False)  # as in TRL, but with no towers
    trainer.train()
    return trainer, completions


def compute_trl_gradients(algo, path, directory, common_settings, completions, lora=None, other_rewards=()):
    """Return the gradient of each of stock TRL's optimizer steps on `completions`."""

    def replay_completions(prompts, trainer):
        return {
            "prompt_ids": trainer.processing_class(prompts)["input_ids"],
            "completion_ids": completions,
            "logprobs": None,
        }

    rewards, gradients = [mixed_reward, *other_rewards], GradientRecorder()
    settings = DEFAULT_TRAINER_SETTINGS | TRL_SETTINGS[algo] | common_settings
    if algo == "dapo":
        rewards.append(trl.rewards.get_soft_overlong_punishment(12, 2))
        settings["reward_weights"] = [1.0, 0.5]
    settings |= {
        "max_steps": common_settings.get("num_iterations", 1),
        "lr_scheduler_type": "constant",
        CHECKPOINTING_FIELD: False,
    }
    args = trl.GRPOConfig(
        str(directory), per_device_train_batch_size=16, max_grad_norm=0, disable_dropout=True, **settings
    )
    trl.GRPOTrainer(
        load_perturbed_model(path),
        rewards,
        args,
        build_tiny_dataset(),
        processing_class=build_tokenizer(),
        callbacks=[gradients],
        rollout_func=replay_completions,
        peft_config=lora,
    ).train()
    # GPG's α, as one of the four groups has equal rewards, and RLOO's G / (G − 1).
    factor = 4 / 3 if algo in ("gpg", "rloo") else 1
    return [factor * gradient for gradient in gradients.steps]
