"""A generator of one-step word problems, so that a first run needs no dataset."""

import operator
import random
from collections.abc import Iterator

import pandas as pd

_PERSON_NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Femi", "Gita", "Hugo", "Ines", "Jon", "Kai", "Lena")
_ITEM_NAMES = ("apples", "books", "coins", "pencils", "shells", "stamps", "marbles", "cards", "eggs", "stickers")
_QUESTION_TEMPLATES = {
    operator.add: (
        "{name} has {a} {things} and gets {b} more. How many {things} does {name} have now?",
        "There are {a} {things} in one box and {b} in another. How many {things} are there in total?",
    ),
    operator.sub: (
        "{name} has {a} {things} and gives away {b}. How many {things} does {name} have left?",
        "A box holds {a} {things}. {name} takes out {b}. How many {things} are left in the box?",
    ),
    operator.mul: (
        "{name} has {a} bags with {b} {things} in each. How many {things} does {name} have in total?",
        "There are {a} boxes, and each holds {b} {things}. How many {things} are there in total?",
    ),
    operator.floordiv: (
        "{name} shares {a} {things} equally among {b} friends. How many {things} does each friend get?",
        "{a} {things} are split equally into {b} boxes. How many {things} are in each box?",
    ),
}
_TEST_FRACTION = 0.2
_ROW_COUNTS = {"train": 4000, "test": 500}


def arithmetic() -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training and held-out problems, which are the same on every call.

    The split is by calculation, so no held-out calculation appears in training with other wording or swapped operands.
    """
    rng = random.Random(0)
    pools: dict[str, dict] = {"train": {}, "test": {}}
    for operation in _QUESTION_TEMPLATES:
        operands = list(_iterate_operands(operation))
        rng.shuffle(operands)
        test_count = round(len(operands) * _TEST_FRACTION)
        pools["test"][operation], pools["train"][operation] = operands[:test_count], operands[test_count:]
    train, test = (_generate_word_problems(pools[split], _ROW_COUNTS[split], rng) for split in ("train", "test"))
    return train, test


def _iterate_operands(operation: object) -> Iterator[tuple[int, int]]:
    """Yield each distinct pair of operands for which `operation` gives a positive integer."""
    limit = 30 if operation in (operator.add, operator.sub) else 12
    for a in range(2, limit + 1):
        for b in range(2, limit + 1):
            if operation is operator.floordiv:
                yield a * b, b
            elif a > b or (a == b and operation is not operator.sub):
                yield a, b


def _generate_word_problems(pool: dict, row_count: int, rng: random.Random) -> pd.DataFrame:
    problems: dict[str, str] = {}
    while len(problems) < row_count:
        operation = rng.choice(list(pool))
        a, b = rng.choice(pool[operation])
        if operation in (operator.add, operator.mul) and rng.random() < 0.5:
            a, b = b, a
        template = rng.choice(_QUESTION_TEMPLATES[operation])
        question = template.format(name=rng.choice(_PERSON_NAMES), things=rng.choice(_ITEM_NAMES), a=a, b=b)
        problems[question] = str(operation(a, b))
    return pd.DataFrame({"question": list(problems), "answer": list(problems.values())})
