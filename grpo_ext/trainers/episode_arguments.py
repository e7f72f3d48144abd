"""TRL's arguments for multi-turn episodes: `tools`, `environment_factory` and `rollout_func`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from datasets import Dataset

from grpo_ext.config.fields import get_episode_field_names
from grpo_ext.config.step_config import StepConfig
from grpo_ext.data.mixture import get_sources, join_sources
from grpo_ext.envs.instances import ENVIRONMENT_COLUMN, EnvironmentPool
from grpo_ext.models.tool_calls import build_tool_schemas
from grpo_ext.rewards.environment import find_missing_environment_rewards
from grpo_ext.trainers.arguments import get_reward_names
from grpo_ext.validation import InputError, check_choice

_EMPTY_PROMPT = [{"role": "user", "content": ""}]


def take_environment_pool(args: StepConfig, arguments: dict[str, Any]) -> EnvironmentPool | None:
    """Remove the tools and environments from the constructor's `arguments`, check them, and return their pool.

    An environment may supply the whole prompt, so the datasets in `arguments` get an empty one if they have none.
    """
    tools, factory = arguments.pop("tools", None), arguments.pop("environment_factory", None)
    for name in ("temperature", "max_completion_length"):
        if name in (args.schedule or ()) and arguments.get("rollout_func") is not None:
            raise InputError(f"schedule.{name} has no effect on a rollout_func, which samples by itself; unset it.")
    if not tools and factory is None:
        for name in get_episode_field_names():
            if getattr(args, name) != getattr(type(args), name):
                raise InputError(f"{name} has no effect without tools or an environment; leave it unset.")
        return None
    if arguments.get("rollout_func") is not None:
        raise InputError(
            "rollout_func runs its own episodes, so it cannot be combined with tools or environment_factory."
        )
    pool = build_environment_pool(args, tools, factory)
    if factory is not None and arguments.get("train_dataset") is None:
        if args.max_steps <= 0:
            raise InputError("With no train_dataset, the run has no epochs; set max_steps.")
        if args.retire_pass_rate is not None:
            raise InputError("With no train_dataset, there are no prompts to retire; leave retire_pass_rate unset.")
        arguments["train_dataset"] = Dataset.from_dict({"prompt": [_EMPTY_PROMPT] * args.prompts_per_step})
    for name in ("train_dataset", "eval_dataset"):
        if arguments.get(name) is not None:
            sources = get_sources(arguments[name]).items()
            arguments[name] = join_sources({source: _prepare_dataset(name, rows, pool) for source, rows in sources})
    return pool


def check_episode_settings(args: StepConfig) -> None:
    if args.prefetch_rounds:
        raise InputError("prefetch_rounds would run episodes that are then discarded; leave it unset.")
    if args.use_vllm and args.vllm_mode == "colocate" and args.vllm_tensor_parallel_size > 1:
        raise InputError(
            "Episodes advance at their own pace, which the ranks of a colocated engine cannot follow together. Set "
            "vllm_tensor_parallel_size to 1, or use a vLLM server."
        )


def build_environment_pool(args: StepConfig, tools: Any, factory: Any) -> EnvironmentPool:
    check_episode_settings(args)
    pool = EnvironmentPool(tools, factory)
    for probe in pool.probes:
        build_tool_schemas(probe.list_tools())  # raises its errors before the model loads
    return pool


def _prepare_dataset(name: str, dataset: Any, pool: EnvironmentPool) -> Any:
    if not isinstance(dataset, Dataset) or not len(dataset):
        return dataset  # `check_dataset` rejects it
    if pool.has_named_factories:
        if ENVIRONMENT_COLUMN not in dataset.column_names:
            raise InputError(f"{name} needs a column '{ENVIRONMENT_COLUMN}' with the keys of environment_factory.")
        for value in dataset.unique(ENVIRONMENT_COLUMN):
            check_choice(f"environment in {name}", value, pool.factories)
    if pool.factories and "prompt" not in dataset.column_names:
        dataset = dataset.add_column("prompt", [_EMPTY_PROMPT] * len(dataset))
    if isinstance(dataset[0].get("prompt"), str):
        raise InputError(f"{name} has plain-text prompts, but an episode is a conversation; use lists of messages.")
    return dataset


@contextmanager
def add_environment_rewards(
    args: StepConfig, arguments: dict[str, Any], pool: EnvironmentPool | None
) -> Iterator[None]:
    """Add the environment's rewards to `arguments`, and inside the block their weights to `args.reward_weights`."""
    functions, weights = arguments.get("reward_funcs") or [], args.reward_weights
    functions = functions if isinstance(functions, list) else [functions]
    if pool is not None and pool.gives_rewards:
        missing = find_missing_environment_rewards(get_reward_names(functions) if functions else [])
        arguments["reward_funcs"] = [*functions, *(function for function, _ in missing)]
        args.reward_weights = [*(weights or [1.0] * len(functions)), *(weight for _, weight in missing)]
        if (classes := arguments.get("reward_processing_classes")) is not None:
            classes = classes if isinstance(classes, list) else [classes]
            arguments["reward_processing_classes"] = classes + [None] * len(missing)
    try:
        yield
    finally:
        args.reward_weights = weights
