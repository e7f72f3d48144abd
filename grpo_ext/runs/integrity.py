"""Checksums and format checks that detect a corrupt checkpoint before any of it is loaded."""

import json
import zipfile
from functools import lru_cache
from pathlib import Path

import xxhash
from safetensors import SafetensorError, safe_open

from grpo_ext.runs import disk

CHECKSUMS_FILE = "checksums.json"
_CHUNK_BYTES = 2**20
_TRAINING_STATE_FILES = ("optimizer.pt", "scheduler.pt")  # `save_only_model` omits both


def write_checksums(directory: Path) -> None:
    """Record the checksum of each file in `directory`."""
    checksums = {file.relative_to(directory).as_posix(): _compute_checksum(file) for file in disk.list_files(directory)}
    (directory / CHECKSUMS_FILE).write_text(json.dumps({"xxh3_64": checksums}, indent=2) + "\n", encoding="utf-8")


def find_corruption(checkpoint: Path, weights_only: bool = False) -> str | None:
    """Return a clause that names the first missing or corrupt file of `checkpoint`, or None if it is intact."""
    try:
        checksums = _read_checksums(checkpoint)
    except ValueError:
        return f"{checkpoint / CHECKSUMS_FILE} is damaged"
    for name, checksum in checksums.items():
        if weights_only and not name.endswith(".safetensors"):
            continue
        if not (file := checkpoint / name).is_file():
            return f"{file} is missing"
        status = file.stat()
        if not _is_intact(file.absolute(), checksum, (status.st_ino, status.st_size, status.st_ctime_ns)):
            return f"{file} is damaged"
    return None


def find_newest_intact_checkpoint(checkpoints: list[Path]) -> tuple[Path | None, dict[Path, str]]:
    """Return the last intact checkpoint in `checkpoints`, and a description of each corrupt one after it."""
    corrupt_checkpoints: dict[Path, str] = {}
    for checkpoint in reversed(checkpoints):
        if (corruption := find_corruption(checkpoint)) is None:
            return checkpoint, corrupt_checkpoints
        corrupt_checkpoints[checkpoint] = corruption
    return None, corrupt_checkpoints


def _read_checksums(checkpoint: Path) -> dict[str, str | None]:
    """Return the checksum of each expected file, or None for each if `checkpoint` has no `CHECKSUMS_FILE`.

    That file is optional in format version 1.
    """
    if (checkpoint / CHECKSUMS_FILE).exists():
        return json.loads((checkpoint / CHECKSUMS_FILE).read_bytes()).get("xxh3_64", {})
    names = sorted(file.name for file in checkpoint.iterdir() if file.is_file())
    expected_names = []
    if shard := next(checkpoint.glob("model-*-of-*.safetensors"), None):
        shard_count = int(shard.stem.rpartition("-")[2])
        expected_names += [f"model-{index:05d}-of-{shard_count:05d}.safetensors" for index in range(1, shard_count + 1)]
        expected_names.append("model.safetensors.index.json")
    elif any(name.startswith("adapter_") for name in names):
        expected_names += ["adapter_config.json", "adapter_model.safetensors"]
    else:
        expected_names.append("model.safetensors")
    if any(name in names for name in _TRAINING_STATE_FILES):
        expected_names += _TRAINING_STATE_FILES
    return dict.fromkeys(expected_names + names)


@lru_cache(maxsize=256)
def _is_intact(file: Path, checksum: str | None, file_version: tuple[int, ...]) -> bool:
    """Verify `file` against `checksum`, or else against its own format. Each `file_version` is read only once."""
    if checksum is not None:
        return _compute_checksum(file) == checksum
    try:
        if file.suffix == ".json":
            json.loads(file.read_bytes())
        elif file.suffix == ".safetensors":
            with safe_open(file, "numpy"):
                pass
        elif file.suffix in (".pt", ".pth"):
            with zipfile.ZipFile(file) as archive:
                return archive.testzip() is None
    except (ValueError, EOFError, SafetensorError, zipfile.BadZipFile):
        return False
    return True


def _compute_checksum(file: Path) -> str:
    checksum = xxhash.xxh3_64()
    with file.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            checksum.update(chunk)
    return checksum.hexdigest()
