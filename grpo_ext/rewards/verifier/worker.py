"""The main program of a verifier worker process.

For each JSON line `[answer, reference]` on stdin, it writes `true`, `false` or `null` (a limit was exceeded).

Timeouts are on CPU time, so a verdict does not depend on the machine's load. The kernel enforces them, so they also
apply inside C code. Comparisons run in a forked child, so a killed child is replaced without importing SymPy again.
"""

import json
import os
import resource
import signal
import sys
from functools import lru_cache

from grpo_ext.rewards.verifier.algebra import are_numerically_equal, are_structurally_equal, are_symbolically_equal
from grpo_ext.rewards.verifier.latex import parse_latex

_ANSWER_CPU_TIMEOUT = 0.5  # seconds to parse the answer and test it numerically
_REFERENCE_CPU_TIMEOUT = _PROOF_CPU_TIMEOUT = 5.0  # a proof is attempted only if the numerical test passes
_MEMORY_LIMIT_BYTES = 2**30
_RESOURCE_LIMIT_SIGNALS = (signal.SIGPROF, signal.SIGSEGV, signal.SIGABRT)

_parse_reference = lru_cache(maxsize=256)(parse_latex)


def _compare_with_limits(answer: str, reference: str) -> bool | None:
    try:
        _set_cpu_timeout(_REFERENCE_CPU_TIMEOUT)
        expected = _parse_reference(reference)
        _set_cpu_timeout(_ANSWER_CPU_TIMEOUT)
        parsed = parse_latex(answer)
        if not are_structurally_equal(parsed, expected, are_numerically_equal):
            return False
        _set_cpu_timeout(_PROOF_CPU_TIMEOUT)
        return are_structurally_equal(parsed, expected, are_symbolically_equal)
    except MemoryError:
        return None
    except Exception:  # the parser raises a plain `Exception` for invalid LaTeX, and SymPy raises many types
        return False
    finally:
        _set_cpu_timeout(0)


def _set_cpu_timeout(cpu_seconds: float) -> None:
    """Make the kernel terminate this process after `cpu_seconds` more seconds of CPU time. 0 disables the timeout."""
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)


def main() -> None:
    responses, sys.stdout = sys.stdout, sys.stderr  # the parser sometimes prints
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    if sys.platform == "linux":  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_LIMIT_BYTES, _MEMORY_LIMIT_BYTES))
    while child_pid := os.fork():
        if -os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]) not in _RESOURCE_LIMIT_SIGNALS:
            return  # stdin is closed, or the child was killed externally, possibly with no pending request
        print("null", file=responses, flush=True)
    for line in sys.stdin:
        print(json.dumps(_compare_with_limits(*json.loads(line))), file=responses, flush=True)


if __name__ == "__main__":
    main()
