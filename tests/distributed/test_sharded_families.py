"""Recurrent layers and experts under FSDP2 on two CPU processes, against one process."""

import pytest

from helpers.processes import run_ranks
from helpers.tiny import drop_time_metrics, make_trainer, read_jsonl


def train_each_model(paths, root, settings):
    for name, path in paths.items():
        options = {"max_steps": 2, "prompts_per_step": 2, "token_budget": 30, "optim": "sgd"}
        make_trainer("dr_grpo", path, root / name, **options, **settings).train()


@pytest.mark.slow
def test_a_sharded_run_logs_the_metrics_of_one_process(model_path, tmp_path):
    paths = {name: model_path(name) for name in ("qwen3_5_composite", "qwen3_moe")}
    train_each_model(paths, tmp_path / "single", {})
    run_ranks(2, train_each_model, paths, tmp_path / "sharded", {"distributed": "fsdp"})
    for name in paths:
        actual, expected = (
            drop_time_metrics(read_jsonl(tmp_path / mode / name / "metrics.jsonl")) for mode in ("sharded", "single")
        )
        assert expected[0]["grad_norm"] > 0
        assert actual == [pytest.approx(line, rel=1e-3, abs=1e-5) for line in expected]
