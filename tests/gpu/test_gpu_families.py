"""The sampler's recurrent states, shared keys and experts on a GPU, against the model's plain forward pass."""

import pytest
import torch

from grpo_ext.rollout import LocalSampler, Sampling
from helpers.sampling import compute_episode_logp_errors
from helpers.tiny import STOP_IDS, build_model

pytestmark = pytest.mark.gpu

PROMPTS = [[5], [7, 8], list(range(4, 24)) * 4, [*list(range(4, 24)) * 4, 10, 11]]
MEAN_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.06}


@pytest.mark.parametrize("dtype", MEAN_TOLERANCES, ids=str)
@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("qwen3_5_composite", {}),
        ("qwen3_5_text", {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}),
        ("lfm2", {}),
        ("qwen3_moe", {}),
        ("gemma4_composite", {}),
        ("gemma4_text", {"global_head_dim": 512}),
    ],
    ids=str,
)
def test_episodes_match_the_forward_pass_in_two_sessions(architecture, changes, dtype):
    """The second session replays the first one's CUDA graphs on newly allocated caches."""
    sampler = LocalSampler(build_model(architecture, **changes).to("cuda"), dtype)
    for group_size in (2, 3):
        errors = compute_episode_logp_errors(sampler, PROMPTS, Sampling(group_size, 48, STOP_IDS), turn_tokens=16)
        assert errors.mean() < MEAN_TOLERANCES[dtype]
