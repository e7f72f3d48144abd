"""Training and sampling on a real vLLM engine: `pytest -m vllm`. docs/scaling.md describes the environment.

Each engine runs in a child process, because vLLM's process groups and patches would outlive a test in this one.
"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from http.client import HTTPConnection
from importlib.util import find_spec
from itertools import chain
from operator import eq
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM
from vllm_jobs import PROMPT_IDS, STEP_COUNT, STOP_STRINGS

from helpers.processes import ENVIRONMENT, find_free_port, wait_for_process
from helpers.sampling import compute_reference_logps
from helpers.tiny import STOP_IDS, build_model, build_tokenizer, read_jsonl

pytestmark = [pytest.mark.vllm, pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed")]

JOB_SCRIPT = Path(__file__).with_name("vllm_jobs.py")
SERVER_START_TIMEOUT = 600  # seconds
GAP_TOLERANCES = {False: 0.01, True: 0.1}  # of the mean absolute log-prob difference, by the value of `bf16`
TRAINING_JOBS = {  # the process count and the settings
    "gpg": (1, {}),
    "ppo": (1, {"algo": "ppo"}),
    "bf16": (1, {"bf16": True}),
    "merged_lora": (1, {"lora": True}),
    "tensor_parallel_fsdp": (2, {"vllm_tensor_parallel_size": 2, "distributed": "fsdp"}),
    "zero3": (2, {"distributed": "zero3"}),
    "server_lora": (1, {"vllm_mode": "server", "lora": True}),
    "server_lora_2_processes": (2, {"vllm_mode": "server", "lora": True}),
}


def build_environment(process_count):
    """Return the variables for `process_count` child processes: loopback addresses only, and no usage statistics."""
    environment = os.environ | ENVIRONMENT
    environment |= {"VLLM_HOST_IP": "127.0.0.1", "MASTER_ADDR": "127.0.0.1", "NCCL_SOCKET_IFNAME": "lo"}
    environment |= {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NCCL_IB_DISABLE": "1"}
    if not torch.cuda.is_available():
        cpu_settings = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        return environment | cpu_settings | {"TORCH_COMPILE_DISABLE": "1"}
    if torch.cuda.device_count() < process_count:
        pytest.skip(f"{process_count} processes need {process_count} GPUs")
    devices = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(process_count)))
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(devices.split(",")[:process_count])
    return environment | {"DS_ACCELERATOR": "cuda"}


def run_job(job, model_directory, output_directory, process_count=1, **settings):
    """Run `job` of `vllm_jobs.py`, and return its results."""
    command = [sys.executable]
    if process_count > 1:
        command += ["-m", "torch.distributed.run", f"--nproc_per_node={process_count}"]
        command += ["--master_addr=127.0.0.1", f"--master_port={find_free_port()}"]
    command += [JOB_SCRIPT, job, model_directory, output_directory, json.dumps(settings)]
    environment = build_environment(process_count)
    process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    status, output = wait_for_process(process)
    assert status == 0, output[-8000:]
    return json.loads((output_directory / "results.json").read_text())


def is_server_healthy(port):
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """Save a tiny Llama with a head size that vLLM's attention kernels support, and return its directory.

    Its LM head is not tied, because vLLM's CPU build does not reload a tied head.
    """
    directory = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 64}
    build_model(**sizes, tie_word_embeddings=False).save_pretrained(directory)
    build_tokenizer().save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def server_url(model_directory, tmp_path_factory):
    """Start a vLLM server on loopback that accepts LoRA adapters, and return its URL."""
    port, log_path = find_free_port(), tmp_path_factory.mktemp("server") / "server.log"
    # `vllm serve` fails on the CPU build, because it looks up the version of a distribution named vllm.
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", f"--model={model_directory}"]
    command += ["--host=127.0.0.1", f"--port={port}", "--dtype=float32", "--gpu-memory-utilization=0.2"]
    command += ["--enable-lora", "--max-lora-rank=16", "--max-loras=2"]
    environment = build_environment(1) | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with log_path.open("wb") as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT, process_group=0)
    try:
        deadline = time.monotonic() + SERVER_START_TIMEOUT
        while not is_server_healthy(port):
            assert server.poll() is None and time.monotonic() < deadline, log_path.read_text()[-8000:]
            time.sleep(1)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # the engine's workers


@pytest.fixture(scope="module", params=TRAINING_JOBS)
def training_results(request, model_directory, tmp_path_factory):
    """Run one of `TRAINING_JOBS`, and return its results with its settings and its steps' metrics."""
    process_count, settings = TRAINING_JOBS[request.param]
    if settings.get("distributed") == "zero3" and find_spec("deepspeed") is None:
        pytest.skip("DeepSpeed is not installed")
    if settings.get("vllm_mode") == "server":
        settings = settings | {"vllm_server_base_url": request.getfixturevalue("server_url")}
    output_directory = tmp_path_factory.mktemp(request.param)
    results = run_job("training", model_directory, output_directory, process_count, **settings)
    return results | {"settings": settings, "metrics": read_jsonl(output_directory / "run" / "metrics.jsonl")}


@pytest.fixture(scope="module")
def engine_results(model_directory, tmp_path_factory):
    return run_job("engine", model_directory, tmp_path_factory.mktemp("engine"))


def compute_equal_fraction(groups, other_groups):
    matches = list(map(eq, chain(*groups), chain(*other_groups)))
    return sum(matches) / len(matches)


def test_logps_match_the_trainer_after_each_weight_sync(training_results):
    lines = training_results["metrics"]
    gaps = [line["sampling/gap_after_sync"] for line in lines]
    assert len(gaps) == STEP_COUNT
    assert all(line["grad_norm"] > 0 for line in lines), "a step did not change the weights"
    assert max(gaps) < GAP_TOLERANCES[training_results["settings"].get("bf16", False)], gaps


def test_completions_in_a_group_differ(training_results):
    assert [len(group) for group in training_results["first"]] == [4] * len(PROMPT_IDS)
    assert all(len(set(map(tuple, group))) > 1 for group in training_results["first"])


def test_a_repeated_prompt_gets_a_different_group(training_results):
    assert PROMPT_IDS[0] == PROMPT_IDS[1]
    assert training_results["first"][0] != training_results["first"][1]


def test_the_same_seed_repeats_completions(training_results):
    """Batch sizes and cached prefixes vary between calls, so rounding can still change some completions."""
    assert compute_equal_fraction(training_results["first"], training_results["same_seed"]) > 1 / 2


def test_another_seed_changes_completions(training_results):
    assert compute_equal_fraction(training_results["first"], training_results["other_seed"]) < 1 / 4


def test_a_completion_ends_at_its_first_stop_string(training_results):
    tokenizer, rows = build_tokenizer(), list(chain(*training_results["with_stop_strings"]))
    assert not any(string in tokenizer.decode(ids[:-1]) for ids in rows for string in STOP_STRINGS)
    assert any(tokenizer.decode(ids).endswith(tuple(STOP_STRINGS)) for ids in rows)


def test_stale_engine_weights_stop_the_run(training_results):
    assert "max_logprob_gap" in (training_results["stale_error"] or "")


@pytest.mark.parametrize("mode", ["colocate", "server"])
def test_logps_match_the_trainer_on_every_turn(mode, request, model_directory, tmp_path):
    settings = {"vllm_mode": mode}
    if mode == "server":
        settings |= {"lora": True, "vllm_server_base_url": request.getfixturevalue("server_url")}
    lines = run_job("episodes", model_directory, tmp_path, **settings)
    assert len(lines) == STEP_COUNT and lines[0]["episodes/turns"] > 1.5
    assert max(line["sampling/sampling_logp_difference/mean"] for line in lines) < GAP_TOLERANCES[False]


def test_engine_sampler_logps_match_the_forward_pass(engine_results, model_directory):
    model = AutoModelForCausalLM.from_pretrained(model_directory)
    for prompt, group in zip(PROMPT_IDS, engine_results["groups"], strict=True):
        for completion in group:
            expected = compute_reference_logps(model, prompt, completion["ids"])
            torch.testing.assert_close(torch.tensor(completion["logps"]), expected, atol=0.02, rtol=0)
            assert completion["truncated"] == (completion["ids"][-1] not in STOP_IDS)
    assert {completion["truncated"] for completion in chain(*engine_results["groups"])} == {False, True}


def test_a_completion_beyond_the_context_length_is_reported(engine_results):
    assert "vllm_max_model_length" in (engine_results["context_error"] or "")
