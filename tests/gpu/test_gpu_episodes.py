"""Multi-turn episodes on a GPU, where rows keep their pages between turns and replies are written to them."""

import pytest
import torch

from helpers.episodes import LetterGame, double, make_agent_trainer
from helpers.sampling import compute_reference_logps
from helpers.tiny import read_jsonl

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 2e-4), (True, 0.3)], ids=["fp32", "bf16"])
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("qwen2_sliding", {}), ("llama", {"sampler_memory_gb": 1e-6, "max_environment_tokens": 200})],
    ids=["resident", "preempted"],
)
def test_each_turn_has_the_logps_of_a_plain_forward_pass(architecture, settings, bf16, tolerance, tmp_path):
    settings = settings | {"environment_factory": LetterGame, "use_cpu": False, "bf16": bf16}
    trainer = make_agent_trainer(tmp_path, "dr_grpo", "qwen3", architecture, **settings)
    episodes = [row.episode for group in trainer.collect_rollout(None).groups for row in group.completions]
    assert trainer.model.device.type == "cuda"
    assert max(episode.events["turns"] for episode in episodes) == 3
    model = trainer.model.cpu()
    for episode in episodes:
        expected = compute_reference_logps(model, episode.prompt_ids, episode.token_ids)[episode.mask]
        torch.testing.assert_close(torch.tensor(episode.logps), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("algo", ["dr_grpo", "ppo"])
def test_episodes_with_tools_train_in_bf16(algo, tmp_path):
    settings = {"tools": [double], "environment_factory": LetterGame, "num_generations": 6, "max_steps": 2}
    make_agent_trainer(tmp_path, algo, use_cpu=False, bf16=True, beta=0.0, **settings).train()
    lines = [line for line in read_jsonl(tmp_path / "metrics.jsonl") if "loss" in line]
    assert len(lines) == 2
    assert lines[0]["episodes/turns"] > 3
    assert all(line["grad_norm"] > 0 and line["sampling/sampling_logp_difference/mean"] < 0.03 for line in lines), lines
