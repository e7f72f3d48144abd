"""Checks of the trainer's constructor arguments, which run before any model is loaded."""

from collections.abc import Container, Mapping
from typing import Any

from accelerate.utils import is_peft_model
from datasets import Dataset, DatasetDict
from torch import nn
from trl.trainer.utils import get_callable_name, get_config_model_id

from grpo_ext.config.scaling_checks import check_machine, check_merged_adapter, check_sharded_model
from grpo_ext.config.schedule import get_weight_points
from grpo_ext.config.step_config import StepConfig
from grpo_ext.config.trl_options import check_converted_fields
from grpo_ext.data.mixture import get_sources
from grpo_ext.models.preparation import check_model, check_model_init_kwargs
from grpo_ext.rewards.arguments import NO_SOURCE, ORIGINAL_FUNCTION_ATTRIBUTE, REWARD_ARGUMENTS, SOURCE_COLUMN
from grpo_ext.rewards.placeholder import no_reward
from grpo_ext.rewards.sources import (
    applies_to_source,
    find_named_accuracy_index,
    get_function_source,
    remove_source_suffix,
)
from grpo_ext.signatures import accepts_any_keyword, list_required_keywords
from grpo_ext.validation import InputError, check_choice, check_source_name


def check_arguments(args: StepConfig, arguments: dict[str, Any], extra_arguments: Container[str] = ()) -> None:
    """Raise `InputError` if TRL's constructor `arguments`, keyed by name, are unsupported or conflict with `args`.

    `extra_arguments` has the names that the reward functions receive besides the usual ones.
    """
    check_converted_fields(args)
    check_machine(args)
    model, peft_config = arguments["model"], arguments.get("peft_config")
    is_quantized = arguments.get("quantization_config") is not None or getattr(model, "is_quantized", False)
    check_sharded_model(args, is_quantized or "quantization_config" in (args.model_init_kwargs or {}))
    if args.distributed != "none" and any(arguments.get("optimizers", ())):
        raise InputError(
            f"optimizers is not supported with distributed={args.distributed}, which creates the optimizer after "
            "sharding; set optim instead."
        )
    check_dataset("train_dataset", arguments.get("train_dataset"), arguments.get("reward_funcs"), extra_arguments)
    if arguments.get("eval_dataset") is not None or args.eval_strategy != "no" or args.eval_on_start:
        check_dataset("eval_dataset", arguments.get("eval_dataset"), arguments.get("reward_funcs"), extra_arguments)
    _check_sources(args, arguments)
    check_reward_names(args, reward_names := get_reward_names(arguments.get("reward_funcs")))
    reward_count = len(reward_names)
    if args.reward_weights is not None and len(args.reward_weights) != reward_count:
        raise InputError(
            f"There are {len(args.reward_weights)} reward_weights for {reward_count} reward functions; "
            "give one weight per function."
        )
    is_loaded = isinstance(model, nn.Module)
    has_adapter = peft_config is not None or (is_loaded and is_peft_model(model))
    check_merged_adapter(args, has_adapter and args.vllm_mode == "colocate")
    if args.sync_ref_model and has_adapter:
        raise InputError(
            "sync_ref_model=true is not supported with an adapter, because the base weights are frozen; "
            "unset it, or train all weights."
        )
    check_model_init_kwargs(args.model_init_kwargs or {}, peft_config, args.share_prompts)
    if is_loaded:
        check_model(model, needs_reference=args.max_beta != 0 and peft_config is None)


def check_reward_names(args: StepConfig, names: list[str]) -> None:
    """Raise `InputError` if `args` cannot train with the reward functions `names`."""
    if args.learns_from_rewards and no_reward.__name__ in map(remove_source_suffix, names):
        raise InputError("reward=none is only for algo=distill, which needs no reward; choose another reward.")
    for name in get_weight_points(args):
        check_choice("reward function in schedule.reward_weights", name, {*names, *map(remove_source_suffix, names)})


def _check_sources(args: StepConfig, arguments: dict[str, Any]) -> None:
    """Reject a weight or a reward function for a source that no dataset has, and a mixture of chat and plain text."""
    train_sources = get_sources(arguments["train_dataset"])
    if isinstance(arguments["train_dataset"], DatasetDict) and {"test", "validation"} & train_sources.keys():
        raise InputError(f"train_dataset has the splits {list(train_sources)}; select the one to train on.")
    if unknown := (args.source_weights or {}).keys() - train_sources.keys():
        raise InputError(f"source_weights names {min(unknown)!r}, which is not a key of train_dataset; remove it.")
    sources = train_sources.keys() | get_sources(arguments.get("eval_dataset") or {}).keys()
    if (
        unknown := set(filter(None, map(get_function_source, _list_reward_functions(arguments["reward_funcs"]))))
        - sources
    ):
        raise InputError(f"reward_funcs names {min(unknown)!r}, which is not a key of train_dataset or eval_dataset.")
    if len({isinstance(dataset[0]["prompt"], str) for dataset in train_sources.values()}) > 1:
        raise InputError("train_dataset mixes plain-text prompts with chat messages; use one format for every source.")


def check_dataset(name: str, dataset: Any, reward_funcs: Any, extra_arguments: Container[str] = ()) -> None:
    """Raise `InputError` unless `dataset`, or each source if it is a mixture, has the columns that its rewards need."""
    if is_mixture := isinstance(dataset, Mapping) and bool(dataset):
        for source in dataset:
            check_source_name(source)
    for source, rows in (dataset if is_mixture else {NO_SOURCE: dataset}).items():
        label = f"{name}[{source!r}]" if source else name
        functions = [reward for reward in _list_reward_functions(reward_funcs) if applies_to_source(reward, source)]
        if not functions:
            raise InputError(f"reward_funcs has no function for {label}; key both by the same source names.")
        _check_columns(label, rows, functions, extra_arguments)


class AnyName:
    """The `extra_arguments` of a `rollout_func`, which are unknown until it returns."""

    def __contains__(self, name: object) -> bool:
        return True


def _check_columns(name: str, dataset: Any, reward_funcs: list[Any], extra_arguments: Container[str]) -> None:
    if not isinstance(dataset, Dataset) or len(dataset) == 0:
        raise InputError(
            f"{name} must be a datasets.Dataset with at least one row, or a dict of them, not {dataset!r}."
        )
    if SOURCE_COLUMN in dataset.column_names:
        raise InputError(f"{name} has a column '{SOURCE_COLUMN}', which is reserved for mixtures; rename it.")
    if "prompt" not in dataset.column_names:
        raise InputError(f"{name} needs a 'prompt' column of text or chat messages; it has {dataset.column_names}.")
    if {"image", "images"} & set(dataset.column_names):
        raise InputError(f"{name} has images, but this trainer supports only text. Use trl.GRPOTrainer.")
    available_names = {*dataset.column_names, *REWARD_ARGUMENTS, SOURCE_COLUMN}
    for reward, reward_name in zip(reward_funcs, get_reward_names(reward_funcs), strict=True):
        if isinstance(reward, str | nn.Module):
            continue
        for column in list_required_keywords(reward):
            if column not in available_names and column not in extra_arguments:
                raise InputError(f"{reward_name} needs a column '{column}', but {name} has {dataset.column_names}.")
        if not accepts_any_keyword(getattr(reward, ORIGINAL_FUNCTION_ATTRIBUTE, reward), follow_wrapped=False):
            raise InputError(
                f"{reward_name} receives all dataset columns as keyword arguments; add **kwargs to its parameters."
            )


def _list_reward_functions(reward_funcs: Any) -> list[Any]:
    if not reward_funcs:
        raise InputError("reward_funcs is empty; pass a reward function, such as grpo_ext.rewards.accuracy_reward.")
    return reward_funcs if isinstance(reward_funcs, list) else [reward_funcs]


def get_reward_names(reward_funcs: Any) -> list[str]:
    """Return the names that TRL will give the functions and models in `reward_funcs`, without loading the models."""

    def get_name(reward: Any) -> str:
        if isinstance(reward, nn.Module):
            reward = get_config_model_id(reward.config)
        return reward.split("/")[-1] if isinstance(reward, str) else get_callable_name(reward)

    return [get_name(reward) for reward in _list_reward_functions(reward_funcs)]


def find_accuracy_index(args: StepConfig, names: list[str]) -> int | None:
    """Return the index in `names` of the reward function that scores correctness, or None if there is none."""
    names = list(map(remove_source_suffix, names))
    if args.accuracy_from is not None:
        check_choice("accuracy_from reward function", args.accuracy_from, names)
    index = find_named_accuracy_index(names, args.accuracy_from)
    if index is None and args.retire_pass_rate is not None:
        raise InputError(
            f"retire_pass_rate={args.retire_pass_rate} needs each prompt's accuracy, but none of {names} is named "
            "accuracy_reward. Set accuracy_from to the name of the reward function that scores correctness."
        )
    return index


def require_accuracy_index(args: StepConfig, names: list[str], reason: str) -> int:
    """Return `find_accuracy_index`, or 0 for a single reward function. Otherwise raise an error that gives `reason`."""
    index = find_accuracy_index(args, names)
    if index is None and len(names) > 1:
        raise InputError(
            f"{reason}, but none of {names} is named accuracy_reward. "
            "Set accuracy_from to the name of the reward function that scores correctness."
        )
    return index or 0
