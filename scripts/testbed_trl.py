"""Train stock `trl.GRPOTrainer` with the model, data and objective of one of our GRPO runs on the testbed."""

import json
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import AutoTokenizer, PrinterCallback, TrainerCallback

from grpo_ext.config.schema import TaskConfig
from grpo_ext.launch.datasets import load_datasets
from grpo_ext.rewards import accuracy_reward
from grpo_ext.runs import disk
from grpo_ext.runs.directory import RunDirectory

_COPIED_FIELDS = """
    loss_type beta epsilon epsilon_high scale_rewards use_bias_correction_kl num_generations max_completion_length
    temperature top_k top_p learning_rate lr_scheduler_type warmup_steps weight_decay adam_beta1 adam_beta2
    max_grad_norm disable_dropout bf16 use_cpu
""".split()  # noqa: SIM905


def score_completions(
    eos_id: int, completions: list[Any], completion_ids: list[list[int]], answer: list[str], **kwargs: Any
) -> list[float | None]:
    """Return `accuracy_reward`, with the truncation flags that our trainer passes and TRL does not."""
    return accuracy_reward(completions, answer, [eos_id not in ids for ids in completion_ids])


class GreedyEvaluationCallback(TrainerCallback):
    """Scores `dataset` with transformers' `generate` at step 0 and at each multiple of `interval`."""

    def __init__(self, dataset: Dataset, tokenizer: Any, interval: int) -> None:
        self._rows, self._tokenizer, self._interval = dataset[:], tokenizer, interval
        self.scores_by_step: dict[int, list[float | None]] = {}

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        if state.global_step % self._interval:
            return
        tokenizer = self._tokenizer
        inputs = tokenizer.apply_chat_template(
            self._rows["prompt"], add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(model.device)
        outputs = model.generate(**inputs, do_sample=False, max_new_tokens=args.max_completion_length, use_cache=True)
        ids = outputs[:, inputs["input_ids"].size(1) :].tolist()
        texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
        scores = score_completions(tokenizer.eos_token_id, texts, ids, self._rows["answer"])
        self.scores_by_step[state.global_step] = scores

    on_train_begin = on_step_end


def train_with_trl(run_path: Path, seed: int, output_path: Path) -> None:
    """Write the held-out scores, by step and problem, of a TRL run like the run in `run_path` to `output_path`."""
    torch.set_num_threads(1)
    run = RunDirectory(run_path)
    config, our_args, interval = run.read_config(), run.read_args(), run.read_args()["eval_steps"]
    settings = TaskConfig(**{name: config[name] for name in TaskConfig.model_fields if name in config})
    datasets = load_datasets(settings, [])
    tokenizer = AutoTokenizer.from_pretrained(settings.model.name, padding_side="left")
    evaluation = GreedyEvaluationCallback(datasets["held out"], tokenizer, interval)
    with TemporaryDirectory() as directory:
        args = trl.GRPOConfig(
            directory,
            seed=seed,
            max_steps=max(run.read_metrics()[-1]["step"] // interval, 1) * interval,
            per_device_train_batch_size=our_args["prompts_per_step"] * our_args["num_generations"],
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **{name: our_args[name] for name in _COPIED_FIELDS},
            **{name: False for name in our_args if name in ("activation_checkpointing", "gradient_checkpointing")},
        )
        reward = partial(score_completions, tokenizer.eos_token_id)
        trainer = trl.GRPOTrainer(
            settings.model.name, reward, args, datasets["train"], processing_class=tokenizer, callbacks=[evaluation]
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    disk.write_text(output_path, json.dumps(evaluation.scores_by_step))
