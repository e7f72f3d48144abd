"""The CPU KV cache and the portable one, on sequences that span several pages."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from grpo_ext.kernels.cpu.kv_cache import CPUKVCache
from grpo_ext.kernels.kv_cache import KVCache
from grpo_ext.rollout import Sampling
from grpo_ext.rollout.local import sampler
from grpo_ext.rollout.local.memory import plan_sampler_limits
from grpo_ext.rollout.local.scheduler import Scheduler
from grpo_ext.rollout.local.token_sampler import invert_cdf
from helpers.sampling import compute_reference_logps, sample_groups
from helpers.tiny import build_model

SAMPLING = Sampling(6, 140, stop_ids=[1, 2])


def make_prompts(shared_length, suffix_lengths):
    generator = torch.Generator().manual_seed(0)
    prefix, *suffixes = (
        torch.randint(4, 200, (count,), generator=generator).tolist() for count in (shared_length, *suffix_lengths)
    )
    return [prefix + suffix for suffix in suffixes]


def assert_logps_match(model, prompts, groups):
    for prompt, group in zip(prompts, groups, strict=True):
        for row in group:
            torch.testing.assert_close(
                torch.tensor(row.logps), compute_reference_logps(model, prompt, row.ids), atol=1e-4, rtol=0
            )


@pytest.mark.parametrize("cache_class", [CPUKVCache, KVCache])
@pytest.mark.parametrize("architecture", ["llama", "qwen2_sliding"])
@pytest.mark.parametrize(
    ("prefix_length", "suffix_lengths"), [(0, (200, 65, 64, 1)), (140, (90, 30, 1, 1)), (0, (1,))], ids=str
)
def test_logps_match_the_forward_pass_across_pages_as_rows_finish(
    cache_class, architecture, prefix_length, suffix_lengths, monkeypatch
):
    monkeypatch.setattr(sampler, "CPUKVCache", cache_class)
    model, prompts = build_model(architecture, vocab_size=200), make_prompts(prefix_length, suffix_lengths)
    groups = sample_groups(model, SAMPLING, prompts)
    lengths = [len(row.ids) for group in groups for row in group]
    assert min(lengths) < 64 < max(lengths)
    assert_logps_match(model, prompts, groups)


@pytest.mark.parametrize("sync_interval", [1, 16])
def test_waiting_and_preemption_change_no_token(sync_interval, monkeypatch):
    model, prompts = build_model("qwen2_sliding", vocab_size=200), make_prompts(70, (90, 30, 1))
    sampling = replace(SAMPLING, num_generations=4, max_tokens=200, stop_ids=[])
    expected = sample_groups(model, sampling, prompts)

    def plan_small_cache(*arguments):
        return replace(plan_sampler_limits(*arguments), page_count=16, max_rows=7, sync_interval=sync_interval)

    monkeypatch.setattr(sampler, "plan_sampler_limits", plan_small_cache)
    monkeypatch.setattr(sampler, "CPUKVCache", CPUKVCache if sync_interval == 1 else KVCache)
    with patch.object(Scheduler, "_preempt_row", autospec=True, side_effect=Scheduler._preempt_row) as preempt:
        actual = sample_groups(model, sampling, prompts)
    assert preempt.called
    assert [[row.ids for row in group] for group in actual] == [[row.ids for row in group] for group in expected]
    assert_logps_match(model, prompts, actual)


@pytest.mark.parametrize("vocab_size", [1024, 1000, 997])
def test_blockwise_search_matches_one_cumulative_sum(vocab_size):
    torch.manual_seed(0)
    weights = ((3 * torch.randn(4000, vocab_size)).exp() * (torch.rand(4000, vocab_size) < 0.3)).float()
    uniforms = torch.cat([1 - torch.rand(2000, 1), torch.ones(1000, 1), torch.full((1000, 1), 2.0**-24)])
    tokens, cumulative_weights = invert_cdf(weights, uniforms), weights.double().cumsum(1)
    assert (weights.gather(1, tokens) > 0).all()
    expected = torch.searchsorted(cumulative_weights, uniforms * cumulative_weights[:, -1:])
    assert (tokens == expected)[:2000].float().mean() > 0.998
