"""The settings of a run as text, by dotted key. Runs are grouped and labeled by them."""

import json
from collections.abc import Iterator
from typing import Any

from grpo_ext.config.fields import get_field_spec
from grpo_ext.rewards.identity import join_identities, remove_built_in_arguments, upgrade_identity
from grpo_ext.runs.config import get_algorithm_name, get_trainer_args

_TRAINER_ARG_ALIASES = {"steps": "max_steps", "eval_every": "eval_strategy", "save_every": "save_strategy"}
# Keys of config.yaml, outside the trainer's config, that are not compared between runs.
_IGNORED_KEYS = {
    "format_version",
    "run_id",
    "notes",
    "working_dir",
    "held_out_split",
    "held_out_splits",
    "split_version",
    "from_hub",
    "logger.group",
    "learning_rate_scores",
    "learning_rate_trials",
    "max_learning_rate_trials",
}


def flatten_settings(config: dict[str, Any]) -> dict[str, str]:
    """Return the settings in `config` as text, by dotted key.

    The trainer's arguments come last, under `args.`, and replace the command-line settings that they duplicate.
    """
    flat, args, config = {"algo": get_algorithm_name(config)}, get_trainer_args(config), dict(config)
    reward_code = _describe_reward_code(config)
    resolved = {key: value for key, value in config.pop("resolved", {}).items() if key != "class"}
    if resolved.pop("reward_history", None) or "reward_code" in resolved:
        resolved["reward_code"] = reward_code
    if history := _describe_branch(resolved.pop("parent", None)):
        resolved["branch"] = history
    resolved.pop("args", None)
    for key, value in flatten_dict(config):
        section, _, name = key.rpartition(".")
        is_in_args = section in ("", "algo", "trainer") and _TRAINER_ARG_ALIASES.get(key, name) in args
        if not is_in_args and key not in ("algo", "algo.name"):
            flat[key] = value
    section_by_resolved_key = {"model": "model", "adapter": "peft", "reward_funcs": "reward"}
    flat |= dict(
        flatten_dict({key: value for key, value in resolved.items() if section_by_resolved_key.get(key) not in config})
    )
    flat |= {f"args.{name}": value for name, value in args.items()}
    return {key: format_value(value) for key, value in flat.items() if _is_compared_setting(key)}


def _is_compared_setting(key: str) -> bool:
    return (
        _IGNORED_KEYS.isdisjoint((key, key.partition(".")[0])) and get_field_spec(key.removeprefix("args.")).is_compared
    )


def list_ancestors(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the record of each run that the run of `config` was branched from, oldest first."""
    ancestors: list[dict[str, Any]] = []
    record = config.get("resolved", {})
    while record := record.get("parent"):
        ancestors.append(record)
    return ancestors[::-1]


def _describe_branch(parent: dict[str, Any] | None) -> str:
    """Return the settings that a branch's ancestors had instead of its own, or "" if it only continues them.

    The parent's seed is omitted, so that the branches from each seed of one arm form an arm too.
    """
    if parent is None:
        return ""
    changed = {key: value for key, value in parent["settings"].items() if get_field_spec(key).affects_results}
    values = [f"{key}={format_value(value)}" for key, value in changed.items() if get_field_spec(key).is_compared]
    own = f"{', '.join(values) or 'another seed'} until step {parent['step']}" if changed else ""
    return "; ".join(filter(None, [_describe_branch(parent.get("parent")), own]))


def _describe_reward_code(config: dict[str, Any]) -> str | None:
    """Return the identities of the scorers that the run trained with, and the step of each edit."""
    resolved = config.get("resolved", {})
    if resolved.get("reward_code") or "reward_history" not in resolved:
        return upgrade_identity(resolved.get("reward_code"), get_built_in_names(config))
    first, *edits = resolved["reward_history"]
    parts = [f"from step {edit['from_step']}: {join_identities(edit['scorers'])}" for edit in edits]
    return normalize_identity("; ".join([join_identities(first["scorers"]), *parts]), config)


def get_built_in_names(config: dict[str, Any]) -> list[str]:
    """Return the run's reward names, unless it has a source digest of the user's own functions."""
    resolved = config.get("resolved", {})
    return [] if resolved.get("reward_code") else resolved.get("reward_funcs", [])


def normalize_identity(identity: str | None, config: dict[str, Any]) -> str | None:
    """Remove the arguments of built-in scorers from `identity` if `config` has them in its `reward` section.

    That section is compared separately.
    """
    return remove_built_in_arguments(identity) if identity and "reward" in config else identity


def flatten_dict(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flatten_dict(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def format_value(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {format_value(item)}" for key, item in value.items())
    if isinstance(value, float):
        return f"{value:.10g}"
    return value if isinstance(value, str) else json.dumps(value, default=str)
