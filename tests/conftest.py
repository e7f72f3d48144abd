import gc
import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

# The Hub, wandb and trackio clients read these variables on import.
_LOG_ROOT = TemporaryDirectory()
os.environ |= {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "WANDB_BASE_URL": "http://127.0.0.1:9"}
os.environ |= dict.fromkeys(("TRACKIO_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), _LOG_ROOT.name)
for _name in ("TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL"):
    os.environ.pop(_name, None)
if Path("/dev/shm").is_dir() and shutil.disk_usage("/dev/shm").free > 2**32:
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/dev/shm")  # on a disk, fsync takes 5% of the tests' time
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # workers with a thread for each core would stall each other

import pytest

MARKER_DIRECTORIES = {"gpu": "gpu", "vllm": "vllm_engine"}  # the markers whose tests may use a GPU


def get_selected_marker(config):
    """Return the key of `MARKER_DIRECTORIES` that `-m` restricts the run to, or None."""
    marker = config.getoption("markexpr").strip().partition(" and ")[0]
    return marker if marker in MARKER_DIRECTORIES else None


def pytest_configure(config):
    """CUDA and Triton read these variables once, so no conftest.py may import the libraries at module level."""
    marker = get_selected_marker(config)
    if marker == "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    elif marker is None:  # these tests are written for a CPU, and start several processes
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TRITON_INTERPRET"] = "0" if marker else "1"


@pytest.hookimpl(wrapper=True)
def pytest_xdist_auto_num_workers(config):
    # The vLLM tests share engines through module-scoped fixtures, which each worker would start again.
    return min((yield), {"gpu": 8, "vllm": 1}.get(get_selected_marker(config), 4))


def pytest_ignore_collect(collection_path, config):
    """Under `-m gpu` or `-m vllm`, ignore the other test modules, whose dependencies may not be installed."""
    directory = MARKER_DIRECTORIES.get(get_selected_marker(config))
    if directory and collection_path.is_file() and collection_path.parent != Path(__file__).with_name(directory):
        return True
    return None


def pytest_collection_finish():
    gc.freeze()  # as in tiny.py, now that every test's libraries are loaded


@pytest.fixture(scope="module", autouse=True)
def freeze_surviving_objects():
    """Exclude lazily imported libraries and cached objects from the garbage collection that every trainer runs."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    """Return a function from an architecture to the directory of a tiny random model and its tokenizer."""
    from helpers.tiny import build_model, build_tokenizer

    root = tmp_path_factory.mktemp("models")

    def get_model_path(architecture="llama"):
        directory = root / architecture
        if not directory.exists():
            build_model(architecture).save_pretrained(directory)
            build_tokenizer().save_pretrained(directory)
        return str(directory)

    return get_model_path


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Return a function that runs a command, by default `train`, in this process and a temporary directory."""
    from grpo_ext import train

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run_command(*arguments, command=train):
        monkeypatch.setattr(sys, "argv", [command.__name__, *arguments])
        command.main()

    return run_command


@pytest.fixture
def odd_reward(tmp_path):
    """Return the override for an accuracy function that scores about half of a tiny model's completions as correct."""
    (tmp_path / "odd.py").write_text(
        "def odd(completion_ids, **kwargs):\n    return [sum(ids) % 2 for ids in completion_ids]\n"
    )
    return "reward.accuracy.function=odd.py:odd"


@pytest.fixture
def tiny_job(model_path):
    sizes = "steps=2 prompts_per_step=2 num_generations=3 max_completion_length=6 data.eval_size=4"
    return [f"model.name={model_path()}", *sizes.split()]
