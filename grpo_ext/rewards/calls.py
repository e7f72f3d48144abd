"""The wrapper that calls a reward function, so that an error names the function and the data row."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from trl.trainer.utils import is_async_callable

from grpo_ext.rewards.arguments import ORIGINAL_FUNCTION_ATTRIBUTE, get_message_text
from grpo_ext.rewards.limits import (
    CallAbortedError,
    CallLimits,
    abort_on_condition,
    await_with_abort,
    is_transient_error,
)
from grpo_ext.runs.secrets import redact_secrets
from grpo_ext.validation import InputError, describe_user_error

logger = logging.getLogger(__name__)

_MAX_REWARD_MAGNITUDE = torch.finfo(torch.float32).max  # TRL keeps rewards in fp32


class RewardError(InputError):
    """A reward function raised an exception, or did not return one reward for each completion."""


def wrap_reward_function(function: Any, name: str, limits: CallLimits | None = None) -> Any:
    """Return a wrapper of `function`, named `name`, that validates its results and enforces `limits`.

    If `function` is already such a wrapper, its original function is wrapped instead. A reward model is not wrapped.
    """
    function, limits = getattr(function, ORIGINAL_FUNCTION_ATTRIBUTE, function), limits or CallLimits()

    def call(**arguments: Any) -> list[float | None]:
        steps = _plan_calls(name, arguments, limits)
        step = next(steps)
        while not isinstance(step, list):
            try:
                with abort_on_condition(step.should_abort):
                    time.sleep(step.delay)
                    result = function(**step.arguments)
            except (Exception, CallAbortedError) as error:
                step = steps.throw(error)
            else:
                step = steps.send(result)
        return step

    async def call_async(**arguments: Any) -> list[float | None]:
        steps = _plan_calls(name, arguments, limits)
        step = next(steps)
        while not isinstance(step, list):
            try:
                await await_with_abort(asyncio.sleep(step.delay), step.should_abort)
                result = await await_with_abort(function(**step.arguments), step.should_abort)
            except (Exception, CallAbortedError) as error:
                step = steps.throw(error)
            else:
                step = steps.send(result)
        return step

    wrapper: Callable = call_async if is_async_callable(function) else call
    wrapper.__name__ = name
    vars(wrapper).update({"__wrapped__": function, ORIGINAL_FUNCTION_ATTRIBUTE: function})
    return wrapper


class _RewardCall(NamedTuple):
    arguments: dict[str, Any]
    delay: float  # seconds to wait before the call
    should_abort: Callable[[], bool]


def _plan_calls(
    name: str, arguments: dict[str, Any], limits: CallLimits
) -> Generator[_RewardCall | list[float | None], Any]:
    """Yield each call to make, receive its result or error, and finally yield the rewards.

    This holds the logic that synchronous and asynchronous functions share. After an error that is not transient, the
    function is called on one row at a time, to find the row.
    """
    completion_count, delay = len(arguments["completions"]), 0.0
    timeout = limits.get_timeout(completion_count)
    for attempt in count():
        log_calls: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = []  # deferred: a failed attempt logs nothing
        loggers = {key: partial(_defer_call, log_calls, key) for key in ("log_extra", "log_metric") if key in arguments}
        try:
            result = yield _RewardCall(arguments | loggers, delay, limits.make_abort_check(delay + timeout))
            rewards = _validate_rewards(name, result, arguments)
        except RewardError:
            raise
        except CallAbortedError:
            error: Exception = TimeoutError(f"no result within {timeout:g} s; increase reward_timeout to wait longer")
        except Exception as call_error:
            error = call_error
        else:
            for key, args, kwargs in log_calls:
                arguments[key](*args, **kwargs)
            yield rewards
        if limits.is_cancelled():  # the step is discarded, once every process has left the collectives that follow
            yield [0.0] * completion_count
        if (next_delay := limits.get_retry_delay(error, attempt)) is None:
            break
        delay = next_delay
        logger.warning(
            redact_secrets(f"The reward function {name} raised {describe_user_error(error)}; retrying in {delay:g} s.")
        )
    if is_transient_error(error):
        message = (
            f"The reward function {name} raised {describe_user_error(error)}, "
            f"after reward_retries={limits.retries} retries."
        )
        raise RewardError(redact_secrets(message)) from error
    for row, row_arguments in _iterate_single_rows(arguments):
        try:
            yield _RewardCall(row_arguments, 0, limits.make_abort_check(timeout))
        except CallAbortedError:
            break
        except Exception as row_error:
            if type(row_error) is type(error):
                raise _make_reward_error(name, error, arguments, row) from error
    raise _make_reward_error(name, error, arguments, None) from error


def _defer_call(calls: list[Any], key: str, *args: Any, **kwargs: Any) -> None:
    calls.append((key, args, kwargs))


def _validate_rewards(name: str, result: Any, arguments: dict[str, Any]) -> list[float | None]:
    expected_count = len(arguments["completions"])
    is_list = hasattr(result, "__iter__") and not isinstance(result, str | Mapping) and getattr(result, "ndim", 1) > 0
    rewards = list(result) if is_list else []
    if len(rewards) != expected_count:
        actual = f"{len(rewards)} rewards" if is_list else _truncate_text(repr(result))
        raise RewardError(
            f"The reward function {name} returned {actual} for {expected_count} completions, "
            f"of {_describe_rows(arguments)}. Return a list with one number, or None, for each completion."
        )
    for row, reward in enumerate(rewards):
        try:
            is_valid = reward is None or math.fabs(reward) <= _MAX_REWARD_MAGNITUDE
        except (TypeError, ValueError, OverflowError):
            is_valid = False
        if not is_valid:
            actual = "NaN" if "nan" in repr(reward) and not isinstance(reward, str) else _truncate_text(repr(reward))
            raise RewardError(
                f"The reward function {name} returned {actual} for {_describe_row(arguments, row)}\n"
                "Return a finite number, or None where the reward does not apply."
            )
    return [None if reward is None else float(reward) for reward in rewards]


def _iterate_single_rows(arguments: dict[str, Any]) -> Iterator[tuple[int, dict[str, Any]]]:
    for row in range(len(arguments["completions"])):
        yield row, {key: value[row : row + 1] if isinstance(value, list) else value for key, value in arguments.items()}


def _make_reward_error(name: str, error: Exception, arguments: dict[str, Any], row: int | None) -> RewardError:
    location = (
        f"{_describe_rows(arguments)}, but not when called on any single row."
        if row is None
        else _describe_row(arguments, row)
    )
    return RewardError(redact_secrets(f"The reward function {name} raised {describe_user_error(error)}, on {location}"))


def _describe_rows(arguments: dict[str, Any]) -> str:
    return f"data rows {_truncate_text(', '.join(map(str, dict.fromkeys(arguments['data_row']))))}"


def _describe_row(arguments: dict[str, Any], row: int) -> str:
    prompt, completion = (_truncate_text(get_message_text(arguments[key][row])) for key in ("prompts", "completions"))
    return f"data row {arguments['data_row'][row]}:\n  prompt: {prompt!r}\n  completion: {completion!r}"


def _truncate_text(text: str) -> str:
    return text if len(text) <= 200 else f"{text[:100]} … {text[-100:]}"
