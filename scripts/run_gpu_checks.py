"""Run the GPU tests, the memory check and the benchmark on one 80 GB GPU. Nothing is downloaded.

    python scripts/run_gpu_checks.py
    python scripts/run_gpu_checks.py --phases tests --test-arguments="-k lora" --log-directory logs

The tests and the memory check run at the same time, and the benchmark then runs alone. Each has its own process group,
timeout and log file; `all.log` joins the logs. The exit status is 1 if any of them failed, timed out or did not start.
"""

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PHASES = ("tests", "memory", "benchmark")
TRL_VARIANT = "generate+liger"  # the fastest without vLLM; `benchmark.py --help` lists the names
TRL_MICRO_BATCH_SIZES = {"qwen1.5b": 16, "llama3b": 8}  # by workload
_TEST_WORKERS = 8
_INTERRUPT_TIMEOUT = 8  # seconds between SIGINT, on which pytest prints its failures so far, and SIGKILL
# Log lines that are also printed: a job's or variant's result, a ratio, a failed test and pytest's totals.
_RESULT_LINE = re.compile(r"(ok  |FAIL|OOM ) |TRL .*, over |(FAILED|ERROR) |=+ .* in [\d.]+s")


@dataclass(frozen=True)
class Check:
    name: str
    command: list[str]
    timeout: float
    expected_output: str = ""  # pytest exits with status 0 when it skips every test


class RunningCheck:
    """A check's process group, whose output goes to a log file."""

    def __init__(self, check: Check, log_path: Path, deadline: float) -> None:
        self.check, self.log_path, self.start_time = check, log_path, time.monotonic()
        self.deadline, self.timed_out, self._printed_bytes = min(self.start_time + check.timeout, deadline), False, 0
        with log_path.open("wb") as log:
            self.process = subprocess.Popen(
                check.command,
                cwd=ROOT,
                env=build_environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )

    def poll(self) -> bool | None:
        """Print new result lines and enforce the timeout. Return whether the check passed, or None while it runs."""
        status, now = self.process.poll(), time.monotonic()
        self._print_new_results()
        if status is None:
            if now > self.deadline + _INTERRUPT_TIMEOUT:
                self.send_signal(signal.SIGKILL)
            elif now > self.deadline and not self.timed_out:
                self.timed_out = True
                self.send_signal(signal.SIGINT)
            return None
        self.send_signal(signal.SIGKILL)  # workers that outlived it would disturb the benchmark
        passed = status == 0 and not self.timed_out
        outcome = "timed out" if self.timed_out else "passed" if passed else f"exited with status {status}"
        if passed and self.check.expected_output.encode() not in self.log_path.read_bytes():
            passed, outcome = False, f"ended without {self.check.expected_output!r} in its output"
        seconds = now - self.start_time
        print(f"{'ok  ' if passed else 'FAIL'} {self.check.name}: {outcome} in {seconds:.0f} s", flush=True)
        return passed

    def send_signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def _print_new_results(self) -> None:
        with self.log_path.open("rb") as log:
            log.seek(self._printed_bytes)
            text = log.read()
        text = text[: text.rfind(b"\n") + 1]
        self._printed_bytes += len(text)
        for line in filter(_RESULT_LINE.match, text.decode(errors="replace").splitlines()):
            print(f"     [{self.check.name}] {line.strip('= ')}", flush=True)


def build_environment() -> dict[str, str]:
    environment = {"PYTHONUNBUFFERED": "1"}
    if os.environ.get("HF_HUB_OFFLINE", "0").lower() in ("1", "on", "true", "yes"):
        environment["USE_HUB_KERNELS"] = "NO"
    paths = [os.environ.get("PYTHONPATH"), str(ROOT)]
    return environment | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def plan_stages(options: argparse.Namespace) -> list[list[Check]]:
    """Return the checks of `options.phases`. Those of one stage run concurrently."""
    correctness, python = [], sys.executable
    if "tests" in options.phases:
        command = [python, "-m", "pytest", "-m", "gpu", "tests/gpu", "-v", "-rfE", "--durations=10", "--color=no"]
        command += ["-n", str(_TEST_WORKERS), f"--maxprocesses={_TEST_WORKERS}"]
        correctness.append(Check("tests", command + options.test_arguments, timeout=360, expected_output=" passed"))
    if "memory" in options.phases:
        command = [python, "scripts/check_gpu.py", "--timeout", "200", *(["--shared-gpu"] if correctness else [])]
        correctness.append(Check("memory", command + options.memory_arguments, timeout=480))
    stages = [correctness] if correctness else []
    if "benchmark" in options.phases:
        for workload, size in TRL_MICRO_BATCH_SIZES.items():
            command = [python, "scripts/benchmark.py", workload, "--contenders", "ours", f"{TRL_VARIANT}:{size}"]
            command += ["--trl-steps", "1", "--timeout", "200"]
            stages.append([Check(f"benchmark_{workload}", command + options.benchmark_arguments, timeout=300)])
    return stages


def run_stages(stages: list[list[Check]], log_directory: Path, total_timeout: float) -> list[str]:
    """Run the stages in order, and return the names of the checks that did not pass."""
    log_directory.mkdir(parents=True, exist_ok=True)
    deadline, failed, started, running = time.monotonic() + total_timeout, [], [], list[RunningCheck]()
    try:
        for stage in stages:
            for check in stage:
                if time.monotonic() >= deadline:
                    print(f"FAIL {check.name}: not started within --total-timeout={total_timeout:g}", flush=True)
                    failed.append(check.name)
                    continue
                running.append(RunningCheck(check, log_directory / f"{check.name}.log", deadline))
                started.append(running[-1])
            while running:
                time.sleep(0.1)
                for running_check in running.copy():
                    if (passed := running_check.poll()) is not None:
                        running.remove(running_check)
                        failed += [] if passed else [running_check.check.name]
                        _join_logs(started, log_directory / "all.log")
    finally:
        for running_check in running:
            running_check.send_signal(signal.SIGKILL)
        _join_logs(started, log_directory / "all.log")
    return failed


def _join_logs(checks: list[RunningCheck], path: Path) -> None:
    with path.open("wb") as joined:
        for running_check in checks:
            joined.write(f"##### {running_check.check.name}: {shlex.join(running_check.check.command)}\n".encode())
            joined.write(running_check.log_path.read_bytes() + b"\n")


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--phases", nargs="+", choices=PHASES, default=PHASES)
    parser.add_argument("--log-directory", type=Path, default=Path("outputs/gpu_checks"))
    parser.add_argument("--total-timeout", type=float, default=480, help="seconds for all checks together")
    for name, program in (("test", "pytest"), ("memory", "check_gpu.py"), ("benchmark", "benchmark.py")):
        parser.add_argument(f"--{name}-arguments", type=shlex.split, default=[], help=f"more arguments for {program}")
    return parser.parse_args(arguments)


def main() -> None:
    options, started = parse_options(), time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the checks' process groups are killed too
    failed = run_stages(plan_stages(options), options.log_directory, options.total_timeout)
    outcome = f"Failed: {', '.join(failed)}" if failed else "All checks passed"
    print(f"{outcome}. Took {time.monotonic() - started:.0f} s; logs are in {options.log_directory}.", flush=True)
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
