"""Optional files of a model, in a directory or on the Hub."""

from pathlib import Path

from huggingface_hub import snapshot_download
from transformers.utils import cached_file

ADAPTER_CONFIG_FILE = "adapter_config.json"
_ADAPTER_FILES = ["adapter_*", "*.json", "*.jinja", "*.txt", "*.model"]  # including a tokenizer's


def find_model_file(name: str, file_name: str, revision: str | None) -> Path | None:
    """Return the local path of `file_name` in the directory or Hub id `name`, or None if it cannot be found."""
    try:
        return Path(cached_file(name, file_name, revision=revision))
    except (OSError, ValueError):  # the latter for a name that is neither a directory nor a valid Hub id
        return None


def find_adapter_directory(name: str, revision: str | None) -> Path | None:
    """Return the local directory of the PEFT adapter `name`, or None if `name` is not an adapter."""
    if find_model_file(name, ADAPTER_CONFIG_FILE, revision) is None:
        return None
    if Path(name).is_dir():
        return Path(name)
    return Path(snapshot_download(name, revision=revision, allow_patterns=_ADAPTER_FILES, ignore_patterns="*/*"))
