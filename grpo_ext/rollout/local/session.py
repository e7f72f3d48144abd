"""The local sampler's two sessions: on the paged KV cache, and through `generate` for any other architecture."""

import math
from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor
from transformers import PreTrainedModel

from grpo_ext.rollout.interface import Completion, Sampling, TurnRequest
from grpo_ext.rollout.local.memory import SamplerLimits
from grpo_ext.rollout.local.model_runner import ModelRunner
from grpo_ext.rollout.local.padded import decode_padded
from grpo_ext.rollout.local.prefill import extend_cache, prefill_cache
from grpo_ext.rollout.local.scheduler import Row, Scheduler
from grpo_ext.rollout.local.token_sampler import TokenSampler, draw_uniforms
from grpo_ext.validation import DivergenceError

_RESUME_INTERVAL = 8  # decode steps; resuming episodes takes a forward pass of its own, which they should share


class _Session:
    submit_interval = 1

    def __init__(self, sampling: Sampling) -> None:
        self._sampling, self._uniforms = sampling, dict[int, Tensor]()

    def _get_uniforms(self, request: TurnRequest) -> Tensor:
        """Return the random numbers of the episode's model tokens, from its first to the limit of this turn."""
        group, row = divmod(request.episode, self._sampling.num_generations)
        if group not in self._uniforms:
            self._uniforms[group] = draw_uniforms(request.seed, self._sampling)
        return self._uniforms[group][row, : request.sampled_count + request.max_tokens]

    def _build_completion(self, ids: list[int], logps: list[float]) -> Completion:
        if math.isnan(sum(logps)):
            raise DivergenceError
        return Completion(ids, logps, truncated=not self._sampling.has_stopped(ids))


class PagedSession(_Session):
    """An episode keeps its pages between turns, unless a running row needs them."""

    def __init__(self, runner: ModelRunner, sampling: Sampling, limits: SamplerLimits) -> None:
        super().__init__(sampling)
        self._runner, self._limits, self._token_sampler = runner, limits, TokenSampler(sampling)
        self._scheduler = Scheduler(
            sampling, limits.page_count, limits.max_rows, limits.sync_interval, limits.prefill_tokens, limits.slot_count
        )
        self.submit_interval = math.ceil(_RESUME_INTERVAL / limits.sync_interval)
        self._rows: dict[int, Row] = {}  # by episode
        self._requests: dict[Row, TurnRequest] = {}

    def submit_turns(self, requests: Sequence[TurnRequest]) -> None:
        new_requests = [request for request in requests if request.episode not in self._rows]
        for request in reversed([request for request in requests if request.episode in self._rows]):
            self._requests[row := self._rows[request.episode]] = request
            self._scheduler.resume_row(row, request.context, self._get_uniforms(request).numpy())
        group_size = self._sampling.num_generations
        new_requests.sort(key=lambda request: -len(request.context))
        for (_, prompt), members in groupby(
            new_requests, lambda request: (request.episode // group_size, request.context)
        ):
            group = list(members)
            rows = self._scheduler.add_request(prompt, [self._get_uniforms(request).numpy() for request in group])
            for request, row in zip(group, rows, strict=True):
                self._rows[request.episode], self._requests[row] = row, request

    def decode_step(self) -> list[tuple[int, Completion]]:
        scheduler, runner, limits = self._scheduler, self._runner, self._limits
        prefixes = scheduler.schedule_rows()
        runner.cache.initialize_pages(scheduler.allocator.high_water_mark)
        prefill_cache(runner.model, runner.cache, runner.states, prefixes, limits.prefill_tokens)
        runner.states.copy_slots(scheduler.state_copies)
        extend_cache(runner.model, runner.cache, runner.states, scheduler.running, limits.prefill_tokens)
        tokens = runner(scheduler.running, scheduler.count_steps(), limits.sync_interval, self._token_sampler)
        turns = []
        for row in scheduler.record_tokens(*tokens):
            request = self._requests.pop(row)
            start = request.sampled_count
            turns.append((request.episode, self._build_completion(row.ids[start:], row.logps[start:])))
        return turns

    def release_episode(self, episode: int) -> None:
        if episode in self._rows:
            self._scheduler.release_row(self._rows.pop(episode))


class PaddedSession(_Session):
    """Each step samples all submitted turns to their end, from their full contexts."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype, sampling: Sampling, memory_bytes: float) -> None:
        super().__init__(sampling)
        self._model, self._dtype, self._memory_bytes = model, dtype, memory_bytes
        self._requests: list[TurnRequest] = []

    def submit_turns(self, requests: Sequence[TurnRequest]) -> None:
        self._requests += requests

    def decode_step(self) -> list[tuple[int, Completion]]:
        requests, self._requests = (
            sorted(self._requests, key=lambda request: (-len(request.context), request.context)),
            [],
        )
        rows = [(request.context, self._get_uniforms(request)[request.sampled_count :]) for request in requests]
        outputs = decode_padded(self._model, self._dtype, rows, self._sampling, self._memory_bytes)
        return [
            (request.episode, self._build_completion(*output))
            for request, output in zip(requests, outputs, strict=True)
        ]

    def release_episode(self, episode: int) -> None:
        """Do nothing, since no state is kept between turns."""
