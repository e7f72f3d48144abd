"""A TRL script with no config: python quick_start.py MODEL DATA.jsonl"""

import sys

from datasets import load_dataset
from trl import GRPOTrainer

dataset = load_dataset("json", data_files=sys.argv[2], split="train").rename_column("question", "prompt")


def count_distinct_characters(completions, **kwargs):
    return [float(len(set(completion))) for completion in completions]


trainer = GRPOTrainer(model=sys.argv[1], reward_funcs=count_distinct_characters, train_dataset=dataset)
trainer.train()
