"""Recurrent layers on a packed row and in the sampler, against the model's plain forward pass."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import causal_conv1d_fn, torch_recurrent_gated_delta_rule

from grpo_ext.kernels.segment_tree import NO_PARENT, SegmentTree
from grpo_ext.rollout import LocalSampler, Sampling
from grpo_ext.rollout.local import sampler
from grpo_ext.rollout.local.memory import plan_sampler_limits
from grpo_ext.rollout.local.scheduler import Scheduler
from helpers.cuda_simulation import cuda_kernels  # noqa: F401
from helpers.processes import mark_slow
from helpers.sampling import compute_episode_logp_errors
from helpers.tiny import build_config, build_model, compute_relative_error

# Some segments are shorter than a convolution's window, and some span several chunks of the delta rule.
LENGTHS, PARENTS = [70, 2, 1, 1, 33, 1, 5, 140], [NO_PARENT, 0, NO_PARENT, 1, 3, 3, 2, 0]
PREFIX = list(range(4, 24)) * 4
PROMPTS = [[5], [7, 8], [*PREFIX, 9], [*PREFIX, 9], [*PREFIX, 10, 11, 12]]


def compute_on_each_path(function, *inputs):
    """Return each segment's part of `function` on the tokens of that segment and all its ancestors."""
    paths, outputs = [], []
    for tokens, parent in zip(torch.arange(sum(LENGTHS)).split(LENGTHS), PARENTS, strict=True):
        paths.append(tokens if parent == NO_PARENT else torch.cat([paths[parent], tokens]))
        outputs.append(function(*(tensor[paths[-1]][None] for tensor in inputs))[0, -len(tokens) :])
    return torch.cat(outputs)


def assert_outputs_and_gradients_match(actual, expected, inputs):
    output_gradient = torch.randn_like(expected)
    gradients = (torch.autograd.grad(output, inputs, output_gradient) for output in (actual, expected))
    assert max(compute_relative_error(actual, expected), *map(compute_relative_error, *gradients)) < 1e-4


class LoopIndex(int):
    """TRL's kernels cast their loop variables, which are plain integers in Triton's interpreter."""

    def to(self, dtype):
        return int(self)


@pytest.fixture(params=["portable", *mark_slow("trl")])
def tree(request, monkeypatch):
    tree = SegmentTree(LENGTHS, PARENTS, torch.device("cpu"))
    torch.manual_seed(0)
    if request.param == "portable":
        return tree
    request.getfixturevalue("cuda_kernels")
    from grpo_ext.kernels.cuda.segment_tree import CUDASegmentTree, kernels

    monkeypatch.setattr(kernels, "range", lambda *bounds: map(LoopIndex, range(*bounds)), raising=False)
    for kernel in vars(kernels).values():
        for tuner in (kernel, getattr(kernel, "fn", None)):
            if hasattr(tuner, "configs"):  # choosing among several needs a GPU
                monkeypatch.setattr(tuner, "configs", tuner.configs[:1])
    return CUDASegmentTree(tree)


def test_the_convolution_reads_each_segments_ancestors(tree):
    x, weight = torch.randn(sum(LENGTHS), 6, requires_grad=True), torch.randn(6, 4, requires_grad=True)
    expected = compute_on_each_path(lambda path: causal_conv1d_fn(path.mT, weight).mT, x)
    assert_outputs_and_gradients_match(tree.convolve(0, x, weight), expected, [x, weight])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_delta_rule_continues_from_each_segments_parent(tree):
    def compute_path(query, key, *others):
        query, key = query.repeat_interleave(2, dim=2), key.repeat_interleave(2, dim=2)
        return torch_recurrent_gated_delta_rule(query, key, *others, use_qk_l2norm_in_kernel=True)[0]

    count = sum(LENGTHS)
    gate = -torch.rand(count, 2) * torch.tensor([0.02, 10.0])
    inputs = [*torch.randn(2, count, 1, 16), torch.randn(count, 2, 8), gate, torch.rand(count, 2)]
    inputs = [tensor.requires_grad_() for tensor in inputs]
    expected = compute_on_each_path(compute_path, *inputs)
    assert_outputs_and_gradients_match(tree.apply_delta_rule(0, *inputs), expected, inputs)


@pytest.mark.parametrize("architecture", ["qwen3_5_text", *mark_slow("lfm2", "gemma4_composite")])
@pytest.mark.parametrize(
    "limits",
    [{}, {"page_count": 12, "slot_count": 9}, pytest.param({"sync_interval": 16}, marks=pytest.mark.slow)],
    ids=str,
)
def test_episodes_keep_their_states_between_turns_and_after_preemption(architecture, limits, monkeypatch):
    monkeypatch.setattr(sampler, "plan_sampler_limits", lambda *args: replace(plan_sampler_limits(*args), **limits))
    model = build_model(architecture, **({"conv_bias": True} if architecture == "lfm2" else {}))
    with patch.object(Scheduler, "_preempt_row", autospec=True, side_effect=Scheduler._preempt_row) as preempt:
        errors = compute_episode_logp_errors(LocalSampler(model, torch.float32), PROMPTS, Sampling(2, 24, [1, 2]), 8)
    assert errors.max() < 1e-4
    if architecture != "gemma4_composite":
        assert preempt.called == bool(limits)


@pytest.mark.usefixtures("cuda_kernels")
def test_the_cuda_kernels_advance_the_states_like_the_portable_cache():
    from grpo_ext.kernels.cuda.state_cache import CUDAStateCache, StateCache

    config, results = build_config("qwen3_5_text", linear_key_head_dim=12, linear_value_head_dim=40), []
    for cache_class in (StateCache, CUDAStateCache):
        cache = cache_class(config, torch.device("cpu"))
        cache.allocate(5)
        cache.set_slots(torch.tensor([4, 2]))
        torch.manual_seed(0)
        tables = [table.normal_() for table in cache.tables.values()]
        x, weight = torch.randn(2, 208), torch.randn(208, 4)
        inputs = *torch.randn(2, 2, 2, 12), torch.randn(2, 4, 40), -torch.rand(2, 4), torch.rand(2, 4)
        results.append([cache.convolve(2, x, weight), cache.apply_delta_rule(2, *inputs), *tables])
    torch.testing.assert_close(results[1], results[0])


def test_the_sampler_counts_recurrent_states_in_its_memory():
    config, sampling = build_config("qwen3_5_text", linear_key_head_dim=512), Sampling(8, 64, [1])
    limits = plan_sampler_limits(config, torch.float32, True, [20] * 16, sampling, memory_bytes=1e7)
    runner = LocalSampler(build_model("qwen3_5_text", linear_key_head_dim=512), torch.float32)._make_runner()
    runner.cache.allocate(limits.page_count)
    runner.states.allocate(limits.slot_count)
    tables = [*runner.cache.keys, *runner.cache.values, *runner.states.tables.values()]
    assert 0.95 * limits.size_bytes < sum(table.nbytes for table in tables) <= limits.size_bytes <= 1e7
    assert 1 < limits.max_rows < 128
