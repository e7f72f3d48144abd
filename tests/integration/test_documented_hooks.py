"""The `Rollout` fields of docs/own-algorithm.md, and its examples of a `Refill` and a `SecondModel` as written."""

import re
from importlib import import_module
from pathlib import Path

from grpo_ext.trainers import TRAINERS
from helpers.tiny import STOP_IDS, make_mixed_accuracy_reward, make_trainer, run_trainer

MANUAL_PATH = Path(__file__).parents[2] / "docs" / "own-algorithm.md"


def register_example(class_name, directory, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", MANUAL_PATH.read_text(encoding="utf-8"), re.DOTALL)
    [source] = [block for block in blocks if f"class {class_name}(" in block]
    (directory / f"{class_name}.py").write_text(source, encoding="utf-8")
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setitem(TRAINERS, "example", getattr(import_module(class_name), class_name))


def test_the_refill_example_resamples_until_every_group_is_mixed(model_path, tmp_path, monkeypatch):
    register_example("FilteredTrainer", tmp_path, monkeypatch)
    _, [line] = run_trainer("example", model_path(), tmp_path / "run", make_mixed_accuracy_reward("1", "3", "5", "7"))
    assert (line["rounds"], line["hit_round_cap"], line["skipped_rows"]) == (2, 0, 0)


def test_the_second_model_example_trains_and_saves_its_baseline(model_path, tmp_path, monkeypatch):
    register_example("BaselineTrainer", tmp_path, monkeypatch)
    settings = {"max_steps": 4, "baseline_learning_rate": 1e-2, "save_strategy": "steps", "save_steps": 4}
    _, lines = run_trainer("example", model_path(), tmp_path / "run", **settings)
    assert lines[-1]["baseline_loss"] < lines[0]["baseline_loss"]
    assert lines[0]["baseline_grad_norm"] > 0
    assert (tmp_path / "run" / "checkpoint-4" / "baseline.pt").is_file()


def test_a_rollout_has_each_functions_scores_the_columns_and_the_truncation_flags(model_path, tmp_path):
    def answer_reward(answer, **kwargs):
        return [None if value == "0" else float(value) for value in answer]

    def length_reward(completion_ids, **kwargs):
        return [len(ids) for ids in completion_ids]

    trainer = make_trainer("dr_grpo", model_path(), tmp_path, [answer_reward, length_reward], reward_weights=[2.0, 0.5])
    rollouts, compute_advantages = [], trainer.advantages
    trainer.advantages = lambda rollout: rollouts.append(rollout) or compute_advantages(rollout)
    trainer.train()

    [rollout] = rollouts
    assert rollout.reward_names == ["answer_reward", "length_reward"]
    assert rollout.get_column("answer") == list("0000111122223333")
    assert [example["answer"] for example in rollout.examples] == list("0123")
    assert rollout.get_scores("answer_reward").nan_to_num(-1).tolist() == [-1] * 4 + [1] * 4 + [2] * 4 + [3] * 4
    assert rollout.scores[:, 1].tolist() == [len(ids) for ids in rollout.completion_ids]
    assert rollout.truncated.tolist() == [ids[-1] not in STOP_IDS for ids in rollout.completion_ids]
    assert 0 < rollout.truncated.sum() < 16
