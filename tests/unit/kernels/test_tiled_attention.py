"""Tiled bf16 attention and its gradients, against attention in fp64."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from grpo_ext.kernels.attention import make_additive_mask
from grpo_ext.kernels.tiled_attention import compute_tiled_attention
from helpers.tiny import compute_relative_error


@pytest.mark.parametrize("token_count", [1, 7, 90, 300])  # 300 spans two tiles
@pytest.mark.parametrize("offset", [0, 6])  # as in models with query and key biases; 6 gives scores near 300
def test_tiled_attention_and_its_gradients_match_fp64_within_bf16_rounding(token_count, offset):
    torch.manual_seed(0)
    shift, key_count = offset * torch.randn(64).sign(), 30 + token_count
    query = torch.randn(1, 6, token_count, 64)
    key, value = torch.randn(1, 2, key_count, 64), torch.randn(1, 2, key_count, 64)
    states = [tensor.bfloat16().requires_grad_() for tensor in (query + shift, key / 4 + shift, value)]
    exact_states = [tensor.detach().double().requires_grad_() for tensor in states]
    visible = torch.ones(1, 1, token_count, key_count, dtype=torch.bool).tril(30)

    actual = compute_tiled_attention(*states, make_additive_mask(visible, torch.bfloat16), 0.125)
    expected = scaled_dot_product_attention(*exact_states, visible, scale=0.125, enable_gqa=True).transpose(1, 2)
    assert compute_relative_error(actual, expected) < 0.01

    output_gradient = torch.randn_like(actual)
    gradients = torch.autograd.grad(actual, states, output_gradient)
    expected_gradients = torch.autograd.grad(expected, exact_states, output_gradient.double())
    query_error, key_error, value_error = map(compute_relative_error, gradients, expected_gradients)
    assert max(key_error, value_error) < 0.015
    print(
        token_count,
        offset,
        query_error,
        key_error,
        value_error,
        compute_relative_error(
            torch.autograd.grad(
                scaled_dot_product_attention(*states, visible, scale=0.125, enable_gqa=True).transpose(1, 2),
                states,
                output_gradient,
            )[0],
            expected_gradients[0],
        ),
    )
    # The offset cancels in the exact query gradient, but amplifies its rounding: PyTorch's bf16 error is 0.05 to 0.08.
    assert query_error < (0.05 if offset else 0.015)
