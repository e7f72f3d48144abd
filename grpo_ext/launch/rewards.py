"""Construction of a job's reward functions, both built-in and user-defined."""

import inspect
import pkgutil
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from grpo_ext.config.schema import TaskConfig
from grpo_ext.data.preprocessing import VERIFIED_REWARDS
from grpo_ext.rewards.arguments import REWARD_ARGUMENTS
from grpo_ext.rewards.calls import wrap_reward_function
from grpo_ext.rewards.identity import identify_scorer
from grpo_ext.rewards.user_code import load_user_object
from grpo_ext.rollout.environment_loader import LoadedEnvironment
from grpo_ext.signatures import get_keyword_parameters
from grpo_ext.trainers.arguments import get_reward_names
from grpo_ext.validation import (
    Count,
    Finite,
    InputError,
    NonPositive,
    make_unknown_name_error,
    validate_value,
)

# A `get_` function is a factory of reward functions. Its annotated parameters are the settings under `reward.NAME`.
_BUILT_IN_REWARDS = {
    "accuracy": "grpo_ext.rewards:get_accuracy_reward",
    "format": "grpo_ext.rewards:format_reward",
    "tag_count": "grpo_ext.rewards:tag_count_reward",
    "length": "grpo_ext.rewards:length_reward",
    "cosine": "grpo_ext.rewards:get_cosine_reward",
    "repetition": "trl.rewards:get_repetition_penalty_reward",
    "code": "grpo_ext.rewards.code:get_code_reward",
    "judge": "grpo_ext.rewards.judge:get_judge_reward",
    "environment": "grpo_ext.rewards.environment:environment_reward",
    "none": "grpo_ext.rewards.placeholder:no_reward",
}
_REASONING_GYM_REWARD = "grpo_ext.rewards.reasoning_gym:get_reasoning_gym_reward"
_OPTION_TYPES = {"ngram_size": Count, "max_penalty": NonPositive}


def uses_verifier(settings: TaskConfig) -> bool:
    return settings.data.task is None and any(
        name in VERIFIED_REWARDS and reward.function is None for name, reward in settings.reward.items()
    )


def check_environment_reward(settings: TaskConfig, environment: LoadedEnvironment | None) -> None:
    if settings.get_environment_reward() and not (environment and environment.pool.gives_rewards):
        raise InputError(
            "reward.environment needs an environment that gives rewards. Set env.factory to a class with a step or "
            "get_reward method, or choose another reward."
        )


def _get_factory(settings: TaskConfig, name: str) -> Callable[..., Callable]:
    """Return the function that builds the built-in reward `name` from its options."""
    if name == "accuracy" and (data := settings.data).task is not None:
        return lambda: pkgutil.resolve_name(_REASONING_GYM_REWARD)(data.task, data.task_args or {})
    function = pkgutil.resolve_name(_BUILT_IN_REWARDS[name])
    return function if function.__name__.startswith("get_") else lambda: function


def resolve_reward_options(settings: TaskConfig) -> dict[str, dict[str, Any]]:
    """Return the validated options of each reward in `settings`, with defaults for those that are not set."""
    options = {}
    for name, reward in settings.reward.items():
        if reward.args is not None and not reward.function:
            raise InputError(f"reward.{name}.args has no effect without reward.{name}.function; set it, or remove it.")
        parameters = {} if reward.function else inspect.signature(_get_factory(settings, name)).parameters
        values = {key: parameter.default for key, parameter in parameters.items() if key != "max_len"}
        for key, value in (reward.model_extra or {}).items():
            if key not in values:
                valid_names = [f"reward.{name}.{option}" for option in (*type(reward).model_fields, *values)]
                raise make_unknown_name_error("setting", f"reward.{name}.{key}", valid_names)
            annotation = Finite if parameters[key].annotation is float else parameters[key].annotation
            values[key] = validate_value(f"reward.{name}.{key}", value, _OPTION_TYPES.get(key, annotation))
        if missing_keys := [
            f"reward.{name}.{key}" for key, value in values.items() if value is inspect.Parameter.empty
        ]:
            raise InputError(f"reward.{name} has no default for {' and '.join(missing_keys)}; set a value.")
        options[name] = values
    return options


def build_reward_functions(settings: TaskConfig, accuracy_from: str | None) -> list[Callable]:
    """Return the reward functions that `settings.reward` configures.

    A user's function is logged under its key. Under the key `accuracy`, it replaces the built-in function and is logged
    as `accuracy_reward`.
    """
    custom_names = {name for name, reward in settings.reward.items() if reward.function}
    options_by_name = resolve_reward_options(settings)
    has_tolerance = options_by_name.get("accuracy", {}).get("tolerance") is not None
    if (custom_names & {"accuracy", accuracy_from} or settings.data.task or has_tolerance) and (
        length_names := {"length", "cosine"} & (settings.reward.keys() - custom_names)
    ):
        raise InputError(
            f"reward.{min(length_names)} checks correctness with the default verifier, not with this task's scorer. "
            f"Remove reward.{min(length_names)}, or add the length term to a custom reward function."
        )
    functions = []
    for name, options in options_by_name.items():
        if spec := settings.reward[name].function:
            logged_name = "accuracy_reward" if name == "accuracy" else name
            function = _bind_arguments(name, _load_reward_function(name, spec), settings.reward[name].args)
            functions.append(wrap_reward_function(function, logged_name))
        else:
            length_option = {"max_len": settings.max_completion_length} if name == "cosine" else {}
            functions.append(_get_factory(settings, name)(**length_option, **options))
    if duplicate_names := [name for name, count in Counter(get_reward_names(functions)).items() if count > 1]:
        raise InputError(
            f"Two rewards would be logged as {duplicate_names[0]}; give reward.{duplicate_names[0]} another key."
        )
    return functions


def _bind_arguments(name: str, function: Callable, arguments: dict[str, Any] | None) -> Callable:
    """Return `function` with the keyword `arguments`. Each must be a parameter, since `**kwargs` would hide a typo."""
    if not arguments:
        return function
    parameters = [key for key in get_keyword_parameters(function) if key not in REWARD_ARGUMENTS]
    for key in arguments.keys() - parameters:
        raise InputError(
            f"reward.{name}.args.{key} is not a parameter that you can set in reward.{name}.function, "
            f"whose own parameters are {parameters}. Correct the key, or add the parameter to the function."
        )
    return partial(function, **arguments)


def _load_reward_function(name: str, spec: str) -> Callable:
    key = f"reward.{name}.function"
    function = load_user_object(key, spec, "function")
    if not callable(function) or isinstance(function, type | nn.Module):
        raise InputError(f"{key}={spec} is {function!r}, not a function; name one that takes (completions, **kwargs).")
    identify_scorer(function)  # caches its source as imported, since the file may be edited while the model loads
    return function
