"""Tests of the model presets, and of the checks that reject a model before its weights load."""

import os
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from shapes import MODEL_SHAPES

from grpo_ext.config.groups import list_config_groups
from grpo_ext.launch.estimates import estimate_resources, find_resource_errors
from helpers.jobs import prepare_gpu_job
from helpers.tiny import build_model

# From the models' cards, to three significant figures.
PARAMETER_COUNTS = {"qwen0.5b": 0.494e9, "qwen1.5b": 1.54e9, "qwen3b": 3.09e9, "llama3b": 3.21e9, "qwen7b": 7.62e9}
# Of the published checkpoints as transformers loads them, with any vision tower.
EXACT_PARAMETER_COUNTS = {
    "qwen3_0.6b": 596_049_920,
    "qwen3_1.7b": 1_720_574_976,
    "qwen3_4b": 4_022_468_096,
    "qwen3_8b": 8_190_735_360,
    "qwen3.5_0.8b": 852_985_920,
    "qwen3.5_2b": 2_213_241_664,
    "qwen3.5_4b": 4_539_265_536,
}
CUDA_CONTEXT_BYTES = 1e9


def get_min_bytes_per_parameter(preset, overrides):
    """Return a lower bound on the device memory for each base parameter, summed over all GPUs."""
    if "peft=lora" in overrides:
        return 2  # one frozen bf16 copy
    has_memory_settings = preset in ("qwen3b", "llama3b")  # 8-bit AdamW, and an offloaded reference model
    weight, gradient, moments = 4, 4, 2 if has_memory_settings else 8
    if "algo=prime" in overrides:  # it also trains a reward model, but holds one model's gradients at a time
        reference = 0 if has_memory_settings else weight
        return 2 * (weight + moments) + gradient + reference
    return weight + moments + gradient


@pytest.mark.parametrize("use_vllm", [False, True])
@pytest.mark.parametrize(
    ("preset", "overrides", "gpu_count", "capacity_gb"),
    [  # the table in docs/scaling.md
        ("qwen0.5b", "algo=prime", 1, 24),
        ("qwen1.5b", "algo=grpo", 1, 48),
        ("qwen1.5b", "algo=prime", 1, 80),
        ("qwen1.5b", "algo=prime peft=lora", 1, 24),
        *[(preset, "algo=grpo", 1, 48) for preset in ("qwen3b", "llama3b")],
        *[(preset, "algo=prime", 1, 80) for preset in ("qwen3b", "llama3b")],
        *[(preset, "algo=prime peft=lora", 1, 24) for preset in ("qwen3b", "llama3b")],
        ("qwen7b", "algo=grpo distributed=fsdp", 4, 80),
        ("qwen7b", "algo=prime distributed=fsdp", 8, 80),
        ("qwen7b", "algo=prime peft=lora", 1, 48),
    ],
)
def test_preset_estimate_is_between_its_lower_bound_and_its_documented_hardware(
    preset, overrides, gpu_count, capacity_gb, use_vllm, tiny_job, tmp_path
):
    job = prepare_gpu_job(preset, overrides, tiny_job, tmp_path, gpu_count, use_vllm)
    estimate = estimate_resources(job, capacity=capacity_gb * 1e9)
    assert 0 < estimate.state_bytes < estimate.peak_bytes < capacity_gb * 1e9

    parameter_count = PARAMETER_COUNTS[preset]
    has_lora = "peft=lora" in overrides
    adapter_count = estimate.trainable_parameter_count if has_lora else 0
    assert estimate.parameter_count - adapter_count == pytest.approx(parameter_count, rel=0.005)
    min_state_bytes = parameter_count * get_min_bytes_per_parameter(preset, overrides) / gpu_count
    assert estimate.state_bytes >= 0.995 * min_state_bytes

    # An update also needs the CUDA context, and at least each layer's bf16 input for one completion.
    config = job.model_config
    min_activation_bytes = 2 * job.args.max_completion_length * config.num_hidden_layers * config.hidden_size
    assert estimate.peak_bytes >= estimate.state_bytes + CUDA_CONTEXT_BYTES + min_activation_bytes
    if use_vllm:  # each engine has its own bf16 weights, which coexist with all state except the fp32 gradients
        gradient_bytes = 0 if has_lora else 4 * parameter_count / gpu_count
        assert estimate.peak_bytes >= min_state_bytes - gradient_bytes + 2 * parameter_count


@pytest.mark.parametrize(
    ("preset", "gpu_count", "capacity_gb"),
    [  # the GRPO column of the table in docs/scaling.md
        ("qwen3_0.6b", 1, 24),
        ("qwen3_1.7b", 1, 48),
        ("qwen3_4b", 1, 48),
        ("qwen3_8b", 4, 80),
        ("qwen3.5_0.8b", 1, 24),
        ("qwen3.5_2b", 1, 48),
        ("qwen3.5_4b", 1, 80),
    ],
)
def test_preset_has_its_published_size_and_fits_its_hardware(preset, gpu_count, capacity_gb, tiny_job, tmp_path):
    job = prepare_gpu_job(preset, "distributed=fsdp" if gpu_count > 1 else "", tiny_job, tmp_path, gpu_count)
    estimate = estimate_resources(job, capacity=capacity_gb * 1e9)
    assert estimate.parameter_count == EXACT_PARAMETER_COUNTS[preset]
    assert estimate.min_bytes < estimate.peak_bytes < capacity_gb * 1e9


def test_every_preset_has_a_shape():
    assert set(MODEL_SHAPES) == set(list_config_groups()["model"]) - {"testbed"}


@pytest.mark.parametrize("overrides", ["algo=ppo", "algo=gpg trainer.optim=adamw_torch"])
def test_job_that_exceeds_a_48_gb_gpu_is_rejected_with_remedies(overrides, tiny_job, tmp_path):
    job = prepare_gpu_job("llama3b", overrides, tiny_job, tmp_path)
    estimate = replace(estimate_resources(job), capacity_bytes=48e9, free_disk_bytes=1e12)
    assert estimate.parameter_count == 3_212_749_824
    [error] = find_resource_errors(job, estimate)
    assert "peft=lora" in error
    assert ("adamw_8bit" in error) == ("adamw_torch" in overrides)


def test_oversized_vllm_engine_is_rejected_and_the_local_sampler_is_suggested(tiny_job, tmp_path):
    job = prepare_gpu_job("qwen1.5b", "algo=gpg", tiny_job, tmp_path, use_vllm=True)
    assert not find_resource_errors(job, replace(estimate_resources(job, 48e9), free_disk_bytes=1e12))
    job.args.sampler_memory_gb = 30
    [error] = find_resource_errors(job, replace(estimate_resources(job, 48e9), free_disk_bytes=1e12))
    assert "rollout=local" in error


def test_ddp_is_rejected_where_one_gpu_fits_and_sharding_counts_host_memory(tiny_job, tmp_path):
    def find_errors(preset, overrides, gpu_count):
        job = prepare_gpu_job(preset, overrides, tiny_job, tmp_path, gpu_count, use_vllm=True)
        estimate = replace(estimate_resources(job), capacity_bytes=50.9e9, free_disk_bytes=1e12)
        return find_resource_errors(
            job, replace(estimate, offloaded_bytes=0, unsharded_host_bytes=0, gathered_host_bytes=0)
        )

    assert not find_errors("llama3b", "algo=gpg", 1) + find_errors("llama3b", "algo=gpg distributed=fsdp", 4)
    assert "distributed=fsdp," in find_errors("llama3b", "algo=gpg", 4)[0]
    job = prepare_gpu_job("qwen7b", "algo=prime distributed=fsdp", tiny_job, tmp_path, 8)
    estimate = estimate_resources(job)
    assert estimate.unsharded_host_bytes == 4 * 152064 * 3584  # the embeddings, which are the largest tensor
    assert estimate.gathered_host_bytes == pytest.approx(
        3 * 4 * 7.6e9, rel=0.01
    )  # the reward model and its AdamW state
    job.model_config.quantization_config = {"quant_method": "fp8"}
    assert estimate_resources(job).unsharded_host_bytes == pytest.approx(3 * 4 * 7.6e9, rel=0.01)
    errors = find_resource_errors(job, replace(estimate, unsharded_host_bytes=1e15, gathered_host_bytes=1e15))
    assert any("before they are sharded" in error for error in errors)
    assert any("to write a checkpoint" in error for error in errors)


def test_preset_memory_settings_are_overridable_and_skipped_for_adapters_and_sharding(tiny_job, tmp_path):
    def get_memory_settings(overrides):
        args = prepare_gpu_job("llama3b", overrides, tiny_job, tmp_path).args
        return "8bit" in args.optim, args.offload

    assert get_memory_settings("algo=gpg") == (True, True)
    assert get_memory_settings("algo.offload=false") == (True, False)
    assert get_memory_settings("peft=lora") == get_memory_settings("distributed=fsdp") == (False, False)


def test_training_rejects_a_model_that_cannot_fit_or_has_no_weights(run, tiny_job, model_path, tmp_path):
    shutil.copytree(model_path(), tmp_path / "huge")
    build_model().config.from_pretrained(model_path(), intermediate_size=10**11).save_pretrained(tmp_path / "huge")
    job = [*tiny_job, "data=arithmetic", "model.name=huge"]
    with pytest.raises(SystemExit, match=r"(?s)cannot fit.*peft=lora.*GB of disk"):
        run(*job)
    (tmp_path / "huge" / "model.safetensors").unlink()
    with pytest.raises(SystemExit, match="has no weights"):
        run(*job)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gated", "it is gated. Accept its licence"),
        pytest.param("absent", "no such model on the Hub", marks=pytest.mark.slow),
        pytest.param("public", "no branch, tag or commit 'v2'", marks=pytest.mark.slow),
        pytest.param("forbidden", "the Hub cannot be reached or denies access", marks=pytest.mark.slow),
    ],
    ids=["gated", "absent", "bad_revision", "forbidden"],
)
def test_gated_or_missing_model_is_reported_without_a_traceback(name, message, tmp_path):
    errors = {"gated": (403, "GatedRepo"), "absent": (404, "RepoNotFound"), "public": (404, "RevisionNotFound")}

    class HubHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            if self.path.startswith("/api/models/someone/gated"):  # the metadata of a gated repository is public
                self.send_response(200)
                self.end_headers()
                self.wfile.write(b'{"id": "someone/gated", "sha": "%s"}' % (b"a" * 40))
                return
            status, code = errors.get(name, (403, ""))
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        do_GET = do_HEAD

    command = [sys.executable, "-m", "grpo_ext.train", "data=arithmetic", f"model.name=someone/{name}"]
    command.append("trainer.model_init_kwargs={revision:v2}")
    # The host's Hub settings, such as its timeouts and cache, would change the error.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment["HF_HUB_ETAG_TIMEOUT"] = str(10**12)  # it would overflow in the HTTP client
    with HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, check=False)
        server.shutdown()
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
