"""The execution of a job in a subprocess, which isolates its memory and any crash from the other jobs."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from types import FrameType
from typing import Any, Self

from omegaconf.errors import OmegaConfBaseException

from grpo_ext.validation import InputError, TrainingStoppedError

# These errors are shown without a traceback.
EXPECTED_ERRORS = (InputError, TrainingStoppedError, FloatingPointError, OmegaConfBaseException)
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class JobFailedError(Exception):
    """A job's failure. It holds only the message, because a traceback would keep the job's model in memory."""


def make_job_error(error: Exception) -> JobFailedError:
    """Convert `error` to a `JobFailedError`, and print its traceback if it is not one of `EXPECTED_ERRORS`."""
    if not isinstance(error, EXPECTED_ERRORS):
        traceback.print_exception(error)
    text = str(error) if isinstance(error, EXPECTED_ERRORS) else f"{type(error).__name__}: {error}"
    return JobFailedError("\n".join([text, *getattr(error, "__notes__", ())]))


def run_in_subprocess(action: Callable[..., Any], *arguments: Any, imports: str) -> Any:
    """Return the result of `action(*arguments)` in a `SubprocessPool` of one job, or raise `JobFailedError`."""
    with SubprocessPool(imports) as pool:
        pool.start_job(0, action, *arguments)
        _, result = pool.wait_for_job()
    if isinstance(result, JobFailedError):
        raise result
    return result


class SubprocessPool:
    """Runs each job in a new subprocess. `imports` names the module to preload.

    On Ctrl-C or SIGTERM, every running job saves a checkpoint, and then this process exits.
    """

    def __init__(self, imports: str) -> None:
        self._context = _get_multiprocessing_context(imports)
        self._jobs: dict[Any, tuple[int, Any]] = {}  # the key and the process, by the connection for its result
        self._received_signals: list[int] = []

    def __enter__(self) -> Self:
        self._previous_handlers = {
            number: signal.signal(number, self._forward_signal)
            for number in _STOP_SIGNALS
            if signal.getsignal(number) != signal.SIG_IGN
        }
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        self._signal_jobs(signal.SIGTERM)  # jobs remain only after an error in this process

    def start_job(self, key: int, action: Callable[..., Any], *arguments: Any) -> None:
        receiver, sender = self._context.Pipe(duplex=False)
        process = self._context.Process(target=_run_worker, args=(sender, dict(os.environ), action, arguments))
        sys.stdout.flush()
        process.start()
        sender.close()
        self._jobs[receiver] = key, process
        if self._received_signals:
            process.terminate()

    def wait_for_job(self) -> tuple[int, Any]:
        """Return the key of the next job that ends, and its result or its `JobFailedError`."""
        outcome = self._receive_outcome()
        if self._received_signals:
            while self._jobs:
                self._receive_outcome()
            raise SystemExit(128 + self._received_signals[0])
        return outcome

    def _receive_outcome(self) -> tuple[int, Any]:
        receiver: Any = wait(list(self._jobs))[0]
        (key, process), results = self._jobs[receiver], []
        with receiver, suppress(EOFError):
            results.append(receiver.recv())
        process.join()
        del self._jobs[receiver]
        if process.exitcode - 128 in _STOP_SIGNALS and not self._received_signals:  # only the job was signaled
            self._forward_signal(process.exitcode - 128)
        return key, results[0] if results else JobFailedError(_describe_exit_code(process.exitcode))

    def _forward_signal(self, signal_number: int, frame: FrameType | None = None) -> None:
        self._received_signals.append(signal_number)
        if not self._jobs:
            raise SystemExit(128 + self._received_signals[0])
        # Sent as SIGTERM, because a terminal also sends Ctrl-C to the jobs.
        self._signal_jobs(signal.SIGKILL if self._received_signals.count(signal.SIGINT) > 1 else signal.SIGTERM)

    def _signal_jobs(self, signal_number: int) -> None:
        for _, process in self._jobs.values():
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal_number)


def _describe_exit_code(exit_code: int) -> str:
    if exit_code >= 0:
        return f"The job's process exited with code {exit_code}."
    hint = ", which usually means that it ran out of memory" if exit_code == -signal.SIGKILL else ""
    return f"The job's process was terminated by {signal.Signals(-exit_code).name}{hint}."


def _get_multiprocessing_context(imports: str) -> Any:
    """Return a context that forks from a server in which the slow module `imports` is preloaded.

    With an accelerator it spawns instead, because a device context is invalid after a fork.
    """
    from grpo_ext import hardware

    if sys.platform != "linux" or hardware.has_accelerator():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([imports])
    return context


def _run_worker(
    sender: Connection, environment: dict[str, str], action: Callable[..., Any], arguments: tuple[Any, ...]
) -> None:
    os.environ.update(environment)
    threading.Thread(target=_terminate_on_parent_exit, daemon=True).start()
    try:
        sender.send(action(*arguments))
    except Exception as error:
        sender.send(make_job_error(error))
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None


def _terminate_on_parent_exit() -> None:
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
