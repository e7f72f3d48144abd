"""Helpers that start several CPU processes on this machine."""

import multiprocessing
import os
import socket
import subprocess
import sys
from multiprocessing.connection import wait
from pathlib import Path

import pytest

ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "DS_ACCELERATOR": "cpu",
}


def mark_slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def get_fork_context():
    """Return a context whose processes start with the libraries imported. Sweeps share its fork server."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["grpo_ext.launch.training", "helpers.tiny"])
    return context


def _run_rank(environment, function, arguments):
    import torch

    from grpo_ext.processes import leave_process_group

    os.environ.update(environment)
    torch.set_num_threads(1)
    function(*arguments)
    leave_process_group()


def run_ranks(process_count, function, *arguments, timeout=600):
    """Call `function` in `process_count` processes with torchrun's variables, and assert that all of them succeed."""
    environment = ENVIRONMENT | dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(process_count))
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    running = {}
    try:
        for rank in range(process_count):
            rank_environment = environment | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
            process = get_fork_context().Process(target=_run_rank, args=(rank_environment, function, arguments))
            process.start()
            running[process.sentinel] = process
        while running:
            finished = wait(list(running), timeout)
            assert finished, f"No process finished within {timeout} s."
            for process in map(running.pop, finished):
                process.join()
                assert process.exitcode == 0, "A process failed. Its traceback is in the captured stderr."
    finally:
        for process in running.values():
            process.kill()


def start_torchrun(process_count, *arguments, **options):
    """Start torchrun with `process_count` processes on loopback. The result's `stdout` includes stderr."""
    launcher = ["-m", "torch.distributed.run", f"--nproc_per_node={process_count}"]
    address = ["--master_addr=127.0.0.1", f"--master_port={find_free_port()}"]
    return subprocess.Popen(
        [sys.executable, *launcher, *address, *map(str, arguments)],
        env=os.environ | ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def wait_for_process(process, timeout=600):
    """Wait up to `timeout` seconds for `process`, and return its exit status and output."""
    try:
        output = process.communicate(timeout=timeout)[0]
    finally:
        process.terminate()
    return process.returncode, output
