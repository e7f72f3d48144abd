"""Timeouts, retries and cancellation for calls to reward functions."""

import asyncio
import math
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from grpo_ext.config.defaults import DEFAULT_REWARD_RETRIES, DEFAULT_REWARD_TIMEOUT

COMPLETIONS_PER_TIMEOUT = 256
_POLL_INTERVAL = 0.1
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504, 529)
_TRANSIENT_CLASS = re.compile("Timeout|Connect|RateLimit")  # HTTP clients share no base class for these
_TRANSIENT_MESSAGE = re.compile(
    r"too many requests|rate.?limit|(http|status|error code)\D{0,12}(429|50[0234])\b|^429\b", re.I
)


class CallAbortedError(BaseException):
    """A call timed out or was cancelled. A reward function's `except Exception` does not catch this error."""


@dataclass(frozen=True)
class CallLimits:
    timeout: float = DEFAULT_REWARD_TIMEOUT  # seconds for each `COMPLETIONS_PER_TIMEOUT` completions; 0 is no limit
    retries: int = DEFAULT_REWARD_RETRIES
    is_cancelled: Callable[[], bool] = lambda: False

    def get_timeout(self, completion_count: int) -> float:
        return self.timeout * math.ceil(completion_count / COMPLETIONS_PER_TIMEOUT) or math.inf

    def get_retry_delay(self, error: BaseException, attempt: int) -> float | None:
        """Return the seconds to wait after `attempt` (from 0) failed with `error`, or None if it is not retried."""
        return min(2.0**attempt, 60) if attempt < self.retries and is_transient_error(error) else None

    def make_abort_check(self, seconds: float) -> Callable[[], bool]:
        deadline = time.monotonic() + seconds
        return lambda: self.is_cancelled() or time.monotonic() >= deadline


def is_transient_error(error: BaseException) -> bool:
    """Return whether `error` or its cause is a timeout, a connection failure or a retryable HTTP status."""
    status_sources = error, getattr(error, "response", None)
    statuses = [getattr(source, name, None) for source in status_sources for name in ("status_code", "status", "code")]
    cause = error.__cause__ or getattr(error, "reason", None)  # urllib keeps the cause in `reason`
    return (
        any(isinstance(status, int) and status in _TRANSIENT_STATUSES for status in statuses)
        or any(_TRANSIENT_CLASS.search(error_class.__name__) for error_class in type(error).__mro__)
        or bool(_TRANSIENT_MESSAGE.search(str(error)))
        or (isinstance(cause, Exception) and is_transient_error(cause))
    )


@contextmanager
def abort_on_condition(should_abort: Callable[[], bool]) -> Iterator[None]:
    """Raise `CallAbortedError` in the block once `should_abort()` is true. Only the main thread can be interrupted.

    The block stays on the main thread, because libraries such as math-verify require it. They also use SIGALRM, so a
    watchdog thread sends SIGURG, which is otherwise ignored, and repeats it until the block ends.
    """
    if threading.current_thread() is not threading.main_thread() or sys.platform == "win32":
        yield
        return
    is_active, has_ended, main_thread = True, threading.Event(), threading.get_ident()
    was_aborted = False

    def handle_signal(signal_number: int, frame: Any) -> None:
        nonlocal was_aborted
        is_in_block = frame.f_globals.get("__name__") not in (__name__, "contextlib")  # not in the cleanup below
        if is_active and is_in_block and should_abort():
            was_aborted = True
            raise CallAbortedError

    def run_watchdog() -> None:
        while not has_ended.wait(_POLL_INTERVAL):
            if should_abort():
                signal.pthread_kill(main_thread, signal.SIGURG)

    previous_handler = signal.signal(signal.SIGURG, handle_signal)
    threading.Thread(target=run_watchdog, daemon=True).start()
    try:
        yield
    finally:
        is_active = False
        has_ended.set()
        signal.signal(signal.SIGURG, previous_handler or signal.SIG_DFL)
    if was_aborted:  # a bare `except` caught the error, so the function's result is incomplete
        raise CallAbortedError


async def await_with_abort(awaitable: Awaitable[Any], should_abort: Callable[[], bool]) -> Any:
    """Return the result of `awaitable`, or cancel it and raise `CallAbortedError` once `should_abort()` is true.

    `awaitable` runs on a separate event loop, since a coroutine that uses a synchronous client blocks its loop.
    """

    async def get_result() -> Any:
        return await awaitable

    loop = _get_reward_loop(os.getpid())
    result = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(get_result(), loop))
    while not (await asyncio.wait([result], timeout=_POLL_INTERVAL))[0]:
        if should_abort():
            result.cancel()
            is_responsive = threading.Event()
            loop.call_soon_threadsafe(is_responsive.set)
            if not await asyncio.to_thread(is_responsive.wait, _POLL_INTERVAL):
                _get_reward_loop.cache_clear()
            raise CallAbortedError
    return result.result()


@cache
def _get_reward_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """Return the event loop of `process_id`. All calls share it, since async clients bind connections to a loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
