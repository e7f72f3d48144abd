"""Tests of the remote copy, on loopback emulators of S3 and Google Cloud Storage behind a proxy that can fail."""

import os
import select
import shutil
import socket
import socketserver
import threading
from pathlib import Path

import fsspec
import pyarrow.parquet as pq
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem

from grpo_ext.checkpoint.remote import RemoteStorage
from grpo_ext.checkpoint.store import RunStore
from grpo_ext.trainers import GPGConfig
from grpo_ext.validation import InputError, TrainingStoppedError
from helpers.checkpoints import (
    EVERY_STEP,
    StepActionCallback,
    list_checkpoint_steps,
    raise_keyboard_interrupt,
    read_directory_contents,
)
from helpers.processes import find_free_port, mark_slow, start_torchrun, wait_for_process
from helpers.tiny import build_tiny_dataset, drop_time_metrics, flatten_weights, make_trainer, read_jsonl, run_trainer

os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"  # otherwise gcsfs queries Google's API for the bucket


class FailingProxy(socketserver.ThreadingTCPServer):
    """A TCP proxy that simulates an outage from 20,000 bytes after a request contains `outage_marker`.

    During the outage it closes every connection, and answers new ones with HTTP 403.
    """

    daemon_threads = True
    outage_marker = None

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), None)
        self.target_port, self.outage, self.request_rejected = target_port, threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client, address):
        if self.outage.is_set():
            client.recv(65536)
            client.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
            return self.request_rejected.set()  # without a response, the clients take a minute to time out
        with socket.create_connection(("127.0.0.1", self.target_port)) as server:
            request_bytes = b""
            while source := select.select([client, server], [], [])[0][0]:
                if not (data := source.recv(4096)) or self.outage.is_set():
                    return
                (server if source is client else client).sendall(data)
                if source is client:
                    request_bytes += data
                if (
                    self.outage_marker
                    and len(request_bytes.replace(b"%2F", b"/").partition(self.outage_marker)[2]) > 20_000
                ):
                    self.outage_marker = None
                    return self.outage.set()


@pytest.fixture(params=["s3", *mark_slow("gs")])
def store(request, monkeypatch):
    """Yield a `FailingProxy` whose `url` attribute points into an empty bucket."""
    port = find_free_port()
    proxy = FailingProxy(port)
    endpoint = f"http://127.0.0.1:{proxy.server_address[1]}"
    if request.param == "s3":
        from moto.server import ThreadedMotoServer

        server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
        options = {"key": "dummy", "secret": "dummy", "endpoint_url": endpoint}
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setitem(fsspec.config.conf, "s3", options | {"client_kwargs": {"region_name": "eu-west-1"}})
    else:
        from gcp_storage_emulator.server import create_server

        server = create_server("127.0.0.1", port, in_memory=True, default_bucket=f"b{port}")
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon", "endpoint_url": endpoint})
    server.start()
    if request.param == "s3":
        fsspec.filesystem("s3").mkdir(f"b{port}")
    proxy.url = f"{request.param}://b{port}/run"
    yield proxy
    proxy.shutdown()
    proxy.server_close()
    server.stop()


def make_settings(url, **overrides):
    held_out = {"trainer_arguments": {"eval_dataset": build_tiny_dataset(5)}, "eval_strategy": "steps", "eval_steps": 1}
    settings = {"max_steps": 6, "max_completion_length": 5, "remote_dir": url and str(url), "remote_timeout": 20}
    return EVERY_STEP | held_out | settings | overrides


def raise_stop_error():
    raise TrainingStoppedError("The machine is shutting down.")


def train_until_stopped(model, directory, url, step, **overrides):
    trainer = make_trainer("ppo", model, directory, **make_settings(url, **overrides))
    trainer.add_callback(StepActionCallback(step, raise_stop_error))
    with pytest.raises(TrainingStoppedError, match="shutting down"):
        trainer.train()


def test_a_new_machine_resumes_from_the_remote_copy(store, model_path, tmp_path):
    uninterrupted, expected = run_trainer("ppo", model_path(), tmp_path / "uninterrupted", **make_settings(None))
    train_until_stopped(model_path(), tmp_path / "first", store.url, 4)
    with pytest.raises(InputError, match=r"remote_dir=.* seed was 42 and is now 1"):
        run_trainer("ppo", model_path(), tmp_path / "other", **make_settings(store.url, seed=1))
    trainer = make_trainer("ppo", model_path(), tmp_path / "second", **make_settings(store.url))
    trainer.train()

    assert len(trainer.gradients) == 2 * 4  # two steps remained
    assert torch.equal(flatten_weights(trainer.model), flatten_weights(uninterrupted.model))
    assert drop_time_metrics(read_jsonl(tmp_path / "second" / "metrics.jsonl")) == drop_time_metrics(expected)
    assert pq.read_table(tmp_path / "second/rollouts").equals(pq.read_table(tmp_path / "uninterrupted/rollouts"))
    retained_steps = list_checkpoint_steps(tmp_path / "uninterrupted")
    assert RemoteStorage(store.url).list_complete_directories() == {"model": 6} | {
        f"checkpoint-{step}": step for step in retained_steps
    }
    assert list_checkpoint_steps(tmp_path / "second") == retained_steps
    with pytest.raises(InputError, match="finished"):
        run_trainer("ppo", model_path(), tmp_path / "third", **make_settings(store.url))
    for name in ("model/model.safetensors", "metrics.jsonl", "config.yaml"):
        assert (tmp_path / "third" / name).read_bytes() == (tmp_path / "second" / name).read_bytes()


def test_an_outage_during_an_upload_prunes_nothing_and_does_not_stop_training(store, model_path, tmp_path):
    job = make_settings(store.url, remote_timeout=0, eval_strategy="no", save_total_limit=1)
    store.outage_marker = b"checkpoint-2/optimizer.pt"
    trainer = make_trainer("ppo", model_path(), tmp_path / "run", **job)
    trainer.add_callback(StepActionCallback(1, lambda: trainer.checkpoint_callback.run_store.finish_upload()))
    trainer.add_callback(StepActionCallback(2, lambda: store.request_rejected.wait(30)))
    with pytest.raises(TrainingStoppedError, match="keeps failing"):
        trainer.train()
    assert list_checkpoint_steps(tmp_path / "run") == [1, 2, 3, 4, 5, 6]
    assert (tmp_path / "run" / "model").exists()

    store.outage.clear()
    assert "checkpoint-2" in RemoteStorage(store.url).list_names()
    assert RemoteStorage(store.url).list_complete_directories() == {"checkpoint-1": 1}
    with pytest.raises(InputError, match="finished"):
        run_trainer("ppo", model_path(), tmp_path / "run", **job)
    assert RemoteStorage(store.url).list_complete_directories() == {"checkpoint-6": 6, "model": 6}
    assert not {"checkpoint-1", "checkpoint-2"} & set(RemoteStorage(store.url).list_names())
    assert list_checkpoint_steps(tmp_path / "run") == [6]


def test_uploads_resume_after_an_outage(store, model_path, tmp_path):
    store.outage_marker = b"checkpoint-1/optimizer.pt"
    trainer = make_trainer("gpg", model_path(), tmp_path, **make_settings(store.url, eval_strategy="no"))
    trainer.add_callback(StepActionCallback(1, lambda: store.request_rejected.wait(30)))
    trainer.add_callback(StepActionCallback(4, store.outage.clear))
    trainer.train()
    assert store.request_rejected.is_set()
    assert RemoteStorage(store.url).list_complete_directories() == {"checkpoint-5": 5, "checkpoint-6": 6, "model": 6}


def test_a_corrupt_remote_checkpoint_is_skipped_for_the_previous_one(model_path, tmp_path, capsys):
    uninterrupted, _ = run_trainer("ppo", model_path(), tmp_path / "uninterrupted", **make_settings(None))
    train_until_stopped(model_path(), tmp_path / "first", tmp_path / "copy", 4)
    corrupt_file = tmp_path / "copy" / "checkpoint-4" / "critic.pt"
    corrupt_file.write_bytes(corrupt_file.read_bytes()[::-1])
    resumed, _ = run_trainer("ppo", model_path(), tmp_path / "second", **make_settings(tmp_path / "copy"))
    assert "skipping checkpoint-4" in capsys.readouterr().err
    assert torch.equal(flatten_weights(resumed.model), flatten_weights(uninterrupted.model))


def test_a_corrupt_upload_is_not_marked_complete(model_path, tmp_path):
    class CorruptingFileSystem(LocalFileSystem):
        protocol = "corrupting"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(str(path).removeprefix("corrupting://"))

        def put_file(self, source, target, **options):
            super().put_file(source, target, **options)
            if target.endswith("optimizer.pt") and "checkpoint-1" not in target:
                Path(target).write_bytes(Path(source).read_bytes()[::-1])

    fsspec.register_implementation("corrupting", CorruptingFileSystem, clobber=True)
    url = f"corrupting://{tmp_path}/copy"
    trainer = make_trainer(
        "gpg", model_path(), tmp_path / "run", **make_settings(url, remote_timeout=0, save_total_limit=1)
    )
    trainer.add_callback(StepActionCallback(1, lambda: trainer.checkpoint_callback.run_store.finish_upload()))
    with pytest.raises(TrainingStoppedError, match="does not match its checksum"):
        trainer.train()
    assert list_checkpoint_steps(tmp_path / "run") == [1, 2, 3, 4, 5, 6]
    assert RemoteStorage(url).list_complete_directories() == {"checkpoint-1": 1}


def test_a_finished_run_is_extended_on_a_new_machine(model_path, tmp_path):
    remote_path = tmp_path / "copy"
    run_trainer("gpg", model_path(), tmp_path / "first", **make_settings(remote_path, max_steps=2))
    first = (remote_path / "model" / "model.safetensors").read_bytes()
    extended_settings = make_settings(remote_path, max_steps=5, resume_from_checkpoint=True)
    trainer = make_trainer("gpg", model_path(), tmp_path / "second", **extended_settings)
    trainer.add_callback(
        StepActionCallback(
            3, lambda: (trainer.checkpoint_callback.run_store.finish_upload(), raise_keyboard_interrupt())
        )
    )
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    shutil.rmtree(tmp_path / "second")
    _, lines = run_trainer("gpg", model_path(), tmp_path / "third", **extended_settings)
    assert [line["step"] for line in lines if "loss" in line] == [1, 2, 3, 4, 5]
    assert (remote_path / "model-2" / "model.safetensors").read_bytes() == first
    assert RemoteStorage(str(remote_path)).list_complete_directories()["model"] == 5


def test_a_manually_copied_run_is_rejected_as_remote_dir_and_unchanged(model_path, tmp_path):
    train_until_stopped(model_path(), tmp_path / "manual_copy", None, 3)
    before = read_directory_contents(tmp_path / "manual_copy")
    with pytest.raises(InputError, match="make it the output_dir"):
        run_trainer("ppo", model_path(), tmp_path / "run", **make_settings(tmp_path / "manual_copy"))
    assert read_directory_contents(tmp_path / "manual_copy") == before


def test_a_remote_copy_with_no_intact_checkpoint_is_rejected_every_time(model_path, tmp_path):
    train_until_stopped(model_path(), tmp_path / "first", tmp_path / "copy", 3)
    for path in (tmp_path / "copy").glob("*/rng_state.pth"):
        path.unlink()
    before = read_directory_contents(tmp_path / "copy")
    for _ in range(2):
        with pytest.raises(InputError, match="is damaged"):
            run_trainer("ppo", model_path(), tmp_path / "second", **make_settings(tmp_path / "copy"))
    assert read_directory_contents(tmp_path / "copy") == before


def test_a_lower_checkpoint_limit_prunes_nothing_from_a_finished_run(model_path, tmp_path):
    remote_path = tmp_path / "copy"
    train_until_stopped(model_path(), tmp_path / "first", remote_path, 4, save_total_limit=None)
    run_trainer("ppo", model_path(), tmp_path / "second", **make_settings(remote_path, save_total_limit=None))
    with pytest.raises(InputError, match="finished"):
        run_trainer("ppo", model_path(), tmp_path / "third", **make_settings(remote_path, save_total_limit=1))
    assert list_checkpoint_steps(remote_path) == [1, 2, 3, 4, 5, 6]


def test_a_branch_resumes_before_its_first_checkpoint_and_on_a_new_machine(model_path, tmp_path):
    train_until_stopped(model_path(), tmp_path / "trunk", tmp_path / "trunk_copy", 2)
    branch = {"resume_from_checkpoint": str(tmp_path / "trunk" / "checkpoint-2")}
    with pytest.raises(InputError, match="choose another remote_dir"):
        run_trainer("ppo", model_path(), tmp_path / "a", **make_settings(tmp_path / "trunk_copy", **branch))
    train_until_stopped(model_path(), tmp_path / "a", None, 3, **branch)
    shutil.rmtree(tmp_path / "a" / "checkpoint-3")
    train_until_stopped(model_path(), tmp_path / "a", tmp_path / "copy", 4, **branch)
    shutil.rmtree(tmp_path / "trunk")
    _, lines = run_trainer("ppo", model_path(), tmp_path / "b", **make_settings(tmp_path / "copy", **branch))
    assert [line["step"] for line in lines if "loss" in line] == [3, 4, 5, 6]


@pytest.mark.slow
def test_each_sweep_job_gets_its_own_remote_copy_and_invalid_remote_dirs_are_rejected(run, tiny_job, tmp_path):
    job = ["data=arithmetic", "eval_every=0", *tiny_job]
    run("-m", "seed=0,1", "remote_dir=copy", *job)
    assert [RemoteStorage(f"copy/{index}").read_config()["seed"] for index in (0, 1)] == [0, 1]
    with pytest.raises(SystemExit, match="no run has uploaded"):
        run("remote_dir=copy", *job)
    with pytest.raises(SystemExit, match="must lie outside"):
        run("output_dir=run", "remote_dir=run/copy", *job)


def open_run(directory, url):
    """Return the context in which a machine with `directory` as its output_dir holds the run at `url`."""
    args = GPGConfig(output_dir=str(directory), remote_dir=str(url), use_cpu=True)
    return RunStore(args).acquire_run(None, {"resolved": {"args": args.to_dict()}})


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr("grpo_ext.checkpoint.lease.LEASE_TIMEOUT", 1.5)


def test_a_second_machine_is_rejected_until_the_first_has_exited(store, short_lease, tmp_path):
    with open_run(tmp_path / "first", store.url), pytest.raises(InputError, match=r"in use by the run in .*first on"):
        open_run(tmp_path / "second", store.url).__enter__()
    with open_run(tmp_path / "second", store.url):
        pass
    assert RemoteStorage(store.url).list_names() == [".remote-copy"]


def test_the_lease_of_a_killed_run_expires_and_does_not_delay_its_own_machine(short_lease, tmp_path, capsys):
    with open_run(tmp_path / "first", tmp_path / "copy"):
        shutil.copytree(tmp_path / "copy", tmp_path / "after_kill")
    for name, is_delayed in (("first", False), ("second", True)):
        shutil.copytree(tmp_path / "after_kill", tmp_path / "copy", dirs_exist_ok=True)
        with open_run(tmp_path / name, tmp_path / "copy"):
            assert ("waiting up to" in capsys.readouterr().out) == is_delayed
        assert not list((tmp_path / "copy").glob(".lease-*"))


def test_a_run_whose_lease_was_revoked_changes_nothing_in_the_copy(model_path, tmp_path):
    remote_path, expected = tmp_path / "copy", {}

    def revoke_lease():
        trainer.checkpoint_callback.run_store.finish_upload()
        for path in [*remote_path.glob(".lease-*"), *remote_path.glob(".heartbeat-*")]:
            path.unlink()
        expected.update(read_directory_contents(remote_path))

    job = make_settings(remote_path, max_steps=3, eval_strategy="no", save_total_limit=1)
    trainer = make_trainer("gpg", model_path(), tmp_path / "run", **job)
    trainer.add_callback(StepActionCallback(1, revoke_lease))
    with pytest.raises(TrainingStoppedError, match="has taken over remote_dir"):
        trainer.train()
    assert read_directory_contents(remote_path) == expected
    assert list_checkpoint_steps(tmp_path / "run")[:2] == [1, 2]


def test_a_corrupt_local_checkpoint_is_downloaded_again(model_path, tmp_path, capsys):
    job = {"max_steps": 2, "eval_strategy": "no"}
    train_until_stopped(model_path(), tmp_path / "run", tmp_path / "copy", 1, **job)
    (tmp_path / "run" / "checkpoint-1" / "optimizer.pt").write_bytes(b"")
    run_trainer("ppo", model_path(), tmp_path / "run", **make_settings(tmp_path / "copy", **job))
    assert f"resuming from {tmp_path / 'run' / 'checkpoint-1'}" in capsys.readouterr().out


def test_a_finished_copy_without_its_weights_is_not_trained_again(model_path, tmp_path):
    job = make_settings(tmp_path / "copy", max_steps=1, eval_strategy="no")
    run_trainer("gpg", model_path(), tmp_path / "first", **job)
    for name in ("model", "checkpoint-1"):
        shutil.rmtree(tmp_path / "copy" / name)
    before = read_directory_contents(tmp_path / "copy")
    with pytest.raises(InputError, match="finished"):
        run_trainer("gpg", model_path(), tmp_path / "second", **job)
    assert read_directory_contents(tmp_path / "copy") == before


def test_an_extension_interrupted_before_its_first_checkpoint_is_not_finished(model_path, tmp_path):
    job = make_settings(tmp_path / "copy", max_steps=1, eval_strategy="no")
    run_trainer("gpg", model_path(), tmp_path / "first", **job)
    job |= {"max_steps": 2, "resume_from_checkpoint": True}
    trainer = make_trainer("gpg", model_path(), tmp_path / "first", **job)
    trainer.add_callback(
        StepActionCallback(
            1, lambda: (trainer.checkpoint_callback.run_store.finish_upload(), raise_keyboard_interrupt())
        )
    )
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert [line["step"] for line in run_trainer("gpg", model_path(), tmp_path / "second", **job)[1]] == [1, 2]
    assert (
        RemoteStorage(str(tmp_path / "copy")).list_complete_directories().items() >= {"model-1": 1, "model": 2}.items()
    )


SLOW_STORAGE_COMMAND = """
import time
from fsspec.implementations.local import LocalFileSystem
from grpo_ext.train import main

def put_file_slowly(self, source, target, put_file=LocalFileSystem.put_file):
    time.sleep(40 if target.endswith("/model/model.safetensors") else 0)
    put_file(self, source, target)

LocalFileSystem.put_file = put_file_slowly
main()
"""


@pytest.mark.slow
def test_the_final_upload_may_exceed_ddp_timeout(tiny_job, tmp_path):
    (tmp_path / "command.py").write_text(SLOW_STORAGE_COMMAND)
    job = [*tiny_job, "data=arithmetic", "eval_every=0", "output_dir=run", "remote_dir=copy", "trainer.ddp_timeout=20"]
    status, output = wait_for_process(start_torchrun(2, "command.py", *job, cwd=tmp_path))
    assert status == 0, output
    assert RemoteStorage(str(tmp_path / "copy")).list_complete_directories()["model"] == 2
