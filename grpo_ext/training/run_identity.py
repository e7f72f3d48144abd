"""The part of config.yaml that identifies a run, and that a resumed run must match."""

from typing import Any

from accelerate.utils import is_peft_model
from datasets import Dataset

from grpo_ext.config.step_config import StepConfig
from grpo_ext.data.mixture import DatasetOrMixture
from grpo_ext.models.composite import build_tower_pattern
from grpo_ext.runs.directory import compute_json_digest
from grpo_ext.runs.secrets import redact_secrets

_DIGESTED_ROW_COUNT = 20_000


def build_run_identity(class_name: str, args: StepConfig, reward_names: list[str]) -> dict[str, Any]:
    """Return the keys that are known before the data or the model is loaded. `class_name` is the trainer's."""
    return redact_secrets({"class": class_name, "reward_funcs": reward_names, "args": args.to_dict()})


def build_input_identity(
    model_name: str, train_dataset: DatasetOrMixture, eval_dataset: DatasetOrMixture | None
) -> dict[str, Any]:
    return redact_secrets({"model": model_name}) | {
        "data_sample": _digest_row_sample(train_dataset),
        "held_out_sample": eval_dataset and _digest_row_sample(eval_dataset),
    }


def build_adapter_identity(model: Any) -> dict[str, Any] | None:
    if not is_peft_model(model):
        return None
    settings = model.active_peft_config.to_dict()
    if settings.get("exclude_modules") and settings["exclude_modules"] == build_tower_pattern(model.get_base_model()):
        settings["exclude_modules"] = None  # not the user's setting
    return {
        name: sorted(value) if isinstance(value, set) else value
        for name, value in settings.items()
        if name not in ("peft_version", "inference_mode", "base_model_name_or_path")
    }


def _digest_row_sample(dataset: DatasetOrMixture) -> str:
    """Return a digest of `dataset`'s rows, or of evenly spaced rows if it has more than `_DIGESTED_ROW_COUNT`."""
    if not isinstance(dataset, Dataset):
        return compute_json_digest([(name, _digest_row_sample(dataset[name])) for name in sorted(dataset)])
    return compute_json_digest([len(dataset), dataset[:: len(dataset) // _DIGESTED_ROW_COUNT + 1]])
