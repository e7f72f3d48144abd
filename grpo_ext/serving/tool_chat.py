"""Chat messages for a run with tools. Each is an episode of training's runner."""

import random
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, wait
from dataclasses import replace
from functools import partial
from html import escape
from queue import SimpleQueue
from threading import Event
from typing import Any

import gradio as gr

from grpo_ext.envs.episode import Episode, FinishReason
from grpo_ext.inference.pretrained_policy import PretrainedPolicy
from grpo_ext.rollout import LocalSampler, Sampling
from grpo_ext.rollout.environment_loader import LoadedEnvironment
from grpo_ext.rollout.episodes import EnvironmentRunner
from grpo_ext.rollout.stop_strings import make_stop_string_matcher
from grpo_ext.serving.app import ChatConfig, Messages
from grpo_ext.validation import InputError

_POLL_INTERVAL = 0.5  # seconds; the page can cancel a response only when it yields


class ToolChat:
    """The server's threads call `stream_message`. The main thread runs their episodes, as `env.threads=false` needs."""

    def __init__(self, environment: LoadedEnvironment, policy: PretrainedPolicy) -> None:
        self._dtype, self._is_cancelled = policy.dtype, Event()
        self._requests = SimpleQueue[tuple[Callable[[], Episode], Event, Future[Episode]]]()
        self._runner = EnvironmentRunner(
            environment.pool,
            policy.tokenizer,
            policy.stop_ids,
            policy.context_length,
            policy.args,
            self._check_cancelled,
        )

    def stream_message(
        self,
        model: Any,
        tokenizer: Any,
        chat_config: ChatConfig,
        messages: Messages,
        temperature: float,
        max_tokens: int,
    ) -> Iterator[dict[str, str]]:
        """Yield a placeholder until the episode ends, and then its last message, with the earlier ones as `steps`."""
        prompt = [{key: message[key] for key in ("role", "content")} for message in messages]
        matcher = make_stop_string_matcher(chat_config.stop_strings, tokenizer)
        sampling = Sampling(
            1, max_tokens, chat_config.stop_ids, float(temperature), stop_matcher=matcher, **chat_config.filters
        )
        is_cancelled, future = Event(), Future[Episode]()
        self._requests.put((partial(self._run_episode, model, prompt, sampling), is_cancelled, future))
        try:
            while not future.done():
                yield {"role": "assistant", "content": "", "note": "…"}
                wait([future], _POLL_INTERVAL)
            yield _format_episode(future.result())
        except InputError as error:
            raise gr.Error(escape(str(error)), print_exception=False) from error
        finally:
            is_cancelled.set()

    def serve_request(self) -> None:
        """Wait for one request, and run its episode."""
        run_episode, self._is_cancelled, future = self._requests.get()
        try:
            future.set_result(run_episode())
        except Exception as error:  # the server's thread raises it
            future.set_exception(error)

    def _run_episode(self, model: Any, prompt: Messages, sampling: Sampling) -> Episode:
        examples, seeds = [{"prompt": prompt, "data_row": 1}], [random.getrandbits(63)]
        [[completion]] = self._runner.run_episodes(LocalSampler(model, self._dtype), examples, seeds, sampling)
        assert completion.episode is not None
        return completion.episode

    def _check_cancelled(self) -> None:
        if self._is_cancelled.is_set():
            raise CancelledError


def _format_episode(episode: Episode) -> dict[str, str]:
    has_answer = "tool_calls" not in episode.messages[-1]
    steps = replace(episode, messages=episode.messages[:-1] if has_answer else episode.messages).format_transcript()
    return {
        "role": "assistant",
        "steps": steps and f"{steps}\n\n",
        "content": episode.messages[-1]["content"] if has_answer else "",
        "note": "" if episode.finish_reason == FinishReason.DONE else f"\n[truncated: {episode.finish_reason}]",
    }
