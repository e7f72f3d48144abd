"""Jobs that compare a distributed mode with one process."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from helpers.tiny import (
    CHECKPOINTING_FIELD,
    build_tiny_dataset,
    make_lora_settings,
    make_trainer,
)

JOBS = {  # algorithm, then the architecture or `lora`
    "gpg": {"prompts_per_step": 1, "warmup_steps": 2, "max_grad_norm": 0},  # an idle rank; a warm-up
    "ppo": {"prompts_per_step": 5, "num_generations": 1, "beta": 0.1, "critic_warmup": 1, "critic_learning_rate": 1e-2},
    # The entropy term selects the fused LM head.
    "grpo+qwen2": {"prompts_per_step": 3, "token_budget": 30, "entropy_coef": 0.01, CHECKPOINTING_FIELD: True},
    "dr_grpo+mixtral": {"prompts_per_step": 2, "weight_decay": 0.1},  # padded; updates with no rows
    "dapo": {"prompts_per_step": 3, "optim": "sgd", "max_grad_norm": 0.01},
    "prime": {"max_rounds": 1, "token_budget": 30},
    "grpo+lora": {"prompts_per_step": 2, CHECKPOINTING_FIELD: True},
    "prime+lora": {"prompts_per_step": 3, "max_rounds": 1, "share_prompts": False},
}
COMMON_SETTINGS = {
    "max_steps": 3,
    "max_completion_length": 6,
    "adam_epsilon": 1e-3,
    "learning_rate": 3e-3,
    "eval_strategy": "steps",
    "eval_steps": 3,
}


def get_architecture(job):
    return job.partition("+")[2].replace("lora", "") or "llama"


def run_job(job, models_directory, directory, **settings):
    arguments = {"eval_dataset": build_tiny_dataset(3)} | (
        make_lora_settings()["trainer_arguments"] if "lora" in job else {}
    )
    model, settings = str(Path(models_directory, get_architecture(job))), COMMON_SETTINGS | JOBS[job] | settings
    make_trainer(job.partition("+")[0], model, directory, trainer_arguments=arguments, **settings).train()


def skip_deepspeed_compilation():
    """DeepSpeed would compile an operator for two minutes, and a GPU uses PyTorch's collectives in any case."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def collect_tensors(value):
    if isinstance(value, dict):
        return [tensor for key in sorted(value) for tensor in collect_tensors(value[key])]
    return [value.flatten()] if isinstance(value, torch.Tensor) else []


def load_checkpoint_vectors(checkpoint):
    """Return the tensors of each file in `checkpoint` as one vector, by file name."""
    files = {path.name: load_file(path) for path in checkpoint.glob("*.safetensors")}
    files |= {path.name: torch.load(path) for path in checkpoint.glob("*.pt")}
    # Scalars are left out, because the optimizer's step counts would dominate its moments.
    return {
        name: torch.cat(parts)
        for name, state in files.items()
        if (parts := [tensor for tensor in collect_tensors(state) if len(tensor) > 1])
    }
