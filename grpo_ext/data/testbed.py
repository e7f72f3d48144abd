r"""The testbed's task: apply a chain of operations to a number, from left to right and modulo 17.

    question       7 +3 *4 +2
    demonstration  +3 10 *4 6 hmm +2 8 \boxed{8}

The demonstrations are imperfect, so that RL has errors to correct. Each step, a pair of a value and an operation, has
one wrong result and its own error rate. The filler token has no effect on the answer, so the length is free to change.
"""

import random
from collections.abc import Iterator
from itertools import islice, product
from typing import NamedTuple

import pandas as pd

TESTBED_PRESET = "testbed"
_MODULUS = 17
_OPERATIONS = (*(f"+{n}" for n in range(1, _MODULUS)), *(f"*{n}" for n in range(2, _MODULUS)))
_OPERATION_COUNTS = (3, 4, 5)
_ROW_COUNTS = {"train": 300, "validation": 512, "test": 512}
_ERROR_RATE_SHAPE = (0.2, 0.6)  # of a beta distribution with mean 0.25; 7% of the rates are above 0.9
_FILLER = "hmm"
# The probability of each further filler, by whether the step was correct. Greedy decoding would loop above 0.5.
_FILLER_RATES = {True: 0.15, False: 0.4}


class _Problem(NamedTuple):
    start: int
    operations: tuple[str, ...]

    def format_question(self) -> str:
        return " ".join([str(self.start), *self.operations])

    def compute_answer(self) -> int:
        value = self.start
        for operation in self.operations:
            value = _apply_operation(value, operation)
        return value


class _StepError(NamedTuple):
    rate: float
    offset: int  # of the wrong result from the correct one


def list_testbed_tokens() -> list[str]:
    return [*map(str, range(_MODULUS)), *_OPERATIONS, _FILLER, *map(_format_answer, range(_MODULUS))]


def generate_testbed_splits() -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training and test problems, which are the same on every call."""
    return _generate_table("train"), _generate_table("test")


def generate_testbed_validation_split() -> pd.DataFrame:
    """Return the validation problems. A tenth of the training problems would be too few to select a learning rate."""
    return _generate_table("validation")


def generate_demonstrations(row_count: int) -> list[tuple[str, str]]:
    """Return `row_count` questions that are in no split, each with a demonstration."""
    rng = random.Random(1)
    errors = {
        step: _StepError(rate=rng.betavariate(*_ERROR_RATE_SHAPE), offset=rng.randrange(1, _MODULUS))
        for step in product(range(_MODULUS), _OPERATIONS)
    }
    start = sum(_ROW_COUNTS.values())
    problems = islice(_iterate_problems(), start, start + row_count)
    return [(problem.format_question(), _write_demonstration(problem, errors, rng)) for problem in problems]


def _iterate_problems() -> Iterator[_Problem]:
    """Yield distinct problems in a fixed order. The splits and the demonstrations take consecutive ranges of them."""
    rng, seen = random.Random(0), set[_Problem]()
    while True:
        problem = _Problem(rng.randrange(_MODULUS), tuple(rng.sample(_OPERATIONS, rng.choice(_OPERATION_COUNTS))))
        if problem not in seen:
            seen.add(problem)
            yield problem


def _generate_table(split: str) -> pd.DataFrame:
    problems = _iterate_problems()
    splits = {name: list(islice(problems, row_count)) for name, row_count in _ROW_COUNTS.items()}
    rows = [(problem.format_question(), str(problem.compute_answer())) for problem in splits[split]]
    return pd.DataFrame(rows, columns=["question", "answer"])


def _write_demonstration(problem: _Problem, errors: dict[tuple[int, str], _StepError], rng: random.Random) -> str:
    value, tokens = problem.start, []
    for operation in problem.operations:
        error = errors[value, operation]
        is_correct = rng.random() >= error.rate
        value = (_apply_operation(value, operation) + (0 if is_correct else error.offset)) % _MODULUS
        tokens += [operation, str(value)]
        while rng.random() < _FILLER_RATES[is_correct]:
            tokens.append(_FILLER)
    return " ".join([*tokens, _format_answer(value)])


def _apply_operation(value: int, operation: str) -> int:
    operand = int(operation[1:])
    return (value + operand if operation[0] == "+" else value * operand) % _MODULUS


def _format_answer(value: int) -> str:
    return f"\\boxed{{{value}}}"
