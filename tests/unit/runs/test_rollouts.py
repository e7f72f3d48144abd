"""Tests of the stored training rollouts."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from grpo_ext.checkpoint.remote import RemoteStorage
from grpo_ext.checkpoint.rollout_sync import RolloutSync
from grpo_ext.runs.directory import RunDirectory
from grpo_ext.runs.rollouts import RolloutWriter, list_rollout_files, remove_later_rollouts
from grpo_ext.validation import InputError
from helpers.checkpoints import StepActionCallback
from helpers.episodes import LetterGame, make_agent_trainer
from helpers.tiny import make_mixed_accuracy_reward, make_trainer, mixed_reward, read_jsonl, run_trainer


def record_advantages(trainer):
    """Return a list that receives the rollout and the advantages of each step of `trainer`."""
    steps, compute_advantages = [], trainer.advantages

    def compute_and_record(rollout):
        steps.append((rollout, compute_advantages(rollout)))
        return steps[-1][1]

    trainer.advantages = compute_and_record
    return steps


def build_step_table(step, text="x"):
    return pa.table({"step": pa.array([step], pa.int32()), "completion": [text]})


def test_rows_have_each_reward_and_the_advantage_and_are_readable_during_training(model_path, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "very-secret-value")

    def log_note(answer, log_extra, **kwargs):
        log_extra("note", ["very-secret-value \ud800" if reference == "5" else None for reference in answer])
        return [None if reference == "0" else 2.0 for reference in answer]

    rewards, live_tables = [mixed_reward, log_note, mixed_reward], []
    trainer = make_trainer("grpo", model_path(), tmp_path, rewards, max_steps=2, reward_weights=[1, 0.5, 2])
    trainer.add_callback(StepActionCallback(1, lambda: live_tables.append(pd.read_parquet(tmp_path / "rollouts"))))
    steps = record_advantages(trainer)
    trainer.train()
    rows = pd.read_parquet(tmp_path / "rollouts")
    assert live_tables[0].step.tolist() == [1] * 16
    assert rows.advantage.tolist() == pytest.approx(torch.cat([values for _, values in steps]).tolist())
    assert rows["rewards/log_note"].isna().tolist() == (rows.answer == "0").tolist()
    weighted_sum = rows["rewards/mixed_reward"] + rows["rewards/log_note"].fillna(0) / 2
    assert np.allclose(rows.reward, weighted_sum + 2 * rows["rewards/mixed_reward#2"])
    assert rows.token_advantages.isna().all()
    assert json.loads(rows.extra[rows.answer == "5"].iloc[0]) == {"note": "<REDACTED> \ud800"}
    preview = [record["completion"] for record in read_jsonl(tmp_path / "completions.jsonl")]
    assert rows.completion[rows.group == 0].tolist() == preview


def test_discarded_groups_and_masked_rows_are_stored_without_an_advantage(model_path, tmp_path):
    reward = make_mixed_accuracy_reward("1", "6")
    _, [metrics] = run_trainer("dapo", model_path(), tmp_path, reward, mask_truncated_completions=True)
    rows = pd.read_parquet(tmp_path / "rollouts")
    assert (len(rows), rows.tokens.sum()) == (16 * metrics["rounds"], metrics["generated_tokens"])
    assert set(rows.status) == {"trained", "masked", "discarded"}
    assert (rows.status == "discarded").equals(~rows.answer.isin(["1", "6"]))
    assert (rows.status == "masked").equals(rows.truncated & (rows.status != "discarded"))
    assert (rows.status == "trained").equals(rows.advantage.notna())
    assert (rows.verdict == "right").mean() == pytest.approx(metrics["accuracy"])


def test_episodes_have_an_advantage_for_each_token_that_the_model_sampled(tmp_path):
    trainer = make_agent_trainer(tmp_path, "ppo", environment_factory=LetterGame)
    steps = record_advantages(trainer)
    trainer.train()
    [(rollout, advantages)], rows = steps, pd.read_parquet(tmp_path / "rollouts")
    assert [ids.tolist() for ids in rows.token_ids] == rollout.completion_ids != rollout.sequences
    for row, expected in zip(rows.itertuples(), advantages, strict=True):
        assert row.token_advantages.tolist() == pytest.approx(expected[: row.tokens].tolist(), abs=1e-6)
        assert row.advantage == pytest.approx(row.token_advantages.mean(), abs=1e-6)
        assert json.loads(row.prompt)[-1]["content"] == row.question
    assert max(json.loads(extra)["turns"] for extra in rows.extra) > 1


def test_the_size_limit_thins_the_steps_evenly_and_holds_after_a_resume(tmp_path):
    RolloutWriter(tmp_path, 1e9).write_step(1, build_step_table(1))
    max_bytes = 10.5 * (tmp_path / "step-000001.parquet").stat().st_size
    for steps in (range(2, 40), range(40, 66)):
        writer = RolloutWriter(tmp_path, max_bytes)
        for step in steps:
            writer.write_step(step, build_step_table(step))
            assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= max_bytes
    writer.write_step(66, build_step_table(66, np.random.default_rng(0).bytes(int(max_bytes) * 2).hex()))
    assert pd.read_parquet(tmp_path).step.tolist() == [1, 8, 16, 24, 32, 40, 48, 56, 64, 65]


def test_a_limit_of_zero_stores_nothing_and_an_unrelated_directory_is_not_used(model_path, tmp_path):
    run_trainer("grpo", model_path(), tmp_path / "run", rollout_storage_gb=0)
    assert not (tmp_path / "run" / "rollouts").exists()
    (tmp_path / "rollouts").mkdir()
    with pytest.raises(InputError, match="already holds rollouts"):
        RunDirectory(tmp_path).require_unused()


def test_the_remote_copy_follows_steps_that_are_trained_again(tmp_path):
    local, other, remote = tmp_path / "rollouts", tmp_path / "other" / "rollouts", RemoteStorage(str(tmp_path / "copy"))
    for step in (1, 2, 3):
        RolloutWriter(local, 1e9).write_step(step, build_step_table(step, "old"))
    RolloutSync(remote, local).upload_changes()
    upload_time = (tmp_path / "copy/rollouts/step-000001.parquet").stat().st_mtime_ns
    remove_later_rollouts(local, 1)
    RolloutWriter(local, 1e9).write_step(2, build_step_table(2, "new"))
    RolloutSync(remote, local).upload_changes()
    assert pd.read_parquet(tmp_path / "copy/rollouts").completion.tolist() == ["old", "new"]
    assert (tmp_path / "copy/rollouts/step-000001.parquet").stat().st_mtime_ns == upload_time
    (tmp_path / "copy/rollouts/step-000001.parquet").write_bytes(b"corrupt")
    RolloutSync(remote, other).download_changes()
    assert list(list_rollout_files(other)) == [2]
