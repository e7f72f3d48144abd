"""The pool of worker processes that run symbolic comparisons.

Workers start on first use, serve any thread, and exit with this process.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from queue import LifoQueue
from typing import Any

from grpo_ext.rewards.verifier.comparison import SymbolicComparison

_MAX_WORKERS = 4
_MIN_TASKS_PER_WORKER = 32  # with fewer, starting a worker costs more time than it saves

_idle_workers: LifoQueue["_Worker"]


class _Worker:
    """A handle to one worker process, which is a new interpreter.

    `multiprocessing` would instead copy the training process, or run the user's script again.
    """

    process: subprocess.Popen[bytes] | None = None

    def request_comparison(self, comparison: SymbolicComparison) -> bool | None:
        for _ in range(2):  # the second attempt replaces a process that has exited since the last request
            process = self.process or _start_worker_process()
            self.process = None  # if this request is interrupted, a later one must not read its response
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                process.stdin.write(json.dumps(comparison).encode() + b"\n")
                if response := process.stdout.readline():
                    self.process = process
                    return json.loads(response)
            process.wait()
        raise RuntimeError("The verifier's worker process exited without a response. See its error output above.")


def _start_worker_process() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-W", "ignore", "-m", f"{__package__}.worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "PYTHONHASHSEED": "0"},
        start_new_session=True,  # Ctrl-C must reach only the trainer
    )


@lru_cache(maxsize=4096)  # several rewards may verify the same completions
def compare_symbolically(comparison: SymbolicComparison) -> bool | None:
    """Return whether the two sides of `comparison` are equal, or None if a time or memory limit was exceeded."""
    worker = _idle_workers.get()
    try:
        return worker.request_comparison(comparison)
    finally:
        _idle_workers.put(worker)


def map_in_parallel[Result](function: Callable[[Any], Result], tasks: Sequence[Any]) -> list[Result]:
    """Apply `function`, which calls `compare_symbolically`, to each of `tasks`, in parallel if there are enough."""
    worker_count = min(len(tasks) // _MIN_TASKS_PER_WORKER, _idle_workers.maxsize)
    if worker_count < 2:
        return list(map(function, tasks))
    with ThreadPoolExecutor(worker_count) as executor:
        return list(executor.map(function, tasks))


def _create_pool() -> None:
    global _idle_workers
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    _idle_workers = LifoQueue(min(core_count, _MAX_WORKERS))
    while not _idle_workers.full():
        _idle_workers.put(_Worker())


_create_pool()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_create_pool)  # a forked process must not share its parent's pipes
