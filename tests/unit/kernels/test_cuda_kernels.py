"""Each Triton kernel against its PyTorch reference, in the interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import PreTrainedConfig

from grpo_ext.kernels.kv_cache import DecodeBatch, KVCache
from helpers.tiny import compute_relative_error

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for the infinities that a GPU allows

from grpo_ext.kernels.cuda import logits as logit_kernels  # noqa: E402
from grpo_ext.kernels.cuda import paged_attention  # noqa: E402
from grpo_ext.kernels.cuda.kv_cache import CUDAKVCache  # noqa: E402


@pytest.mark.parametrize("target_programs", [1, 30], ids=["one split", "three splits"])
@pytest.mark.parametrize(("head_dim", "window"), [(8, None), (96, 70), (16, 1), (256, None)])
def test_paged_attention_matches_the_portable_cache(head_dim, window, target_programs, monkeypatch):
    monkeypatch.setattr(paged_attention, "_TARGET_PROGRAMS", target_programs)
    config = PreTrainedConfig(num_hidden_layers=1, num_attention_heads=6, num_key_value_heads=2, head_dim=head_dim)
    tables = torch.tensor([[1, 2, 3, 4], [1, 2, 5, 0], [6, 0, 0, 0], [7, 8, 0, 0], [9, 10, 11, 0]])
    batch = DecodeBatch(tables, torch.tensor([70, 70, 0, 64, 3]), torch.tensor([150, 70, 0, 127, 67]))
    torch.manual_seed(0)
    query, key, value = torch.randn(5, 10, 1, head_dim).split([6, 2, 2], dim=1)
    is_used = torch.zeros(12, 64, dtype=torch.bool)
    for table, visible in zip(tables, batch.get_visible_slots(None), strict=True):
        is_used[table] |= visible.view(4, 64)

    states, results = torch.randn(2, 12, 2, 64, head_dim), []
    for cache_class, filler in ((KVCache, 0.0), (CUDAKVCache, torch.nan)):  # the kernel must not load unused slots
        cache, layer = cache_class(config, torch.float32, torch.device("cpu")), torch.nn.Module()
        layer.self_attn, layer.self_attn.layer_idx = torch.nn.Module(), 0
        vars(layer.self_attn).update(cache.get_module_attributes([layer]).get(layer.self_attn, {}))
        cache.allocate(12)
        for table, filled in zip(cache.keys + cache.values, states, strict=True):
            table.copy_(filled.where(is_used[:, None, :, None], filler))
        cache.set_batch(batch)
        output = cache.compute_attention(layer.self_attn, query, key, value, window, 0.3, 0.0)
        results.append((output, cache.keys[0].nan_to_num(), cache.values[0].nan_to_num()))
    torch.testing.assert_close(results[1], results[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("vocab_size", [24, 5000])
def test_log_probs_and_their_gradient_match_log_softmax(vocab_size):
    torch.manual_seed(0)
    logits, weights = (5 * torch.randn(6, vocab_size)).requires_grad_(), torch.randn(6)
    tokens = torch.tensor([0, vocab_size - 1, 3, 7, 11, 20])
    expected = (logits / 0.7).log_softmax(1)[range(6), tokens]
    actual = logit_kernels.TokenLogps.apply(logits.clone(), tokens, 0.7)
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(logps, logits, weights)[0] for logps in (actual, expected))
    assert compute_relative_error(*gradients) < 1e-5


@pytest.mark.parametrize("vocab_size", [24, 7000])
def test_drawing_inverts_the_cumulative_distribution_and_never_selects_a_filtered_token(vocab_size):
    torch.manual_seed(0)
    logits = (3 * torch.randn(40, vocab_size)).masked_fill(torch.rand(40, vocab_size) < 0.5, -torch.inf)
    if vocab_size > 6144:  # mask entire blocks
        logits[:, :2048] = logits[:, 6144:] = -torch.inf
    logits[:, 0], logits[:, -1] = -torch.inf, -torch.inf
    uniforms = torch.cat([1 - torch.rand(30), torch.ones(5), torch.full((5,), 2.0**-24)])
    tokens = logit_kernels.draw_tokens(logits, logit_kernels.compute_block_lse(logits, 1.3), uniforms, 1.3)
    edges = (logits.double() / 1.3).softmax(1).cumsum(1)
    assert torch.equal(tokens[:30], torch.searchsorted(edges, uniforms.double()[:, None])[:30, 0])
    assert logits[range(40), tokens].isfinite().all()


def test_nan_logits_give_a_valid_token_and_a_nan_log_prob():
    logits = torch.full((2, 3000), torch.nan)
    logits[1, :2500] = 0
    block_lse = logit_kernels.compute_block_lse(logits, 1.0)
    tokens = logit_kernels.draw_tokens(logits, block_lse, torch.tensor([0.5, 1.0]), 1.0)
    assert logit_kernels.gather_logps(logits, block_lse.logsumexp(1), tokens, 1.0).isnan().all()


def test_every_kernel_compiles_for_ampere_and_hopper(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).parents[2] / "helpers" / "compile_kernels.py"
    shared_memory = json.loads(subprocess.check_output([sys.executable, script], env=environment))
    names = ("attention", "merge", "block_lse", "draw", "gradient", "convolution", "delta_rule")
    assert set(shared_memory) == {f"{name}_kernel sm_{capability}" for name in names for capability in (80, 90)}
    assert max(shared_memory.values()) < 99 * 1024  # the limit of consumer Ampere and Ada GPUs
