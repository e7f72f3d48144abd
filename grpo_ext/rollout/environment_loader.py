"""The loading of the tools and the environment that the `env` settings name."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from grpo_ext.config.schema import EnvConfig
from grpo_ext.envs.instances import EnvironmentPool
from grpo_ext.models.tool_calls import ToolSchema, build_tool_schemas
from grpo_ext.rewards.identity import identify_scorer, join_identities
from grpo_ext.rewards.user_code import load_user_object
from grpo_ext.signatures import accepts_any_keyword, get_keyword_parameters, list_required_keywords
from grpo_ext.validation import InputError, make_unknown_name_error


@dataclass(frozen=True)
class LoadedEnvironment:
    tools: list[Callable]
    factory: Callable | None
    pool: EnvironmentPool
    schemas: list[ToolSchema]  # of `tools` and of the environment's own tools
    identity: str  # of the code and `env.args`, as they were loaded


class _BoundFactory(partial):
    """Gives each instance its own copy of the arguments, so that no episode changes those of another."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **deepcopy(self.keywords), **kwargs)


def load_environment(settings: EnvConfig) -> LoadedEnvironment | None:
    """Import and validate the code in `settings`, which builds one instance of `env.factory`. None if it has none."""
    if not settings.has_code:
        return None
    tools = list(map(_load_tool, settings.tools))
    factory = _load_factory(settings.factory, settings.args or {}) if settings.factory else None
    identity = join_identities([identify_scorer(code) for code in (*tools, factory) if code is not None])
    pool = EnvironmentPool(tools, factory)
    return LoadedEnvironment(tools, factory, pool, build_tool_schemas(pool.probes[0].list_tools()), identity)


def _load_tool(spec: str) -> Callable:
    tool = load_user_object("env.tools", spec, "function")
    if not callable(tool) or isinstance(tool, type):
        raise InputError(f"env.tools={spec} is {tool!r}, not a function. For an environment class, set env.factory.")
    if check_requirements := getattr(tool, "check_requirements", None):
        check_requirements()
    return tool


def _load_factory(spec: str, arguments: dict[str, Any]) -> Callable:
    factory = load_user_object("env.factory", spec, "Class")
    if not callable(factory):
        raise InputError(f"env.factory={spec} is {factory!r}; name a class, or a function that returns an instance.")
    named = get_keyword_parameters(factory)
    if not accepts_any_keyword(factory):
        for key in sorted(arguments.keys() - named.keys()):
            if not named:
                raise InputError(f"env.args.{key} has no effect, because {spec} takes no arguments; remove it.")
            raise make_unknown_name_error("setting", f"env.args.{key}", [f"env.args.{name}" for name in named])
    if missing := [name for name in list_required_keywords(factory) if name not in arguments]:
        raise InputError(
            f"env.factory={spec} has no default for its parameter {missing[0]}; set env.args.{missing[0]}."
        )
    return _BoundFactory(factory, **arguments) if arguments else factory
