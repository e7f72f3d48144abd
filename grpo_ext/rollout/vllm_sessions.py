"""Sampling sessions on a vLLM engine and on a vLLM server. Its prefix cache keeps an episode's earlier turns."""

import math
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any
from uuid import uuid4

from grpo_ext.rollout.interface import Completion, Sampling, TurnRequest
from grpo_ext.validation import DivergenceError, InputError

_MAX_CONCURRENT_REQUESTS = 256
_MAX_SERVER_STOP_STRINGS = 4  # a server rejects more by default; `_build_completion` applies the others
_POLL_INTERVAL = 0.02  # seconds


class EngineSession:
    """Steps `engine`, an `LLMEngine`, which batches the requests. `options` are arguments of its `add_request`."""

    submit_interval = 1

    def __init__(self, engine: Any, sampling: Sampling, **options: Any) -> None:
        self._engine, self._sampling, self._options = engine, sampling, options
        self._requests: dict[str, TurnRequest] = {}

    def submit_turns(self, requests: Sequence[TurnRequest]) -> None:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        for request in requests:
            settings = _build_sampling_params(self._sampling, request, row_count=1)
            parameters = SamplingParams(
                **settings, detokenize="stop" in settings, output_kind=RequestOutputKind.FINAL_ONLY
            )
            request_id = uuid4().hex
            self._engine.add_request(request_id, {"prompt_token_ids": request.context}, parameters, **self._options)
            self._requests[request_id] = request

    def decode_step(self) -> list[tuple[int, Completion]]:
        turns = []
        for output in self._engine.step():
            if output.finished:
                request, [row] = self._requests.pop(output.request_id), output.outputs
                logps = [top_logps[token].logprob for token, top_logps in zip(row.token_ids, row.logprobs, strict=True)]
                turns.append((request.episode, _build_completion(list(row.token_ids), logps, request, self._sampling)))
        return turns

    def release_episode(self, episode: int) -> None:
        """Do nothing, since the engine manages its own cache."""

    def close(self) -> None:
        if self._requests:
            self._engine.abort_request(list(self._requests))


class ServerSession:
    """Sends concurrent requests through `client`, a TRL `VLLMClient`. The first turns of a group share one request."""

    submit_interval = 1

    def __init__(self, client: Any, sampling: Sampling) -> None:
        self._client, self._sampling = client, sampling
        self._executor = ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS)
        self._pending: set[Future[list[tuple[int, Completion]]]] = set()

    def submit_turns(self, requests: Sequence[TurnRequest]) -> None:
        batches: list[list[TurnRequest]] = []
        for request in requests:
            if batches and self._is_next_row(batches[-1][-1], request):
                batches[-1].append(request)
            else:
                batches.append([request])
        self._pending |= {self._executor.submit(self._request_turns, batch) for batch in batches}

    def decode_step(self) -> list[tuple[int, Completion]]:
        finished, self._pending = wait(self._pending, _POLL_INTERVAL, FIRST_COMPLETED)
        return [turn for future in finished for turn in future.result()]

    def release_episode(self, episode: int) -> None:
        """Do nothing, since the server manages its own cache."""

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _is_next_row(self, previous: TurnRequest, request: TurnRequest) -> bool:
        is_adjacent = request.episode == previous.episode + 1 and request.episode % self._sampling.num_generations > 0
        return is_adjacent and request.turn == previous.turn == 0 and request.context == previous.context

    def _request_turns(self, requests: list[TurnRequest]) -> list[tuple[int, Completion]]:
        settings = _build_sampling_params(self._sampling, requests[0], len(requests))
        if "stop" in settings:
            settings["stop"] = settings["stop"][:_MAX_SERVER_STOP_STRINGS]
        response = self._client.generate([requests[0].context], n=len(requests), generation_kwargs=settings)
        return [
            (request.episode, _build_completion(ids, [top_logps[0] for top_logps in logps], request, self._sampling))
            for request, ids, logps in zip(requests, response["completion_ids"], response["logprobs"], strict=True)
        ]


def _build_sampling_params(sampling: Sampling, request: TurnRequest, row_count: int) -> dict[str, Any]:
    """Return the settings for `request` and the rows after it, whose seeds vLLM counts up from the first one's."""
    offset = request.turn * sampling.num_generations + request.episode % sampling.num_generations
    settings = {
        "n": row_count,
        "seed": (request.seed >> 2) + offset,  # it must fit an int64
        "max_tokens": request.max_tokens,
        "stop_token_ids": list(sampling.stop_ids),
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p or 0.0,
        "logprobs": 0,
    }
    if sampling.stop_matcher is None:
        return settings
    text_settings = {"skip_special_tokens": False, "spaces_between_special_tokens": False}  # as the matcher decodes
    return settings | {"stop": sampling.stop_matcher.strings} | text_settings


def _build_completion(ids: list[int], logps: list[Any], request: TurnRequest, sampling: Sampling) -> Completion:
    if any(logp is None or math.isnan(logp) for logp in logps):
        raise DivergenceError
    if sampling.stop_matcher is not None:
        end = sampling.stop_matcher.find_end(ids)
        ids, logps = ids[:end], logps[:end]
    truncated = not sampling.has_stopped(ids)
    if truncated and len(ids) < request.max_tokens:
        raise InputError(
            f"vLLM ended a completion after {len(ids)} of {request.max_tokens} tokens, with no stop token. Its "
            "context is too short: raise vllm_max_model_length, or the server's --max-model-len."
        )
    return Completion(ids, logps, truncated)
