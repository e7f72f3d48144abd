"""Process group set-up and teardown, and running a function on the main process for all ranks."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from typing import Any

import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, get_int_from_env, release_memory

_HEARTBEAT_KEY, _COMPLETED_KEY = "grpo_ext/main_heartbeat", "grpo_ext/main_completed"
_HEARTBEAT_INTERVAL = 0.5  # seconds
_MAX_POLL_INTERVAL = 0.1  # seconds
_call_indices = count(1)  # of `run_on_main_process`, which every process calls in the same order


def init_cpu_process_group(backend: str | None, timeout: float) -> None:
    """Initialize a CPU process group with `timeout` in seconds. transformers would do so, but drops the timeout."""
    if get_int_from_env(["WORLD_SIZE"], 1) > 1 and not dist.is_initialized():
        PartialState(cpu=True, backend=backend, timeout=timedelta(seconds=timeout))


def ensure_process_group() -> None:
    """Create a one-process group if there is none, because DeepSpeed and FSDP need one even without a launcher."""
    if not dist.is_initialized():
        backend = dist.get_default_backend_for_device(PartialState().device)
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def leave_process_group() -> None:
    """Destroy the process group before exit, because a communication thread that outlives Python can abort it."""
    if dist.is_available() and dist.is_initialized():
        release_memory()  # DDP holds a reference to the group
        dist.destroy_process_group()


def run_on_main_process[Result](action: Callable[[], Result]) -> Result:
    """Run `action` in the main process. Every process waits, and then gets its result or its error.

    An upload or a download can outlast `ddp_timeout`, so the others wait outside any collective operation, for as long
    as the main process sends heartbeats.
    """
    state = PartialState()
    if state.num_processes == 1:
        return action()
    outcome: list[Any] = [None, None]
    group: Any = dist.group.WORLD
    store, call_index = group.get_group_store(), next(_call_indices)
    if state.is_main_process:
        try:
            with _send_heartbeats(store, call_index):
                outcome[0] = action()
        except Exception as error:
            broadcast_object_list([None, error])
            raise
    else:
        _wait_for_main(store, call_index)
    result, failure = broadcast_object_list(outcome)
    if failure is not None:
        raise failure
    return result


@contextmanager
def _send_heartbeats(store: dist.Store, call_index: int) -> Iterator[None]:
    """Send heartbeats through `store` inside this context, and then mark `call_index` as completed."""
    completed = threading.Event()

    def send_until_completed() -> None:
        while not completed.wait(_HEARTBEAT_INTERVAL):
            store.add(_HEARTBEAT_KEY, 1)

    thread = threading.Thread(target=send_until_completed, daemon=True)
    thread.start()
    try:
        yield
    finally:
        completed.set()
        thread.join()
        store.set(_COMPLETED_KEY, str(call_index))


def _wait_for_main(store: Any, call_index: int) -> None:
    """Wait until the main process completes `call_index`. The timeout of `store` is `ddp_timeout`."""
    timeout, interval = store.timeout.total_seconds(), 0.001
    heartbeat, deadline = None, 0.0
    while store.add(_COMPLETED_KEY, 0) < call_index:
        if (latest_heartbeat := store.add(_HEARTBEAT_KEY, 0)) != heartbeat:
            heartbeat, deadline = latest_heartbeat, time.monotonic() + timeout
        elif time.monotonic() > deadline:
            raise TimeoutError(f"The main process has not responded for ddp_timeout={timeout:g} seconds.")
        time.sleep(interval)
        interval = min(2 * interval, _MAX_POLL_INTERVAL)
