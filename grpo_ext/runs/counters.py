"""The counters that a run keeps between steps."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class RunCounters:
    """Every field is saved with each checkpoint, restored on resume, and rolled back when a step fails.

    A field's name is its key in trainer_state.json, so renaming one needs a migration. A checkpoint that lacks a field
    gives it its default.
    """

    prompts: int = 0  # consumed so far; it is the position in the order of the training prompts
    generated_tokens: int = 0  # in all consumed rounds; `max_generated_tokens` limits it
    last_rounds: int = 1  # how many rounds the last step consumed, and so how many the next one prefetches
    steps_without_signal: int = 0  # consecutive; `max_steps_without_signal` limits it
    last_reward: float | None = None  # of the last scored row, to tell whether rewards vary between steps
    retired_prompts: dict[str, list[str]] = field(default_factory=dict)  # by source, the digests of its retired rows
    skipped_prompts: dict[str, int] = field(default_factory=dict)  # by source, the retired entries of its order so far

    def get_remaining_tokens(self, max_generated_tokens: int | None) -> float:
        return (max_generated_tokens or math.inf) - self.generated_tokens

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(asdict(RunCounters()) | state)
