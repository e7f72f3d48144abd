"""The testbed's initial model, which TRL's `SFTTrainer` trains from random weights on first use."""

import logging
import os
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import trl
from datasets import Dataset
from filelock import FileLock
from huggingface_hub import cached_assets_path
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

from grpo_ext.data.testbed import generate_demonstrations, list_testbed_tokens
from grpo_ext.launch.subprocess_runner import run_in_subprocess
from grpo_ext.launch.sweep import PRELOADED_MODULE
from grpo_ext.patches import import_bitsandbytes_offline
from grpo_ext.runs import disk
from grpo_ext.runs.directory import compute_json_digest

logger = logging.getLogger(__name__)

TESTBED_MODEL_NAME = "grpo_ext:testbed"
_KEY_ROW_COUNT = 1000  # the demonstrations in the cache key, which therefore changes with the task
_PAD, _EOS, _UNKNOWN, _SEPARATOR = "<pad>", "<eos>", "<unk>", "="
_CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}{{ '=' if add_generation_prompt }}"


@dataclass(frozen=True)
class SFTSettings:
    hidden_size: int = 128
    layer_count: int = 2
    head_count: int = 4
    steps: int = 1200
    batch_size: int = 32
    learning_rate: float = 3e-3
    seed: int = 0


SFT_SETTINGS = SFTSettings()


def get_or_train_model() -> Path:
    """Return the directory of the model in the cache. If it is missing, one job trains it while the others wait."""
    key = compute_json_digest([asdict(SFT_SETTINGS), generate_demonstrations(_KEY_ROW_COUNT)])[:12]
    directory = cached_assets_path("grpo_ext", "testbed", "models") / key
    if not directory.exists():
        logger.info("training the testbed's model, which later runs load from %s", directory)
        with FileLock(directory.with_suffix(".lock")):
            if not directory.exists():
                with disk.write_atomically(directory) as temporary_path:
                    run_in_subprocess(_train_model, SFT_SETTINGS, temporary_path, imports=PRELOADED_MODULE)
    return directory


def _train_model(settings: SFTSettings, directory: Path) -> None:
    """Train a model for one epoch of demonstrations, and save it with its tokenizer to `directory`.

    It uses one process and one thread, so that the weights do not depend on the job that needed them first.
    """
    os.environ |= {"WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "-1"}
    torch.set_num_threads(1)
    import_bitsandbytes_offline()
    set_seed(settings.seed)
    tokenizer = _build_tokenizer()
    model = _build_model(settings, tokenizer)
    is_renamed = hasattr(trl.SFTConfig, "activation_checkpointing")  # in transformers 5.23
    checkpointing_field = "activation_checkpointing" if is_renamed else "gradient_checkpointing"
    args = trl.SFTConfig(
        output_dir=str(directory),
        max_steps=settings.steps,
        per_device_train_batch_size=settings.batch_size,
        learning_rate=settings.learning_rate,
        warmup_steps=0.05,
        adam_beta2=0.98,
        seed=settings.seed,
        dataset_kwargs={"skip_prepare_dataset": True},  # it would tokenize one row at a time, which is slow
        use_cpu=True,
        bf16=False,
        logging_steps=0.1,
        save_strategy="no",
        report_to="none",
        **{checkpointing_field: False},
    )
    dataset = _build_dataset(settings.steps * settings.batch_size, tokenizer)
    trl.SFTTrainer(model, args, train_dataset=dataset, processing_class=tokenizer).train()
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def _build_tokenizer() -> PreTrainedTokenizerFast:
    tokens = [_PAD, _EOS, _UNKNOWN, _SEPARATOR, *list_testbed_tokens()]
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, _UNKNOWN))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=_PAD, eos_token=_EOS, unk_token=_UNKNOWN, chat_template=_CHAT_TEMPLATE
    )


def _build_model(settings: SFTSettings, tokenizer: PreTrainedTokenizerFast) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=settings.hidden_size,
        intermediate_size=3 * settings.hidden_size,
        num_hidden_layers=settings.layer_count,
        num_attention_heads=settings.head_count,
        initializer_range=0.05,
        pad_token_id=tokenizer.pad_token_id,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    return LlamaForCausalLM(config)


def _build_dataset(row_count: int, tokenizer: PreTrainedTokenizerFast) -> Dataset:
    """Return `row_count` tokenized demonstrations, with labels only for the completions."""
    texts = [f"{question} {_SEPARATOR} {steps} {_EOS}" for question, steps in generate_demonstrations(row_count)]
    rows, separator_id = tokenizer(texts)["input_ids"], tokenizer.convert_tokens_to_ids(_SEPARATOR)
    prompt_lengths = [row.index(separator_id) + 1 for row in rows]
    labels = [[-100] * length + row[length:] for row, length in zip(rows, prompt_lengths, strict=True)]
    return Dataset.from_dict({"input_ids": rows, "labels": labels})
