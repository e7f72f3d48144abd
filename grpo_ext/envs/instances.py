"""One interface over an `Environment`, one of TRL's environments, and plain tools.

The methods that run user code are generators. They yield each `Call`, and receive its result or its exception.
"""

import inspect
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from copy import deepcopy
from functools import partial
from numbers import Real
from typing import Any

from grpo_ext.envs.protocol import Message, StepResult
from grpo_ext.envs.threads import Call, CallThread
from grpo_ext.signatures import get_signature
from grpo_ext.validation import InputError, describe_user_error

type Calls[Result] = Generator[Call, Any, Result]

ENVIRONMENT_COLUMN = "environment"  # selects a row's factory, if there are several


class EnvironmentInterfaceError(InputError):
    """An environment returned a value that its interface does not allow."""


class EnvironmentInstance:
    """The counterpart of an episode that has only the `shared_tools`. The subclasses add an environment."""

    def __init__(self, shared_tools: Sequence[Callable], environment: Any = None, thread: CallThread | None = None):
        self._shared_tools, self.environment, self.thread = list(shared_tools), environment, thread or CallThread()

    @property
    def gives_rewards(self) -> bool:
        return False

    @property
    def has_step(self) -> bool:
        return False

    def list_tools(self) -> list[Callable]:
        return self._shared_tools

    def make_call(self, function: Callable, /, *args: Any, **kwargs: Any) -> Call:
        return Call(partial(function, *args, **kwargs), self.thread)

    def reset(self, example: dict[str, Any], seed: int) -> Calls[list[Message]]:
        yield from ()
        return example["prompt"]

    def step(self, message: Message) -> Calls[StepResult]:
        yield from ()
        return StepResult(done=True)

    def close(self) -> Calls[None]:
        yield from ()

    def get_final_reward(self) -> Calls[float | None]:
        """Return any reward for the whole episode. Call it after `close`."""
        yield from ()
        return None

    def _get_reward(self, method: str) -> Calls[float | None]:
        """Return the result of the environment's `method` with NaN for None, or None if it has no such method."""
        if not hasattr(self.environment, method):
            return None
        reward = yield self.make_call(getattr(self.environment, method))
        if reward is not None:
            _check_reward(self.environment, method, reward)
        return math.nan if reward is None else reward


class ProtocolInstance(EnvironmentInstance):
    """An `Environment`."""

    @property
    def has_step(self) -> bool:
        return hasattr(self.environment, "step")

    @property
    def gives_rewards(self) -> bool:
        return self.has_step or hasattr(self.environment, "get_final_reward")

    def list_tools(self) -> list[Callable]:
        return [*self._shared_tools, *getattr(self.environment, "tools", ())]

    def reset(self, example: dict[str, Any], seed: int) -> Calls[list[Message]]:
        """Return the environment's opening messages, after the system message of `example` if they have none."""
        messages = yield self.make_call(self.environment.reset, deepcopy(example), seed)
        self._check_messages("reset", messages)
        has_system_message = messages[0]["role"] == "system"
        return [
            first for first in example["prompt"][:1] if first["role"] == "system" and not has_system_message
        ] + messages

    def step(self, message: Message) -> Calls[StepResult]:
        if not self.has_step:
            return (yield from super().step(message))
        result = yield self.make_call(self.environment.step, deepcopy(message))
        if not isinstance(result, StepResult):
            raise _make_interface_error(self.environment, "step", result, "a grpo_ext.envs.StepResult")
        _check_reward(self.environment, "step", result.reward)
        if not result.done:
            self._check_messages("step", result.messages)
        return result

    def close(self) -> Calls[None]:
        if hasattr(self.environment, "close"):
            yield self.make_call(self.environment.close)

    def get_final_reward(self) -> Calls[float | None]:
        return (yield from self._get_reward("get_final_reward"))

    def _check_messages(self, method: str, messages: Any) -> None:
        roles = ("system", "user", "assistant", "tool") if method == "reset" else ("user", "tool")
        if not (
            isinstance(messages, list)
            and messages
            and all(isinstance(message, dict) and message.get("role") in roles for message in messages)
            and all(isinstance(message.get("content"), str) for message in messages)
        ):
            expected = f"one or more messages, each with a text 'content' and a 'role' among {roles}"
            raise _make_interface_error(self.environment, method, messages, expected)


class TRLInstance(EnvironmentInstance):
    """An environment as TRL defines it: `reset(**row)`, an optional `get_reward()`, and public methods as its tools."""

    @property
    def gives_rewards(self) -> bool:
        return hasattr(self.environment, "get_reward")

    def list_tools(self) -> list[Callable]:
        names = [name for name, _ in inspect.getmembers(type(self.environment), inspect.isfunction)]
        methods = [name for name in names if name not in ("reset", "get_reward") and not name.startswith("_")]
        return [*self._shared_tools, *(getattr(self.environment, name) for name in methods)]

    def reset(self, example: dict[str, Any], seed: int) -> Calls[list[Message]]:
        observation = yield self.make_call(self.environment.reset, **deepcopy(example))
        if not isinstance(observation, str | None):
            raise _make_interface_error(self.environment, "reset", observation, "text or None")
        *earlier, last = example["prompt"]
        return [*earlier, last | {"content": last["content"] + (observation or "")}]

    def get_final_reward(self) -> Calls[float | None]:
        return (yield from self._get_reward("get_reward"))


class EnvironmentPool:
    """Provides each episode's instance, from TRL's arguments `tools` and `environment_factory`.

    `probes` has one instance of each factory, which shows its tools and never runs an episode.
    """

    def __init__(self, tools: Sequence[Callable] | None, factory: Callable | Mapping[str, Callable] | None) -> None:
        self.tools, self.has_named_factories = list(tools or ()), isinstance(factory, Mapping)
        self.factories: dict[str, Any] = dict(factory) if isinstance(factory, Mapping) else {}
        if factory is not None and not self.has_named_factories:
            self.factories[""] = factory
        self.probes = [self._wrap_environment(_call_factory(factory)) for factory in self.factories.values()]
        self.probes = self.probes or [EnvironmentInstance(self.tools)]
        self._instances: dict[str, list[EnvironmentInstance]] = {name: [] for name in self.factories}
        self._free: dict[str, list[EnvironmentInstance]] = {name: [] for name in self.factories}

    @property
    def gives_rewards(self) -> bool:
        return any(probe.gives_rewards for probe in self.probes)

    def describe(self) -> str:
        """Return the names of the environments' classes and of all tools, which a resumed run must keep."""
        classes = [type(probe.environment).__name__ for probe in self.probes if probe.environment is not None]
        tools = [getattr(tool, "__name__", type(tool).__name__) for probe in self.probes for tool in probe.list_tools()]
        return ", ".join(dict.fromkeys(classes + tools))

    def recycle_instances(self) -> None:
        """Make the instances of TRL's kind available again, which are built once and reset often."""
        for name, instances in self._instances.items():
            instances[:] = [instance for instance in instances if not instance.thread.was_abandoned]
            self._free[name] = instances[::-1]

    def remove_routing(self, example: dict[str, Any]) -> dict[str, Any]:
        """Return `example` without the column that selects its factory."""
        return {
            key: value for key, value in example.items() if key != ENVIRONMENT_COLUMN or not self.has_named_factories
        }

    def acquire_instance(self, example: dict[str, Any]) -> Calls[EnvironmentInstance]:
        if not self.factories:
            return EnvironmentInstance(self.tools)
        name = example[ENVIRONMENT_COLUMN] if self.has_named_factories else ""
        if self._free[name]:
            return self._free[name].pop()
        thread = CallThread()
        instance = self._wrap_environment((yield Call(self.factories[name], thread)), thread)
        if isinstance(instance, TRLInstance):
            self._instances[name].append(instance)
        return instance

    def _wrap_environment(self, environment: Any, thread: CallThread | None = None) -> EnvironmentInstance:
        if not callable(getattr(environment, "reset", None)):
            raise InputError(
                f"The environment {type(environment).__name__} has no method reset(example, seed); add it."
            )
        is_protocol = list(get_signature(environment.reset).parameters) == ["example", "seed"]
        return (ProtocolInstance if is_protocol else TRLInstance)(self.tools, environment, thread)


def _call_factory(factory: Any) -> Any:
    try:
        return factory()
    except InputError:
        raise
    except Exception as error:  # the user's constructor can raise anything
        raise InputError(
            f"The environment factory raised {describe_user_error(error)}. It must be a class or a function that "
            "returns a new environment."
        ) from error


def _check_reward(environment: Any, method: str, reward: Any) -> None:
    if not (isinstance(reward, Real) and math.isfinite(reward)):
        raise _make_interface_error(environment, method, reward, "a finite number as the reward")


def _make_interface_error(environment: Any, method: str, value: Any, expected: str) -> EnvironmentInterfaceError:
    return EnvironmentInterfaceError(
        f"{type(environment).__name__}.{method} returned {repr(value)[:200]}; return {expected}."
    )
