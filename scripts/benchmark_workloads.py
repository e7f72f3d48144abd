"""The jobs that `benchmark.py` times, with their data and models."""

import random
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from benchmark_families import FAMILY_NAMES, build_family_config
from datasets import Dataset
from shapes import build_preset_config
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from grpo_ext.config.groups import read_built_in_config
from grpo_ext.data.arithmetic import arithmetic
from grpo_ext.data.columns import ColumnMapping
from grpo_ext.data.dataset import as_dataset
from grpo_ext.data.preprocessing import PreprocessingOptions, preprocess_table
from grpo_ext.data.sources import read_splits

SYSTEM_PROMPT = read_built_in_config("prompt/boxed.yaml")["system"]
MAX_RANDOM_PROMPT_LENGTH = 240
STOP_ID = 1000  # of a model with random weights
_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Workload:
    model: Any = _DEFAULT_MODEL  # or the config of one with random weights
    data: str = "gsm8k"
    prompt_count: int = 4
    generation_count: int = 8
    max_tokens: int = 256
    algo: str = "dr_grpo"
    learning_rate: float = 1e-6
    real_reward: bool = False
    lora: bool = False
    target_accuracy: float | None = None  # train until this held-out accuracy
    trl_micro_batch_sizes: tuple[int, ...] = (2, 4, 8)
    trl_generation_rows: int | None = None  # the most rows whose fp32 KV cache fits in one call to `generate`
    round_count: int = 1  # above 1, compare our rollouts of this many resampling rounds with those of one round
    tool_seconds: float | None = None  # if set, completions are four-turn episodes with a tool that takes this long

    @property
    def has_random_weights(self) -> bool:
        return not isinstance(self.model, str)

    @property
    def is_for_gpu(self) -> bool:
        return self.data == "random"

    @property
    def has_fixed_lengths(self) -> bool:
        return self.data == "gsm8k_tokens"

    @property
    def row_count(self) -> int:
        return self.prompt_count * self.generation_count


_BASE_GPU_WORKLOAD = Workload(data="random", prompt_count=16, max_tokens=512)
_GPU_WORKLOADS = {
    "qwen1.5b": replace(_BASE_GPU_WORKLOAD, model=build_preset_config("qwen1.5b"), trl_micro_batch_sizes=(8, 16)),
    "llama3b": replace(
        _BASE_GPU_WORKLOAD, model=build_preset_config("llama3b"), trl_micro_batch_sizes=(4, 8), trl_generation_rows=128
    ),
}
_FAMILY_WORKLOADS = {
    name: Workload(build_family_config(name), "gsm8k_tokens", 4 if name == "qwen3_5" else 1, trl_micro_batch_sizes=(4,))
    for name in FAMILY_NAMES
}
WORKLOADS = {
    "gsm8k": Workload(),
    "real_reward": Workload(real_reward=True),
    "kl": Workload(algo="grpo"),
    "few_shot": Workload(
        data="few_shot", prompt_count=2, generation_count=16, max_tokens=64, trl_micro_batch_sizes=(1, 2)
    ),
    "quickstart": Workload(
        data="arithmetic",
        prompt_count=8,
        max_tokens=32,
        algo="grpo",
        learning_rate=2e-5,
        real_reward=True,
        target_accuracy=0.5,
        trl_micro_batch_sizes=(8, 16),
    ),
    "360m": Workload("HuggingFaceTB/SmolLM2-360M-Instruct", "math", trl_micro_batch_sizes=(2, 4)),
    "lora": Workload(data="math", lora=True),
    "tools": Workload(data="arithmetic", prompt_count=2, tool_seconds=0.0),
    "slow_tools": Workload(data="arithmetic", prompt_count=2, tool_seconds=0.2),
    **_FAMILY_WORKLOADS,
    **_GPU_WORKLOADS,
    **{f"{name}_64": replace(workload, prompt_count=64) for name, workload in _GPU_WORKLOADS.items()},
    **{f"{name}_dapo": replace(workload, algo="dapo", round_count=4) for name, workload in _GPU_WORKLOADS.items()},
}


def load_problems(workload: Workload, paths: dict[str, str]) -> Dataset:
    if workload.data == "random":
        rng = random.Random(0)
        prompts = (rng.choices(range(1000), k=rng.randint(60, MAX_RANDOM_PROMPT_LENGTH)) for _ in range(1000))
        return Dataset.from_dict({"prompt": [" ".join(map(str, ids)) for ids in prompts]})
    if workload.data == "arithmetic":
        return as_dataset(arithmetic()[0], SYSTEM_PROMPT)
    path = paths["math" if workload.data == "math" else "gsm8k"]
    table = next(split for split in read_splits(path, None, ColumnMapping()) if split is not None)[:500]
    problems = preprocess_table(table, PreprocessingOptions(), path)[0]
    if workload.data == "few_shot":  # each prompt has different examples, so prompts share no prefix
        shots = iter("Question: " + table["question"] + "\nAnswer: " + table["answer"] + "\n\n")
        problems = problems[-50:].assign(
            question=lambda rows: ["".join(next(shots) for _ in range(4)) + f"Question: {q}" for q in rows["question"]]
        )
    dataset = as_dataset(problems, SYSTEM_PROMPT)
    return _convert_to_tokens(workload, dataset, list(table["answer"])) if workload.has_fixed_lengths else dataset


def _convert_to_tokens(workload: Workload, problems: Dataset, solutions: list[str]) -> Dataset:
    """Return the prompts as token ids of the random model, each with the `lengths` of its group's completions.

    They are the lengths of the reference `solutions`, in order. The first step's prompts and lengths are short.
    """
    tokenizer, size = AutoTokenizer.from_pretrained(_DEFAULT_MODEL), workload.generation_count
    lengths = [min(len(ids) + 1, workload.max_tokens) for ids in tokenizer(solutions)["input_ids"]]
    chats = problems[: len(lengths) // size]["prompt"]
    rows = [{"prompt": f"1 2 {index}", "lengths": [4] * size} for index in range(workload.prompt_count)]
    for index, ids in enumerate(tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]):
        prompt = " ".join(str(token % STOP_ID) for token in ids)
        rows.append({"prompt": prompt, "lengths": lengths[index * size : (index + 1) * size]})
    return Dataset.from_list(rows)


def build_random_model(workload: Workload) -> tuple[Any, Any]:
    """Return a random model and its tokenizer.

    The model has enough stop tokens for geometrically distributed lengths, with a mean of half of `max_tokens`,
    unless the workload has fixed lengths.
    """
    config = deepcopy(workload.model)
    stop_count = 1 if workload.has_fixed_lengths else 2 * config.vocab_size // workload.max_tokens
    config.eos_token_id = list(range(STOP_ID, STOP_ID + stop_count))
    torch.manual_seed(0)
    with torch.device(torch.accelerator.current_accelerator(check_available=True) or "cpu"):
        model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("dt_bias"):  # at its initial 1, states decay to subnormal numbers, which would slow TRL down
            parameter.data.fill_(-4.6)
    words = Tokenizer(models.WordLevel({str(index): index for index in range(config.vocab_size)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return model, PreTrainedTokenizerFast(tokenizer_object=words, eos_token=str(STOP_ID), pad_token=str(STOP_ID))
