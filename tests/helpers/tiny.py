"""Tiny models of real architectures, and trainers for them that record their gradients."""

import atexit
import gc
import json
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, decoders, models
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
    TrainerCallback,
)

from grpo_ext.trainers import TRAINERS

gc.freeze()  # every trainer runs the garbage collector, which would spend most of its time on the libraries' objects
atexit.register(gc.unfreeze)  # otherwise Triton reports its objects as leaked

CASES_DIRECTORY = Path(__file__).parents[1] / "cases"
VOCABULARY = ["<pad>", "<eos>", "<end>", "<unk>", *"0123456789+=?: abcde"]
STOP_IDS = [1, 2]
CHECKPOINTING_FIELD = (
    "activation_checkpointing" if hasattr(trl.GRPOConfig, "activation_checkpointing") else "gradient_checkpointing"
)

_BASE_MODEL_CONFIG = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,  # large enough for the output to depend on the context
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": STOP_IDS,
}
_MIXED_ATTENTION_CONFIG = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_ROPE_SCALING_CONFIG = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
_QWEN3_5_CONFIG = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
# The last two layers read the keys of the first two. Global layers have larger heads, and their keys as values.
_GEMMA4_CONFIG = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 5,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "global_head_dim": 16,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "vocab_size_per_layer_input": 256,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": False,
    "initializer_range": 0.1,
}
_LONG_ROPE = {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.0, 1.5], "long_factor": [2.0, 4.0]}
_VISION_CONFIG = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_BASIC_ARCHITECTURES = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "mistral_sliding": ("mistral", {"sliding_window": 5}),
    "qwen2_sliding": ("qwen2", {"use_sliding_window": True, **_MIXED_ATTENTION_CONFIG}),
    "gemma3": ("gemma3_text", _MIXED_ATTENTION_CONFIG),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "llama3_rope": (
        "llama",
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **_ROPE_SCALING_CONFIG,
            }
        },
    ),
    "yarn_rope": ("qwen2", {"rope_parameters": {"rope_type": "yarn", **_ROPE_SCALING_CONFIG}}),
    "linear_rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
}
# A `text_config` names another entry.
FAMILY_ARCHITECTURES = {
    "qwen3_5_text": ("qwen3_5_text", _QWEN3_5_CONFIG),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "router_aux_loss_coef": 0.0},
    ),
    "olmo3": ("olmo3", _MIXED_ATTENTION_CONFIG),
    "phi3": (
        "phi3",
        {"original_max_position_embeddings": 400, "partial_rotary_factor": 0.5, "rope_parameters": _LONG_ROPE},
    ),
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "logits_scaling": 0.8, "residual_multiplier": 0.7, "attention_multiplier": 0.2},
    ),
    "ministral3": (  # its queries are scaled from position 128 on
        "ministral3",
        {"rope_parameters": {"rope_type": "yarn", "llama_4_scaling_beta": 0.1} | _ROPE_SCALING_CONFIG},
    ),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16}),
    "gemma4_text": ("gemma4_text", _GEMMA4_CONFIG),
    "qwen3_5_composite": (
        "qwen3_5",
        {
            "text_config": "qwen3_5_text",
            "vision_config": {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
            | {"out_hidden_size": 32, "num_position_embeddings": 16},
        },
    ),
    "gemma3_composite": (
        "gemma3",
        {"text_config": "gemma3", "vision_config": _VISION_CONFIG | {"image_size": 32}, "mm_tokens_per_image": 4},
    ),
    "gemma4_composite": (
        "gemma4",
        {
            "text_config": "gemma4_text",
            "vision_config": _VISION_CONFIG | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
        },
    ),
    "mistral3_composite": (
        "mistral3",
        {"text_config": "ministral3", "vision_config": _VISION_CONFIG | {"model_type": "pixtral"}},
    ),
}
PACKED_ARCHITECTURES = _BASIC_ARCHITECTURES | FAMILY_ARCHITECTURES
PADDED_ARCHITECTURES = {
    "dynamic_rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}),
    "gemma2_softcap": ("gemma2", {"attn_logit_softcapping": 2.0, **_MIXED_ATTENTION_CONFIG}),
    "gpt2": ("gpt2", {"num_key_value_heads": 4}),
    "mamba_recurrent": ("mamba", {"state_size": 4}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "router_aux_loss_coef": 0.0}),
}
# By default, only the tests of the gradient and of greedy output run on the other architectures.
_DEFAULT_ARCHITECTURES = ("llama", "qwen2_sliding", "gemma3", "gpt2", "mixtral")


def list_architectures(architectures):
    """Return the names in `architectures` as pytest parameters, all but `_DEFAULT_ARCHITECTURES` marked slow."""
    return [
        pytest.param(name, marks=[] if name in _DEFAULT_ARCHITECTURES else [pytest.mark.slow]) for name in architectures
    ]


def build_config(architecture="llama", **changes):
    model_type, settings = deepcopy((PACKED_ARCHITECTURES | PADDED_ARCHITECTURES)[architecture])
    if "text_config" in settings:
        text_config = build_config(settings["text_config"], **changes).to_dict()
        return AutoConfig.for_model(model_type, **settings | {"text_config": text_config, "tie_word_embeddings": False})
    return AutoConfig.for_model(model_type, **_BASE_MODEL_CONFIG | settings | changes)


def build_model(architecture="llama", **changes):
    config = build_config(architecture, **changes)
    auto_class = AutoModelForCausalLM if config.get_text_config() is config else AutoModelForImageTextToText
    torch.manual_seed(0)
    model = auto_class.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log") and "linear_attn" in name:  # at their initial values, states last only a few tokens
            parameter.data = torch.linspace(-5, 0, len(parameter))
        elif name.endswith("conv.bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def build_tokenizer():
    """Return a tokenizer with one token for each character."""
    backend_tokenizer = Tokenizer(
        models.BPE({token: index for index, token in enumerate(VOCABULARY)}, [], unk_token="<unk>")
    )
    backend_tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend_tokenizer,
        pad_token="<pad>",
        eos_token="<eos>",
        unk_token="<unk>",
        extra_special_tokens=["<end>"],
        chat_template="{% for m in messages %}{{ m.content }}<end>{% endfor %}{{ ':' if add_generation_prompt }}",
    )


def build_tiny_dataset(rows=12):
    """Return `rows` prompts of varied lengths. The first has a single token."""
    prompts = ["?", *(f"{'abcde'[: index % 6]}{index}+{index * 37}=" for index in range(1, rows))]
    return Dataset.from_dict({"prompt": prompts, "answer": [str(index % 10) for index in range(rows)]})


def mixed_reward(completion_ids, answer, **kwargs):
    """Return rewards that vary within most groups, and are constant where `answer` is 1."""
    return [
        0.1 if reference == "1" else sum(ids) % 3 / 2 for ids, reference in zip(completion_ids, answer, strict=True)
    ]


def make_mixed_accuracy_reward(*answers):
    """Return an accuracy reward that alternates between 0 and 1 for `answers`, and is 0 for other answers."""

    def accuracy_reward(answer, **kwargs):
        return [float(reference in answers and row % 2) for row, reference in enumerate(answer)]

    return accuracy_reward


class GradientRecorder(TrainerCallback):
    """Records the flattened gradient of every optimizer step in `steps`."""

    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        if gradients := [parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None]:
            self.steps.append(torch.cat(gradients))


DEFAULT_TRAINER_SETTINGS = {
    "max_steps": 1,
    "num_generations": 4,
    "max_completion_length": 12,
    "learning_rate": 1e-2,
    "warmup_steps": 0,
    "bf16": False,
    "use_cpu": True,
    "shuffle_dataset": False,
    "save_strategy": "no",
    "disable_tqdm": True,
}


def make_trainer(algo, model, directory, rewards=mixed_reward, trainer_arguments=None, **settings):
    """Return a trainer of `algo` whose `gradients` list receives the gradient of each optimizer step."""
    trainer_class, gradients = TRAINERS[algo], GradientRecorder()
    args = trainer_class.config_class(
        **DEFAULT_TRAINER_SETTINGS | {"output_dir": str(directory), "prompts_per_step": 4} | settings
    )
    arguments = {"train_dataset": build_tiny_dataset(), "processing_class": build_tokenizer(), "callbacks": [gradients]}
    trainer = trainer_class(model, rewards, args, **arguments | (trainer_arguments or {}))
    trainer.gradients = gradients.steps
    return trainer


def run_trainer(algo, model, directory, rewards=mixed_reward, **settings):
    """Train, and return the trainer and the lines of its metrics.jsonl."""
    trainer = make_trainer(algo, model, directory, rewards, **settings)
    trainer.train()
    return trainer, read_jsonl(directory / "metrics.jsonl")


def make_lora_settings(**settings):
    """Return the keyword arguments of `make_trainer` for a LoRA adapter with `settings`."""
    config = LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", **settings)
    return {"trainer_arguments": {"peft_config": config}}


def flatten_weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def drop_time_metrics(lines):
    return [{key: value for key, value in line.items() if not key.endswith("time")} for line in lines]


def compute_relative_error(actual, expected):
    assert expected.norm() > 0
    return ((actual - expected).norm() / expected.norm()).item()
