"""A saved policy, with the tokenizer and stop tokens that training used. Its weights are loaded on demand."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import AutoTokenizer, BitsAndBytesConfig, GenerationConfig
from transformers.quantizers import AutoQuantizationConfig
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

from grpo_ext import hardware
from grpo_ext.config.schema import EnvConfig
from grpo_ext.inference.model_source import InferenceArgs, ModelSource, find_model_sources
from grpo_ext.models.chat_template import ensure_chat_template, find_next_turn_token
from grpo_ext.models.composite import find_towers, is_composite
from grpo_ext.models.files import ADAPTER_CONFIG_FILE, find_adapter_directory
from grpo_ext.models.identity import ADAPTER_KEY, find_base_model, identify_model, read_base_identity
from grpo_ext.models.loading import load_model, load_model_with_adapter
from grpo_ext.models.metadata import build_meta_model, build_nf4_config, get_context_length, load_config_and_tokenizer
from grpo_ext.models.preparation import disable_cpu_weight_repacking, unwrap_model
from grpo_ext.patches import configure_cpu_allocator, import_bitsandbytes_offline, restrict_hub_kernels
from grpo_ext.runs.integrity import find_corruption
from grpo_ext.validation import InputError


def find_stop_ids(name: str, revision: str | None, config: Any, tokenizer: Any, is_chat: bool = True) -> list[int]:
    """Return training's stop tokens: the EOS tokens of `tokenizer` and the model `name`, and those that end a turn."""
    try:
        eos_ids = GenerationConfig.from_pretrained(name, revision=revision).eos_token_id
    except OSError:  # the model has no generation_config.json
        eos_ids = getattr(config, "eos_token_id", None) or getattr(config.get_text_config(), "eos_token_id", None)
    ids = [tokenizer.eos_token_id, *(eos_ids if isinstance(eos_ids, list) else [eos_ids])]
    if is_chat:
        ids += [find_next_turn_token(tokenizer), get_chat_template_end_of_turn_token_id(tokenizer)]
    return sorted({token_id for token_id in ids if token_id is not None})


class PretrainedPolicy:
    def __init__(self, source: ModelSource, environment: EnvConfig | None = None) -> None:
        """The limits that are set in `environment` replace those of the run."""
        self.args = InferenceArgs(**source.args | (environment.get_trainer_fields() if environment else {}))
        if self.args.trust_remote_code:
            source.require_trust("its model's own code (trust_remote_code)")
        self.weights_path = self.base_model_path = source.require_weights()
        if source.run and source.step and (corruption := find_corruption(Path(self.weights_path), weights_only=True)):
            raise InputError(f"{corruption}. Restore it, or set run to another checkpoint.")
        self.revision = (self.args.model_init_kwargs or {}).get("revision")
        self.adapter_config: dict[str, Any] | None = None
        run_configs = [source.config]
        identity = read_base_identity(source.trained_weights) if source.trained_weights else {}
        if source.trained_weights and ADAPTER_KEY in identity:
            self.weights_path, self.revision = find_base_model(
                self.weights_path, self.revision, source.trained_weights, identity[ADAPTER_KEY]
            )
        if not source.trained_weights or ADAPTER_KEY in identity:
            run_configs.append(self._locate_adapter())
        if source.trained_weights:
            self.base_model_path, self.revision = find_base_model(
                self.base_model_path, self.revision, source.trained_weights
            )
            self.weights_path = self.weights_path if self.adapter_config else self.base_model_path
        self.args.model_init_kwargs = {"revision": self.revision}
        self.config, self.tokenizer = load_config_and_tokenizer(self.base_model_path, self.args)
        if self.adapter_config and Path(self.weights_path, "tokenizer_config.json").exists():
            self.tokenizer = AutoTokenizer.from_pretrained(
                self.weights_path, trust_remote_code=self.args.trust_remote_code
            )
        ensure_chat_template(self.tokenizer)
        self.is_chat = not source.config.get("plain_prompts")
        self.context_length = get_context_length(self.config)
        # Runs that use the Python API record `quantization`.
        self._quantization = next(filter(None, (config.get("quantization") for config in run_configs)), None)
        peft_names = [config.get("peft", {}).get("name") for config in run_configs]
        self.is_quantized = bool(self._quantization) or "qlora" in peft_names
        self.on_cpu = not hardware.has_accelerator()
        self.args.bf16 &= hardware.has_native_bf16(self.on_cpu)
        self.dtype = torch.bfloat16 if self.args.bf16 else torch.float32

    def _locate_adapter(self) -> dict[str, Any]:
        """Find the base model if `weights_path` is an adapter, and return the config of the run that trained it."""
        if (directory := find_adapter_directory(self.weights_path, self.revision)) is None:
            return {}
        self.adapter_config = config = json.loads((directory / ADAPTER_CONFIG_FILE).read_bytes())
        # The revision of an adapter on the Hub is not that of its base model.
        revision = (self.revision if Path(self.weights_path).is_dir() else None) or config.get("revision")
        self.weights_path, owner = str(directory), find_model_sources(str(directory))[0]
        base_name = owner.resolve_path(config["base_model_name_or_path"] or "")
        self.base_model_path, self.revision = find_base_model(base_name, revision, self.weights_path)
        return owner.config

    @cached_property
    def next_turn_token_id(self) -> int | None:
        return find_next_turn_token(self.tokenizer) if self.is_chat else None

    @cached_property
    def stop_ids(self) -> list[int]:
        return find_stop_ids(self.base_model_path, self.revision, self.config, self.tokenizer, self.is_chat)

    def get_weight_identities(self) -> list[Any]:
        """Return identities of the base weights and any adapter that do not depend on their paths or timestamps."""
        return [
            identify_model(name, self.revision) for name in dict.fromkeys([self.base_model_path, self.weights_path])
        ]

    def load_for_inference(self) -> Any:
        """Load the model for generation: in training's fp32 on a CPU, and in `dtype` on a GPU to save memory."""
        if self.on_cpu:
            configure_cpu_allocator()
        device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        return unwrap_model(self._load_model(device, torch.float32 if self.on_cpu else self.dtype, {}))

    def load_merged_model(self, **options: Any) -> Any:
        """Load the model in fp32 on the CPU, with any adapter merged. `options` are passed to `from_pretrained`.

        A QLoRA adapter is merged into the dequantized weights that it was trained on, not into the original ones.
        """
        loaded_model = self._load_model(torch.device("cpu"), torch.float32, options, dequantize=True)
        if not self.adapter_config:
            return loaded_model
        model = unwrap_model(loaded_model)
        embedding_layers = model.get_input_embeddings(), model.get_output_embeddings()
        if any(isinstance(layer, BaseTunerLayer) for layer in embedding_layers):
            # Untie the embeddings, because merging an adapter into one of two tied layers would change both.
            head = getattr(embedding_layers[1], "base_layer", embedding_layers[1])
            head.weight = torch.nn.Parameter(head.weight.detach().clone())
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        return loaded_model.merge_and_unload()

    def _load_model(
        self, device: torch.device, dtype: torch.dtype, options: dict[str, Any], dequantize: bool = False
    ) -> Any:
        options = options | {
            "revision": self.revision,
            "trust_remote_code": self.args.trust_remote_code,
            "dtype": dtype,
        }
        # Casting weights while they load onto MPS can crash (transformers#48029), so they are moved there afterwards.
        options["device_map"] = "cpu" if device.type == "mps" else str(device)
        is_stored_quantized = getattr(self.config, "quantization_config", None)
        if self.is_quantized and not is_stored_quantized:
            recorded_config = self._quantization and AutoQuantizationConfig.from_dict(self._quantization)
            options["quantization_config"] = quantization = recorded_config or build_nf4_config(self.args)
            if dequantize and is_composite(self.config) and isinstance(quantization, BitsAndBytesConfig):
                towers = find_towers(build_meta_model(self.config, self.args))  # no adapter depends on their rounding
                quantization.llm_int8_skip_modules = [*(quantization.llm_int8_skip_modules or ["lm_head"]), *towers]

        import_bitsandbytes_offline()

        def load_base_model(architecture: Any) -> Any:
            with restrict_hub_kernels(allowed=False):
                model = load_model(self.base_model_path, architecture, **options)
            disable_cpu_weight_repacking(model)
            return model.dequantize(dtype) if dequantize and getattr(model, "hf_quantizer", None) else model

        model = (
            load_model_with_adapter(load_base_model, self.weights_path)
            if self.adapter_config
            else load_base_model(None)
        )
        return model.to(device) if device.type == "mps" else model
