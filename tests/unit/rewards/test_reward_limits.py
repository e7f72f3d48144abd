"""Timeouts, retries and signals around reward functions, and groups that have no accuracy."""

import asyncio
import os
import signal
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from transformers import TrainerCallback

from grpo_ext.rewards.calls import RewardError, wrap_reward_function
from grpo_ext.rewards.limits import CallLimits
from grpo_ext.validation import TrainingStoppedError
from helpers.tiny import make_trainer, mixed_reward, run_trainer


class ImmediateRetries(CallLimits):
    def get_retry_delay(self, error, attempt):
        return super().get_retry_delay(error, attempt) and 0.01


def call_reward(function, is_async, logged=None, **limits):
    async def async_function(**kwargs):
        return await asyncio.to_thread(function, **kwargs)

    arguments = {"prompts": ["a", "b"], "completions": ["c", "d"], "data_row": [1, 2]}
    wrapper = wrap_reward_function(async_function if is_async else function, "scorer", ImmediateRetries(**limits))
    result = wrapper(**arguments, log_extra=lambda name, values: logged.extend(values))
    return asyncio.run(result) if is_async else result


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("statuses", "error", "request_count"),
    [([429, 503, 200], None, 3), ([429] * 9, "429.*reward_retries=2", 3), ([404] * 9, "404.*data row 1", 2)],
)
def test_only_a_transient_http_error_is_retried(statuses, error, request_count, is_async):
    remaining, logged = list(statuses), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(remaining.pop(0))
            self.end_headers()

    def reward(completions, log_extra, **kwargs):
        log_extra("column", completions)
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{server.server_port}")
        return [1] * len(completions)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        if error is None:
            assert call_reward(reward, is_async, logged, retries=2) == [1.0, 1.0]
            assert logged == ["c", "d"]
        else:
            with pytest.raises(RewardError, match=error):
                call_reward(reward, is_async, logged, retries=2)
        server.shutdown()
    assert len(statuses) - len(remaining) == request_count


def test_a_call_that_hangs_times_out_and_is_retried():
    attempts = []

    def reward(**kwargs):
        attempts.append(threading.current_thread())
        while True:
            try:
                threading.Event().wait()
            except Exception:
                continue

    async def async_reward(**kwargs):
        await asyncio.Event().wait()

    with pytest.raises(RewardError, match=r"within 0\.1 s.*reward_timeout"):
        call_reward(reward, False, timeout=0.1, retries=1)
    assert attempts == [threading.main_thread()] * 2
    with pytest.raises(RewardError, match="reward_timeout"):
        asyncio.run(wrap_reward_function(async_reward, "scorer", CallLimits(0.1, 0))(completions=["a"]))


def test_a_bare_except_does_not_turn_a_timeout_into_zeros():
    def reward(completions, **kwargs):
        try:
            time.sleep(5)
        except BaseException:
            return [0.0] * len(completions)

    with pytest.raises(RewardError, match="reward_timeout"):
        call_reward(reward, False, timeout=0.1, retries=0)


def test_a_coroutine_that_blocks_its_event_loop_times_out_and_is_retried():
    delays = [5, 0]

    async def reward(**kwargs):
        time.sleep(delays.pop(0))
        return [float(not delays)]

    start_time = time.monotonic()
    assert asyncio.run(wrap_reward_function(reward, "scorer", ImmediateRetries(0.2, 1))(completions=["a"])) == [1.0]
    assert not delays
    assert time.monotonic() - start_time < 5


@pytest.mark.parametrize("is_async", [False, True])
def test_sigterm_aborts_a_hung_reward_and_saves_the_completed_step(is_async, model_path, tmp_path):
    def get_delay(trainer_state):
        if trainer_state.global_step == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return 60 * trainer_state.global_step

    def reward(trainer_state, **kwargs):
        time.sleep(get_delay(trainer_state))
        return mixed_reward(**kwargs)

    async def async_reward(trainer_state, **kwargs):
        await asyncio.sleep(get_delay(trainer_state))
        return mixed_reward(**kwargs)

    start_time = time.monotonic()
    with pytest.raises(SystemExit):
        run_trainer("dr_grpo", model_path(), tmp_path, async_reward if is_async else reward, max_steps=3)
    assert time.monotonic() - start_time < 50
    assert (tmp_path / "checkpoint-1" / "trainer_state.json").exists()


@pytest.mark.parametrize("algo", ["dapo", "prime"])
def test_a_group_without_accuracy_is_filtered_on_its_own_reward(algo, model_path, tmp_path):
    def accuracy_reward(answer, **kwargs):
        return [None if int(reference) % 2 else float(row % 2) for row, reference in enumerate(answer)]

    def other_task_reward(answer, **kwargs):
        return [
            float(row % 2 and reference != "1") if int(reference) % 2 else None for row, reference in enumerate(answer)
        ]

    trainer, selected = make_trainer(algo, model_path(), tmp_path, [accuracy_reward, other_task_reward]), []
    advantages = trainer.advantages
    trainer.advantages = lambda rollout: selected.append(rollout) or advantages(rollout)
    trainer.train()
    expected_prompts = trainer.train_dataset[[0, 2, 3, 4]]["prompt"]
    assert selected[0].prompt_ids == trainer.prompt_tokenizer.tokenize_prompts(expected_prompts)
    assert trainer.gradients[0].isfinite().all()


@pytest.mark.parametrize(("name", "value"), [("temperature", 0.05), ("max_completion_length", 4), ("beta", 0.1)])
def test_a_callback_cannot_change_a_setting_that_is_fixed_during_training(name, value, model_path, tmp_path):
    class Schedule(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            setattr(args, name, value)

    with pytest.raises(TrainingStoppedError, match=f"args.{name}.* changed"):
        run_trainer("dr_grpo", model_path(), tmp_path, trainer_arguments={"callbacks": [Schedule()]}, max_steps=2)
