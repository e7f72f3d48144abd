"""Accessors for a run's config.yaml, whether the command line or a Python program wrote it."""

from pathlib import Path
from typing import Any

from grpo_ext.config.fields import get_field_names, get_sampling_field_names

SAMPLING_KEYS = get_sampling_field_names()
_NEW_FIELDS = get_field_names(lambda spec: spec.is_new)


def get_trainer_args(config: dict[str, Any]) -> dict[str, Any]:
    """Return the trainer's arguments in `config`, with None for those that its version did not record."""
    args = config.get("resolved", {}).get("args", {})
    return args and args | {name: None for name in _NEW_FIELDS if name not in args}


def get_algorithm_name(config: dict[str, Any]) -> str:
    algo = config.get("algo") or config.get("resolved", {}).get("class", "run").removesuffix("Trainer")
    return algo["name"] if isinstance(algo, dict) else algo


def get_base_model_name(config: dict[str, Any]) -> str | None:
    return config.get("model", {}).get("name") or config.get("resolved", {}).get("model")


def split_source_configs(config: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return, for each source of a mixture, the config of a run on it alone; or `config` under the empty name."""
    configs = {}
    for name, source in (config.get("data", {}).get("sources") or {}).items():
        data = {key: value for key, value in source.items() if key not in ("weight", "prompt", "reward")}
        split_digest = config.get("held_out_splits", {}).get(name)
        configs[name] = config | {key: source[key] for key in ("prompt", "reward")}
        configs[name] |= {"data": data, "held_out_split": split_digest}
    return configs or {"": config}


def merge_source_configs(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` with the rewards, and each data and prompt setting, that all sources of a mixture share."""
    first, *others = split_source_configs(config).values()

    def select_shared(values: dict[str, Any], other_values: list[dict[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if all(other.get(key) == value for other in other_values)}

    if not others:
        return first
    sections = {
        name: config[name] | select_shared(first[name], [other[name] for other in others])
        for name in ("data", "prompt")
    }
    return config | sections | select_shared({"reward": first["reward"]}, others)


def resolve_run_path(config: dict[str, Any], path: str) -> str:
    """Resolve `path` against the run's `working_dir`, or return it unchanged if no such file exists."""
    resolved_path = Path(config.get("working_dir", ""), Path(path).expanduser())
    return str(resolved_path) if resolved_path.exists() else path


def has_ended(config: dict[str, Any], lines: list[dict[str, Any]]) -> bool:
    """Return whether the metrics in `lines` reach a limit of the run and include its final evaluation."""
    args, last_line = get_trainer_args(config), lines[-1] if lines else {"step": 0}
    token_count = max((line.get("total_generated_tokens", 0) for line in lines[-2:]), default=0)
    max_steps = args.get("max_steps", config.get("steps", last_line["step"]))
    is_at_limit = 0 < max_steps <= last_line["step"] or 0 < (args.get("max_generated_tokens") or 0) <= token_count
    is_at_limit |= any(line.get("all_prompts_retired") for line in lines[-2:])
    return is_at_limit and (args.get("eval_strategy", "no") == "no" or "eval_problems" in last_line)
