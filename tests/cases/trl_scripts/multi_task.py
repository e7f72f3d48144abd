"""A TRL script that parses its config, with a reward for each task: python multi_task.py MODEL DATA.jsonl --OPTION"""

import sys

from datasets import load_dataset
from trl import GRPOConfig, GRPOTrainer, TrlParser
from trl.rewards import get_soft_overlong_punishment


def digit_reward(completions, task, **kwargs):
    counts = [float(sum(map(str.isdigit, completion))) for completion in completions]
    return [count if name == "digits" else None for count, name in zip(counts, task, strict=True)]


async def letter_reward(completions, task, log_extra, **kwargs):
    counts = [float(sum(map(str.isalpha, completion))) for completion in completions]
    log_extra("letter_count", counts)
    return [count if name == "letters" else None for count, name in zip(counts, task, strict=True)]


def convert_row(row, index):
    return {"prompt": row["question"], "task": "digits" if index % 2 else "letters"}


if __name__ == "__main__":
    [training_args] = TrlParser(GRPOConfig).parse_args_and_config(sys.argv[3:])
    dataset = load_dataset("json", data_files=sys.argv[2], split="train").map(convert_row, with_indices=True)
    splits = dataset.train_test_split(test_size=2, seed=0)
    trainer = GRPOTrainer(
        model=sys.argv[1],
        reward_funcs=[digit_reward, letter_reward, get_soft_overlong_punishment(12, 4)],
        args=training_args,
        train_dataset=splits["train"],
        eval_dataset=splits["test"],
    )
    trainer.train()
    trainer.save_model(training_args.output_dir)
