"""The reward function of a run that has no rewards. TRL's trainer requires at least one function."""

from collections.abc import Sequence
from typing import Any


def no_reward(completions: Sequence[Any], **kwargs: Any) -> list[None]:
    return [None] * len(completions)
