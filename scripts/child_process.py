"""Call a function in a child process, with a timeout. Import this module before PyTorch.

A forked child does not repeat the imports, which take 10 to 20 s, but it can use CUDA only if its parent has not.
"""

import multiprocessing
import os
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from time import monotonic
from typing import Any
from unittest.mock import patch

import psutil

_PROBE_TIMEOUT = 30
_EXIT_TIMEOUT = 3  # seconds for a child to release its semaphores before it is killed


class ChildError(Exception):
    """The child raised an exception, exited or timed out. The message is one line; any traceback went to stderr."""

    @property
    def is_out_of_memory(self) -> bool:
        return "out of memory" in str(self).lower() or "ALLOC_FAILED" in str(self)


def call_in_child(start_method: str, timeout: float | None, function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, or raise `ChildError`. The child and its descendants end before this returns."""
    context: Any = multiprocessing.get_context(start_method)
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_result, args=(sender, function, arguments))
    process.start()
    started = monotonic()
    try:
        while not receiver.poll(0.1):
            if not process.is_alive() and not receiver.poll():
                raise ChildError(f"the process exited with status {process.exitcode}")
            if timeout is not None and monotonic() - started > timeout:
                raise ChildError(f"timed out after {timeout:g} s")
        result, error = receiver.recv()
    finally:
        with suppress(psutil.NoSuchProcess):
            for descendant in psutil.Process(process.pid).children(recursive=True) if process.is_alive() else ():
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
        process.join(_EXIT_TIMEOUT)
        process.kill()
        process.join()
    if error is not None:
        raise ChildError(error)
    return result


def choose_start_method() -> str:
    """Return "fork" if a forked child can use CUDA, and otherwise "spawn"."""
    import torch

    if sys.platform != "linux" or not torch.cuda.is_available():
        return "spawn"
    try:
        call_in_child("fork", _PROBE_TIMEOUT, _initialize_cuda)
    except ChildError as error:
        print(f"Each process will repeat the imports, because a forked one cannot use CUDA: {error}", flush=True)
        return "spawn"
    return "fork"


def describe_error(error: BaseException) -> str:
    """Return the exception's type and message as one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _initialize_cuda() -> None:
    import torch

    torch.ones(1, device="cuda").item()


def _send_result(sender: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    message: tuple[Any, str | None]
    try:
        message = function(*arguments), None
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        message = None, describe_error(error)
    sys.stdout.flush()
    sys.stderr.flush()
    sender.send(message)


def _import_bitsandbytes_without_cuda() -> None:
    """TRL imports it, and its query of the compute capability would initialise CUDA. Answer that from `nvidia-smi`."""
    with suppress(OSError, subprocess.SubprocessError, ValueError, ImportError):
        command = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        [capability] = set(subprocess.check_output(command, text=True, timeout=_PROBE_TIMEOUT).split())
        with patch("torch.cuda.get_device_capability", return_value=tuple(map(int, capability.split(".")))):
            import bitsandbytes  # noqa: F401


os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # `torch.cuda.is_available` then leaves CUDA uninitialised
_import_bitsandbytes_without_cuda()
