import gc
import os

import pytest


def is_long_running(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return bool(parameters.get("compile_layers") or parameters.get("distributed"))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """xdist gives each worker a contiguous slice of `items`, shortest slices first. Start each with a long test."""
    worker_count = getattr(config, "workerinput", {}).get("workercount")
    if worker_count and all(item.get_closest_marker("gpu") for item in items):
        ordered = sorted(items, key=is_long_running, reverse=True)
        slices = sorted((ordered[index::worker_count] for index in range(worker_count)), key=len)
        items[:] = [item for worker_items in slices for item in worker_items]


@pytest.fixture(autouse=True)
def require_gpu(monkeypatch):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("no CUDA device is visible; run `pytest -m gpu` on a host that has one")
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a graph for each new shape of the reference passes
    yield
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)  # every later test would fail in this CUDA context, and xdist replaces a worker that exits
        raise
    gc.collect()  # a trainer's reference cycles hold its device memory


@pytest.fixture
def save_model(tmp_path):
    """Return a function that saves a tiny Llama with the given config values and returns its directory."""
    from helpers.tiny import build_model, build_tokenizer

    def save_tiny_model(**changes):
        directory = tmp_path / "initial_model"
        build_model(**changes).save_pretrained(directory)
        build_tokenizer().save_pretrained(directory)
        return str(directory)

    return save_tiny_model
