"""Identification of weights by their content, since the files at a path and the commit of a Hub id can change."""

import json
import math
from hashlib import file_digest
from pathlib import Path
from typing import Any

import xxhash
from transformers.utils import cached_file

from grpo_ext.runs.directory import compute_json_digest
from grpo_ext.validation import InputError

BASE_IDENTITY_FILE = "base_weights.json"  # saved with trained weights; identifies the initial weights
SNAPSHOT_DIRECTORY = "base_snapshot"  # holds a run's initial weights if they differ from those stored under their name
ADAPTER_KEY = "adapter"  # in that file, the identity of an adapter that the run started from
_WEIGHT_FILES = ("*.safetensors", "*model*.bin")
_CONFIG_FILES = ("config.json", "adapter_config.json")


def identify_model(name: str, revision: str | None) -> Any:
    """Return a value that changes with the weights or the config of the directory or Hub id `name`."""
    if Path(name).is_dir():
        return _hash_files(Path(name), (*_WEIGHT_FILES, *_CONFIG_FILES))
    return name, _get_commit(cached_file(name, "config.json", revision=revision))


def identify_base_model(name: str, revision: str | None) -> dict[str, str]:
    """Return the contents of `BASE_IDENTITY_FILE` for a model that was just loaded from `name`.

    The result is empty if `name` is neither a directory nor a cached Hub id.
    """
    if name and Path(name).is_dir():
        return {"digest": compute_json_digest(_hash_files(Path(name), _WEIGHT_FILES))}
    try:
        return {"commit": _get_commit(cached_file(name, "config.json", revision=revision, local_files_only=True))}
    except (OSError, ValueError):
        return {}


def identify_adapter(name: str, directory: str) -> dict[str, str]:
    """Return the identity of the adapter `name`, whose files are in `directory`."""
    return identify_base_model(name, None) if Path(name).is_dir() else {"commit": Path(directory).name}


def read_base_identity(directory: str | Path) -> dict[str, Any]:
    path = Path(directory, BASE_IDENTITY_FILE)
    return json.loads(path.read_bytes()) if path.is_file() else {}


def find_base_model(
    name: str, revision: str | None, trained_directory: str, identity: dict[str, Any] | None = None
) -> tuple[str, str | None]:
    """Return the current name and revision of the base model of the weights in `trained_directory`.

    `name` and `revision` are where the base model was loaded from when training started. To find their initial
    adapter instead, pass its `identity`.
    """
    identity, path = identity or read_base_identity(trained_directory), Path(name)
    if "path" in identity:
        candidates = [Path(trained_directory).parent / SNAPSHOT_DIRECTORY, Path(name := identity["path"])]
    elif not path.is_dir():
        return name, identity.get("commit", revision)
    else:  # extending a run moves its model/ to model-STEP/
        candidates = [path, *(path.parent.glob("model-*") if path.name == "model" else ())]
    if "digest" in identity:
        matches = (
            candidate
            for candidate in candidates
            if identify_base_model(str(candidate), None).get("digest") == identity["digest"]
        )
    elif len(candidates) == 1:
        return name, revision
    else:  # format version 1 may have no digest; the base is then the last candidate written before the weights
        trained_time = _get_write_time(Path(trained_directory))
        newest_first = sorted(candidates, key=_get_write_time, reverse=True)
        matches = (candidate for candidate in newest_first if _get_write_time(candidate) < trained_time)
    if (base := next(matches, None)) is None:
        raise InputError(f"{name} no longer holds the weights that this run started from. Restore them to that path.")
    return str(base), revision


def _get_write_time(directory: Path) -> float:
    return max((path.stat().st_mtime for path in directory.glob("*.safetensors")), default=math.inf)


def _get_commit(cached_path: str) -> str:
    """Return the commit of `cached_path`. The Hub's cache stores each commit in a directory that is named after it."""
    return Path(cached_path).parent.name


def _hash_files(directory: Path, patterns: tuple[str, ...]) -> list[str]:
    return [_hash_file(path) for pattern in patterns for path in sorted(directory.glob(pattern))]


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[type-var]
