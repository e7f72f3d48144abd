"""Tests of the three trackers, which run their real clients offline and read back the files that those write."""

import json
import logging
import shutil
import threading
from contextlib import suppress
from typing import NamedTuple

import pandas as pd
import psutil
import pytest
import wandb
import yaml
from flask import Flask
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from trackio.sqlite_storage import SQLiteStorage
from transformers import TrainerCallback
from wandb.proto.wandb_internal_pb2 import Record
from werkzeug.serving import make_server

from grpo_ext.report.comparison import compare_runs
from grpo_ext.runs.directory import RunDirectory
from grpo_ext.runs.trackers.backends import TRACKER_BACKENDS, TensorBoardBackend, TrackedRun
from grpo_ext.validation import InputError
from helpers.processes import find_free_port
from helpers.tiny import drop_time_metrics, make_trainer, read_jsonl


class TrackerData(NamedTuple):
    curves: dict  # name -> [(step, value)]
    tables: str  # the concatenated text of all tables
    group: str | None


@pytest.fixture(autouse=True)
def isolate_wandb(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    yield
    with suppress(Exception):  # a test may have killed the wandb service
        wandb.teardown()
    logger = logging.getLogger("wandb")  # that also leaves a handler for a file that pytest deletes
    logger.handlers = [handler for handler in logger.handlers if not isinstance(handler, logging.FileHandler)]


def extract_curves(lines):
    names = {name for line in lines for name in line}
    return {name: [(line["step"], line[name]) for line in lines if name in line] for name in names}


def read_tensorboard(directory, run_id, root):
    events = EventAccumulator(str(directory / "tensorboard"), {"tensors": 0}).Reload()
    curves = {name: [(event.step, event.value) for event in events.Scalars(name)] for name in events.Tags()["scalars"]}
    texts = [event.tensor_proto.string_val[0] for name in events.Tags()["tensors"] for event in events.Tensors(name)]
    return TrackerData(curves, b"".join(texts).decode(), None)


def read_wandb_records(path):
    """Parse wandb's LevelDB log: 32 KiB blocks of records, each with a 7-byte header that ends in its type."""
    data, offset, payload = path.read_bytes(), 7, b""
    while offset + 7 <= len(data):
        size, record_type = int.from_bytes(data[offset + 4 : offset + 6], "little"), data[offset + 6]
        payload, offset = payload + data[offset + 7 : offset + 7 + size], offset + 7 + size
        if record_type in (1, 4):
            yield Record.FromString(payload)
            payload = b""
        offset += -offset % 2**15 if -offset % 2**15 < 7 else 0


def read_wandb(directory, run_id, root):
    files = sorted(root.glob(f"wandb/offline-run-*/run-{run_id}.wandb"))
    records = [record for file in files for record in read_wandb_records(file)]
    rows = [record.history.item for record in records if record.HasField("history")]
    lines = [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in rows]
    tables = [table.read_text() for file in files for table in file.parent.rglob("*.table.json")]
    return TrackerData(
        extract_curves(lines),
        "".join(tables),
        next(record.run.run_group for record in records if record.HasField("run")),
    )


def read_trackio(directory, run_id, root):
    [name] = [name for name in SQLiteStorage.get_runs("grpo_ext") if run_id in name]
    lines = SQLiteStorage.get_logs("grpo_ext", name)
    return TrackerData(
        extract_curves(lines), json.dumps(lines), SQLiteStorage.get_run_config("grpo_ext", name)["_Group"]
    )


def read_tracker_data(logger, directory, root):
    run_id = yaml.safe_load((directory / "config.yaml").read_text())["run_id"]
    return {"tensorboard": read_tensorboard, "wandb": read_wandb, "trackio": read_trackio}[logger](
        directory, run_id, root
    )


def assert_same_curves(tracker_data, directory):
    expected = extract_curves(read_jsonl(directory / "metrics.jsonl"))
    for name, metric_key in (("train/reward", "reward"), ("train/loss", "loss"), ("eval/accuracy", "eval_accuracy")):
        assert [step for step, _ in tracker_data.curves[name]] == [step for step, _ in expected[metric_key]]
        assert dict(tracker_data.curves[name]) == pytest.approx(dict(expected[metric_key]), abs=1e-6)


@pytest.mark.parametrize("logger", TRACKER_BACKENDS)
def test_a_resumed_run_continues_its_curves_and_tables(logger, run, tiny_job, odd_reward, tmp_path):
    job = [*tiny_job, "data=arithmetic", odd_reward, "eval_every=2", "save_every=2", "trainer.bf16=false"]
    run(*job, f"logger={logger}", "output_dir=run")
    run(*job, f"logger={logger}", "output_dir=run", "steps=4", "trainer.resume_from_checkpoint=true")
    tracker_data = read_tracker_data(logger, tmp_path / "run", tmp_path)
    assert_same_curves(tracker_data, tmp_path / "run")
    assert [step for step, _ in tracker_data.curves["train/reward"]] == [1, 2, 3, 4]
    for record in read_jsonl(tmp_path / "run" / "completions.jsonl"):
        if record["split"] == "held_out" or record["step"] == 1:
            assert record["prompt"][-1]["content"] in tracker_data.tables
            assert record["completion"] in tracker_data.tables

    run(*job, "output_dir=plain", "steps=4", "seed=0")
    assert drop_time_metrics(read_jsonl(tmp_path / "plain" / "metrics.jsonl")) == drop_time_metrics(
        read_jsonl(tmp_path / "run" / "metrics.jsonl")
    )


@pytest.mark.parametrize("logger", ["tensorboard", "trackio"])  # offline, wandb cannot know which steps it has received
def test_repeated_steps_are_logged_once(logger, run, tiny_job, odd_reward, tmp_path):
    job = [*tiny_job, "data=arithmetic", odd_reward, "steps=4", "save_every=2", f"logger={logger}", "output_dir=run"]
    run(*job)
    for deleted in ("model", "checkpoint-4"):
        shutil.rmtree(tmp_path / "run" / deleted)
    RunDirectory(tmp_path / "run").write_status(is_finished=False)  # as after a crash during the last save
    run(*job)
    assert [step for step, _ in read_tracker_data(logger, tmp_path / "run", tmp_path).curves["train/reward"]] == [
        1,
        2,
        3,
        4,
    ]


@pytest.mark.slow
def test_a_sweep_is_one_tracker_group_without_its_learning_rate_trials(run, tiny_job, odd_reward, tmp_path):
    sweep = [
        "-m",
        "seed=0,1",
        "learning_rate=[1e-3,1e-2]",
        "max_learning_rate_trials=2",
        "save_every=0",
        "output_dir=my-sweep",
    ]
    run(*sweep, *tiny_job, "data=arithmetic", odd_reward, "logger=wandb")
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 2
    for job in "01":
        tracker_data = read_tracker_data("wandb", tmp_path / "my-sweep" / job, tmp_path)
        assert tracker_data.group == "my-sweep"
        assert_same_curves(tracker_data, tmp_path / "my-sweep" / job)


def test_a_logger_added_on_resume_does_not_split_the_run_group(run, tiny_job, tmp_path):
    job = [*tiny_job, "data=arithmetic", "save_every=2"]
    run(*job, "output_dir=a", "steps=4", "seed=1")
    run(*job, "output_dir=b")
    run(*job, "output_dir=b", "steps=4", "trainer.resume_from_checkpoint=true", "logger=trackio", "logger.group=mine")
    tracker_data = read_tracker_data("trackio", tmp_path / "b", tmp_path)
    assert (tracker_data.group, [step for step, _ in tracker_data.curves["train/reward"]]) == ("mine", [3, 4])
    assert len(compare_runs([tmp_path / "a", tmp_path / "b"]).groups) == 1


@pytest.mark.slow
def test_wandb_logs_offline_when_its_server_is_unreachable(model_path, tmp_path, monkeypatch, capsys):
    settings = {
        "MODE": "online",
        "API_KEY": "0" * 40,
        "BASE_URL": f"http://127.0.0.1:{find_free_port()}",
        "INIT_TIMEOUT": "1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    make_trainer("gpg", model_path(), tmp_path / "run", logger="wandb").train()
    assert "wandb is logging offline" in capsys.readouterr().err
    assert len(read_tracker_data("wandb", tmp_path / "run", tmp_path).curves["train/reward"]) == 1


def test_a_tracker_that_fails_to_start_does_not_stop_training(model_path, tmp_path, capsys):
    (tmp_path / "tensorboard").write_text("a file in place of the log directory")
    make_trainer("gpg", model_path(), tmp_path, logger="tensorboard").train()
    assert "warning: tensorboard failed" in capsys.readouterr().err
    assert (tmp_path / "model").exists()


def test_a_killed_tracker_does_not_stop_training(model_path, tmp_path, capsys):
    class KillWandbCallback(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            for child in psutil.Process().children():
                if "wandb" in child.name():
                    child.kill()
                    child.wait()

    arguments = {"callbacks": [KillWandbCallback()]}
    make_trainer(
        "gpg", model_path(), tmp_path / "run", trainer_arguments=arguments, logger="wandb", max_steps=3
    ).train()
    assert capsys.readouterr().err.count("warning: wandb failed") == 1
    assert len(read_jsonl(tmp_path / "run" / "metrics.jsonl")) == 3


def test_a_completion_is_escaped_in_tensorboard(tmp_path):
    backend = TensorBoardBackend(TrackedRun("id", "name", None, None, {}, tmp_path, 0))
    text = "<think>a | b\n\n![x](http://127.0.0.1/x.png) **c**</td></table>\n\n<img src=x>"
    backend.log(1, {}, {"completions/train": pd.DataFrame({"completion": [text]})})
    backend.close(failed=False)
    html = markdown_to_safe_html(read_tensorboard(tmp_path, "id", tmp_path).tables)
    assert "&lt;think&gt;a | b" in html
    assert not any(tag in html for tag in ("<img", "<strong", "<a "))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("logger=wand", "Did you mean 'wandb'"),
        ("logger.project=mine", "no effect with logger=none"),
        ("logger=tensorboard logger.group=mine", "no effect with logger=tensorboard"),
        ("logger=wandb trainer.trackio_space_id=me/a", "no effect with logger=wandb"),
        ("logger=wandb trainer.report_to=wandb", "log every metric twice"),
        ("logger=wandb logger.project=a trainer.project=b", "same setting"),
    ],
)
def test_a_tracker_setting_without_effect_is_rejected(overrides, message, run):
    with pytest.raises(SystemExit, match=message):
        run("model.name=no/such-model", *overrides.split())


@pytest.fixture
def started_space_ids(monkeypatch):
    """Serve a Hub on loopback with a few Spaces and buckets, and list the Spaces that Trackio is started with."""
    app, space_ids = Flask("hub"), []
    is_private = {"spaces/me/public": False, "spaces/me/private": True, "spaces/me/public-storage": True}
    is_private |= {"buckets/me/public-storage": False, "buckets/me/private": True}

    @app.route("/api/<path:path>")
    def respond(path):
        path, name = path.removesuffix("/runtime"), "/".join(path.split("/")[1:3])
        if path == "whoami-v2":
            return {"name": "me"}
        if name == "me/unreachable":
            return {}, 400
        if path not in is_private:
            return {}, 404, {"X-Error-Code": "RepoNotFound"}
        volumes = [{"type": "bucket", "source": name, "mountPath": "/data"}]
        details = {"createdAt": "2026-01-01T00:00:00.000Z", "size": 0, "totalFiles": 0}
        runtime = {"stage": "RUNNING", "volumes": volumes}
        return {"id": name, "private": is_private[path]} | details | runtime

    def record_start(*arguments, space_id, **options):
        space_ids.append(space_id)
        raise ConnectionError("The test's Hub does not host Spaces.")

    server = make_server("127.0.0.1", 0, app)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("HF_TOKEN", "dummy")
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{server.port}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("trackio.init", record_start)
    yield space_ids
    server.shutdown()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trackio_space_id": "public"}, "trackio_space_id=public is a public Space"),
        ({}, "TRACKIO_SPACE_ID=me/public is a public Space"),
        ({"trackio_space_id": "me/public-storage"}, "public bucket me/public-storage"),
        ({"trackio_space_id": "me/new", "trackio_bucket_id": "public-storage"}, "public bucket me/public-storage"),
    ],
)
def test_a_public_space_or_bucket_is_rejected(settings, message, started_space_ids, model_path, tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKIO_SPACE_ID", "me/public")
    with pytest.raises(InputError, match=message):
        make_trainer("gpg", model_path(), tmp_path, logger="trackio", **settings).train()
    assert not started_space_ids


@pytest.mark.parametrize(
    ("space_id", "private", "is_started"),
    [("me/private", None, True), ("me/new", None, True), ("me/public", False, True), ("me/unreachable", None, False)],
)
def test_trackio_starts_only_with_a_space_known_to_be_allowed(
    space_id, private, is_started, started_space_ids, model_path, tmp_path
):
    settings = {"logger": "trackio", "trackio_space_id": space_id, "hub_private_repo": private}
    make_trainer("gpg", model_path(), tmp_path, **settings).train()
    assert started_space_ids == ([space_id] if is_started else [])
