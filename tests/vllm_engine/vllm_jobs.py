"""The jobs of `test_vllm.py`. Each runs in child processes, and writes what it measured to `results.json`.

python vllm_jobs.py JOB MODEL_DIRECTORY OUTPUT_DIRECTORY SETTINGS_JSON
"""

import json
import os
import sys
from dataclasses import asdict, replace
from pathlib import Path

import torch
from accelerate.utils import release_memory

from grpo_ext.processes import leave_process_group
from grpo_ext.rollout import Sampling, generate_prompt_seeds
from grpo_ext.rollout.stop_strings import StopStringMatcher
from grpo_ext.rollout.vllm import EngineSampler
from grpo_ext.validation import InputError, TrainingStoppedError
from helpers.episodes import LetterGame, build_chat_dataset, parity_reward
from helpers.tiny import STOP_IDS, make_lora_settings, make_trainer, mixed_reward, read_jsonl

STEP_COUNT = 3
PROMPT_IDS = [[7, 8, 9], [7, 8, 9], [12, 19, 4, 4, 16, 22]]
ENGINE_CONTEXT_LENGTH = 64
STOP_STRINGS = ["a", "<pad>", *(f"{first}{second}" for first in range(5) for second in "56")]


def make_vllm_trainer(model_directory, output_directory, reward, algo="gpg", lora=False, **settings):
    settings |= {"use_vllm": True, "use_cpu": not torch.cuda.is_available(), "max_steps": STEP_COUNT}
    # At the tiny trainers' default learning rate, PPO collapses to one completion, whatever the seed.
    settings |= {"learning_rate": 1e-3, "prompts_per_step": 3, "max_completion_length": 24}
    settings |= make_lora_settings() if lora else {}
    return make_trainer(algo, model_directory, output_directory, reward, **settings)


def sample_ids(sampler, sampling, seed):
    groups = sampler.sample(PROMPT_IDS, generate_prompt_seeds([seed], len(PROMPT_IDS)), sampling)
    return [[completion.ids for completion in group] for group in groups]


def train_and_sample(model_directory, output_directory, **settings):
    """Train, and return the token ids that the trainer's sampler then gives for several seeds and settings."""
    trainer = make_vllm_trainer(model_directory, output_directory, mixed_reward, **settings)
    trainer.train()
    sampler = trainer.rollout_worker.sampler
    with sampler.current_weights():
        samples = [sample_ids(sampler, trainer.sampling, seed) for seed in (1, 1, 2)]
        matcher = StopStringMatcher(STOP_STRINGS, trainer.processing_class)
        samples.append(sample_ids(sampler, replace(trainer.sampling, stop_matcher=matcher), 1))
    trainer.close()
    return dict(zip(("first", "same_seed", "other_seed", "with_stop_strings"), samples, strict=True))


def train_with_stale_engine(model_directory, output_directory, **settings):
    """Change the policy after the weight sync, and return the message of the error that stops the run, or None."""

    @torch.no_grad()
    def perturb_weights_and_score(**kwargs):
        for parameter in trainer.model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.5)
                if hasattr(parameter, "ds_tensor"):  # ZeRO-3's shard
                    parameter.ds_tensor.add_(0.5)
        return mixed_reward(**kwargs)

    trainer = make_vllm_trainer(model_directory, output_directory, perturb_weights_and_score, **settings)
    try:
        trainer.train()
    except TrainingStoppedError as error:
        return str(error)
    finally:
        trainer.close()
    return None


def run_training_job(model_directory, output_directory, **settings):
    """Run two trainers in turn, so that the second also checks that `close` releases the engine."""
    if settings.get("distributed") == "zero3":
        import deepspeed

        # On a CPU, DeepSpeed would spend minutes compiling these collectives. A GPU uses PyTorch's in any case.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    results = train_and_sample(model_directory, output_directory / "run", **settings)
    release_memory()
    stale_directory = output_directory / "stale_run"
    return results | {"stale_error": train_with_stale_engine(model_directory, stale_directory, **settings)}


def run_episodes_job(model_directory, output_directory, lora=False, **settings):
    """Train on three-turn episodes, and return the metrics of each step."""
    arguments = make_lora_settings()["trainer_arguments"] if lora else {}
    arguments |= {"train_dataset": build_chat_dataset(), "environment_factory": LetterGame}
    settings |= {"trainer_arguments": arguments, "skip_zero_advantage": False, "max_environment_tokens": 200}
    trainer = make_vllm_trainer(model_directory, output_directory, parity_reward, **settings)
    trainer.train()
    trainer.close()
    return read_jsonl(output_directory / "metrics.jsonl")


def run_engine_job(model_directory, output_directory):
    """Sample from saved weights, within the engine's context length and then beyond it."""
    engine_arguments = {"model": model_directory, "dtype": "float32", "max_model_len": ENGINE_CONTEXT_LENGTH}
    sampler = EngineSampler(engine_arguments | {"gpu_memory_utilization": 0.2}, adapter=None)
    groups = sampler.sample(PROMPT_IDS, range(len(PROMPT_IDS)), Sampling(8, 12, STOP_IDS))
    results = {"groups": [list(map(asdict, group)) for group in groups], "context_error": None}
    try:
        sampler.sample([[5] * (ENGINE_CONTEXT_LENGTH - 2)], [0], Sampling(8, 12, STOP_IDS))
    except InputError as error:
        results["context_error"] = str(error)
    sampler.close()
    return results


def main():
    job, model_directory, output_directory, settings = sys.argv[1:]
    run_job = {"training": run_training_job, "episodes": run_episodes_job, "engine": run_engine_job}[job]
    is_main_process = os.environ.get("RANK", "0") == "0"
    results = run_job(model_directory, Path(output_directory), **json.loads(settings))
    if is_main_process:
        Path(output_directory, "results.json").write_text(json.dumps(results))
    leave_process_group()


if __name__ == "__main__":
    main()
