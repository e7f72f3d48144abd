"""The sampler protocol, with its settings and its output type."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from grpo_ext.envs.episode import Episode
from grpo_ext.rollout.stop_strings import StopStringMatcher


@dataclass(frozen=True)
class Sampling:
    num_generations: int
    max_tokens: int
    stop_ids: Sequence[int]
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float | None = None
    stop_matcher: StopStringMatcher | None = None

    def has_stopped(self, ids: list[int]) -> bool:
        """Return whether the turn `ids` ends with a stop token or a stop string, and so is not truncated."""
        matcher = self.stop_matcher
        return ids[-1] in self.stop_ids or (matcher is not None and matcher.has_match(ids[-matcher.window_size :]))

    def to_dict(self) -> dict[str, Any]:
        """Return the settings to record. Digests depend on them, so `stop_strings` is present only if it is set."""
        settings = {name: value for name, value in vars(self).items() if name != "stop_matcher"}
        return settings | ({"stop_strings": self.stop_matcher.strings} if self.stop_matcher else {})


@dataclass(frozen=True)
class Completion:
    """The tokens that the model sampled. For an episode they are those of all its turns, without the environment's."""

    ids: list[int]  # including the stop token
    logps: list[float]  # after temperature, before top-k, top-p and min-p, as in the trainer
    truncated: bool
    episode: Episode | None = None


@dataclass(frozen=True)
class TurnRequest:
    """A request for one message of the model. Its random numbers depend only on `seed`, its row and its turn."""

    episode: int  # its index in the session: the group times `num_generations`, plus the row
    seed: int  # of the group
    context: list[int]  # a later turn's context extends the earlier one and its sampled tokens
    max_tokens: int
    turn: int = 0
    sampled_count: int = 0  # the model's tokens in the earlier turns


class SamplingSession(Protocol):
    """Samples turns that arrive at any time. An episode has at most one turn in progress."""

    submit_interval: int  # the calls to `decode_step` over which new turns should be collected

    def submit_turns(self, requests: Sequence[TurnRequest]) -> None: ...

    def decode_step(self) -> list[tuple[int, Completion]]:
        """Make some progress on the submitted turns, and return those that have ended, each with its episode."""

    def release_episode(self, episode: int) -> None:
        """Free what is kept for the next turn of `episode`, which has ended."""


class SessionSource(Protocol):
    def open_session(
        self, prompt_lengths: Sequence[int], sampling: Sampling, environment_tokens: int
    ) -> AbstractContextManager[SamplingSession]:
        """Return a session for a group of each prompt, to whose episodes an environment adds `environment_tokens`."""


class Sampler(SessionSource, Protocol):
    # This many consecutive ranks share one engine. All get the same prompts, and the first returns the completions.
    process_count: int

    def current_weights(self) -> AbstractContextManager[None]:
        """Return a context that loads the policy's current weights. Call `sample` inside it, and update outside it."""

    def sample(self, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Sampling) -> list[list[Completion]]:
        """Return one group for each of `prompts`. A group's random numbers depend only on its entry of `seeds`."""

    def close(self) -> None:
        """Release the resources that garbage collection would not."""


def generate_prompt_seeds(seed: int | Sequence[int], prompt_count: int) -> list[int]:
    return np.random.SeedSequence(seed).generate_state(prompt_count, np.uint64).tolist()
