"""The tests of the CUDA sampler and update that need no GPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from grpo_ext.kernels import varlen_attention
from grpo_ext.kernels.architecture import get_kv_sources
from grpo_ext.kernels.attention import use_attention_backend
from grpo_ext.kernels.patching import patch_forwards
from grpo_ext.rollout import LocalSampler
from grpo_ext.rollout.local.model_runner import DecodeState
from grpo_ext.rollout.local.scheduler import Prefix, Row
from grpo_ext.rollout.local.token_sampler import TokenSampler
from helpers.cuda_simulation import compiled_graphs, cuda_kernels  # noqa: F401
from helpers.sampling import PROMPTS, SAMPLING, compute_reference_logps
from helpers.tiny import (
    CHECKPOINTING_FIELD,
    FAMILY_ARCHITECTURES,
    PACKED_ARCHITECTURES,
    build_model,
    compute_relative_error,
    list_architectures,
    make_lora_settings,
    make_trainer,
    read_jsonl,
)

pytestmark = [pytest.mark.usefixtures("cuda_kernels"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]


class OperationRecorder(TorchDispatchMode):
    """Records each operation, and the storages that are read without having been created inside the block."""

    def __init__(self):
        super().__init__()
        self.operations, self.inputs, self._created = [], [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.is_meta for tensor in tensors), f"{function} reads a host tensor"
        self.operations.append(str(function))
        storages = [tensor.untyped_storage() for tensor in tensors]
        self.inputs += [storage for storage in storages if storage not in self._created]
        result = function(*args, **kwargs or {})
        self._created += [leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        return result


@pytest.mark.parametrize("has_adapter", [False, True])
@pytest.mark.parametrize("settings", [{}, {"temperature": 0.0}, {"top_k": 5, "top_p": 0.9, "min_p": 0.1}], ids=str)
@pytest.mark.parametrize(
    "architecture",
    ["qwen2_sliding", "gemma3", *list_architectures(name for name in FAMILY_ARCHITECTURES if name != "qwen3_moe")],
)
@torch.no_grad()
def test_a_decode_step_reads_nothing_back_and_keeps_its_storages(architecture, settings, has_adapter):
    """A meta tensor has no values, so any read on the host raises an error."""
    model = build_model(architecture)
    if has_adapter:
        get_peft_model(model, LoraConfig(r=4, target_modules="all-linear"))
    sampler, token_sampler = LocalSampler(model.to("meta"), torch.bfloat16), TokenSampler(replace(SAMPLING, **settings))
    state = DecodeState.from_rows([Row(Prefix([5], 1), np.ones(4), pages=[1])], 8, 32, 16).to(model.device)
    runner, recordings = sampler._make_runner(), []
    for page_count in (2, 4, 9):  # the first step, which is never captured, may initialize buffers
        with sampler.current_weights(), patch_forwards(sampler._forwards), use_attention_backend(model):
            runner.cache.allocate(page_count)
            runner.states.allocate(page_count)
            with OperationRecorder() as recorder:
                runner.run_step(state, token_sampler)
            runner.cache.release()
        recordings.append((recorder.operations, recorder.inputs))
        for parameter in model.parameters():
            parameter.add_(1)
    assert recordings[1] == recordings[2]
    assert recorder.operations.count("grpo_ext.attend_paged.default") == len(get_kv_sources(model.config))


@pytest.mark.parametrize(
    ("architecture", "graph_count"),
    [
        ("gemma3", 2),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("mistral_sliding", 1),
                ("olmo3", 2),
                ("phi3", 1),
                ("granite", 1),
                ("mistral3_composite", 1),
                ("qwen3_5_text", 0),
                ("lfm2", 0),
                ("gemma4_text", 0),
                ("qwen3_moe", 0),
            ]
        ),
    ],
)
def test_compiled_decoding_has_one_graph_for_each_kind_of_layer(architecture, graph_count, compiled_graphs):
    model = build_model(architecture)
    sampler = LocalSampler(model, torch.float32, compile_layers=True)
    sampling = replace(SAMPLING, num_generations=2, max_tokens=3, stop_ids=())
    for prompts in (PROMPTS[:2], PROMPTS[2:]):
        with sampler.current_weights():
            groups = sampler.sample(prompts, range(len(prompts)), sampling)
        for prompt, (row, _) in zip(prompts, groups, strict=True):
            torch.testing.assert_close(
                torch.tensor(row.logps), compute_reference_logps(model, prompt, row.ids), atol=1e-4, rtol=0
            )
        for parameter in model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
    assert len(compiled_graphs) == graph_count


def train_with_cuda_update(algo, model, directory, monkeypatch, use_cuda, **settings):
    """Train in bf16 on a rollout from the CPU sampler, so that every variant has the same rollout."""
    with monkeypatch.context() as patch:
        patch.setattr("grpo_ext.hardware.has_cuda_kernels", lambda device: False)
        if use_cuda:
            # Triton's interpreter has no bf16 matmul, so tests/unit/kernels runs this kernel in fp32.
            patch.setattr("grpo_ext.kernels.cuda.segment_tree._HAS_DELTA_RULE_KERNEL", False)
            patch.setattr("grpo_ext.training.micro_batch_runner.supports_varlen_attention", lambda *_: True)
        compiles = settings.pop("compile_layers", False)
        trainer = make_trainer(algo, model, directory, max_grad_norm=0, bf16=True, **settings)
        trainer.micro_batch_runner.compiles_layers = compiles
        trainer.train()
    return trainer.gradients[0], read_jsonl(directory / "metrics.jsonl")[0]


@pytest.mark.parametrize("architecture", list_architectures(PACKED_ARCHITECTURES))
def test_the_cuda_update_matches_the_cpu_gradient(architecture, model_path, tmp_path, monkeypatch):
    job = "dr_grpo", model_path(architecture)
    expected, _ = train_with_cuda_update(*job, tmp_path / "cpu", monkeypatch, use_cuda=False)
    settings = {"token_budget": 45, CHECKPOINTING_FIELD: len(architecture) % 2 == 0}
    actual, _ = train_with_cuda_update(*job, tmp_path / "cuda", monkeypatch, use_cuda=True, **settings)
    # In bf16, the gradient of these two families' plain forward pass is itself about 0.1 from that in fp32.
    tolerance = 0.25 if architecture.startswith(("gemma4", "qwen3_5")) else 0.06
    assert 0 < compute_relative_error(actual, expected) < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["qwen3_moe", "lfm2"])
def test_the_cuda_update_of_an_adapter_matches_the_cpu_gradient(architecture, model_path, tmp_path, monkeypatch):
    job, settings = ("dr_grpo", model_path(architecture)), {"token_budget": 45, CHECKPOINTING_FIELD: True}
    expected, _ = train_with_cuda_update(*job, tmp_path / "cpu", monkeypatch, False, **make_lora_settings())
    actual, _ = train_with_cuda_update(*job, tmp_path / "cuda", monkeypatch, True, **make_lora_settings(), **settings)
    assert 0 < compute_relative_error(actual, expected) < 0.1


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("prime", make_lora_settings()),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("grpo", {}),
                ("grpo", {CHECKPOINTING_FIELD: True}),
                ("prime", {}),
                ("ppo", make_lora_settings()),
            ]
        ),
    ],
)
def test_every_pass_uses_the_same_compiled_graph(algo, settings, compiled_graphs, model_path, tmp_path, monkeypatch):
    job, settings = (algo, model_path("qwen2")), settings | {"token_budget": 60, "updates_per_step": 1}
    if algo == "prime":
        settings |= {"accuracy_lower": 0.0, "accuracy_upper": 1.0}
    expected, _ = train_with_cuda_update(*job, tmp_path / "a", monkeypatch, use_cuda=False, **settings)
    actual, line = train_with_cuda_update(*job, tmp_path / "b", monkeypatch, True, compile_layers=True, **settings)
    assert compute_relative_error(actual, expected) < 0.06
    assert line.get("kl", 0) == line.get("prm_log_ratio", 0) == 0
    assert len(compiled_graphs) == 1


@pytest.mark.parametrize("window", [None, 4])
def test_variable_length_attention_equals_masked_attention(window):
    lengths, contexts = [3, 2, 4, 5, 1, 6], [[], [0], [0], [0, 1], [0, 1], [0, 2]]
    segment_ids = torch.repeat_interleave(torch.tensor(lengths))
    segment_mask = torch.tensor([[j == i or j in context for j in range(6)] for i, context in enumerate(contexts)])
    visible = segment_mask[segment_ids][:, segment_ids].tril()
    if window:
        visible &= visible.flip(1).cumsum(1).flip(1) <= window
    torch.manual_seed(0)
    states = [torch.randn(1, heads, len(segment_ids), 8).bfloat16().float().requires_grad_() for heads in (4, 2, 2)]
    expected = torch.nn.functional.scaled_dot_product_attention(*states, visible, scale=0.4, enable_gqa=True)
    layout = varlen_attention.VarlenLayout(lengths, contexts, torch.device("cpu"))
    actual = layout.compute_attention(None, *states, window, 0.4, 0.0).transpose(1, 2)
    output_gradient = torch.randn_like(expected)
    # The fp32 inputs, such as a 4-bit layer produces, are rounded to bf16.
    assert compute_relative_error(actual, expected) < 2**-8
    gradients = (torch.autograd.grad(output.float(), states, output_gradient) for output in (actual, expected))
    assert max(map(compute_relative_error, *gradients)) < 2**-7


def test_weights_in_another_dtype_than_the_cache_are_sampled_correctly():
    model = build_model().bfloat16()
    [group] = LocalSampler(model, torch.float32).sample(PROMPTS[2:3], [0], replace(SAMPLING, num_generations=1))
    assert (
        torch.tensor(group[0].logps) - compute_reference_logps(model.float(), PROMPTS[2], group[0].ids)
    ).abs().max() < 0.15
