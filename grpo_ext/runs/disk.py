"""Atomic writes and deletions of files and directories, and disk usage."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_TEMPORARY_SUFFIX, _DELETED_SUFFIX = ".draft", ".trash"


def get_free_bytes(path: Path) -> int:
    path = path.absolute()
    return shutil.disk_usage(next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())).free


def get_used_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in list_files(path))


def list_files(path: Path) -> list[Path]:
    return sorted(file for file in path.rglob("*") if file.is_file())


def format_size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"


def get_temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}{_TEMPORARY_SUFFIX}")


def commit_temporary_path(path: Path) -> None:
    """Flush the temporary path of `path` to disk and rename it to `path`, so that it survives a power failure."""
    temporary_path = get_temporary_path(path)
    for file in [temporary_path] if temporary_path.is_file() else list_files(temporary_path):
        fsync_path(file)
    if path.is_dir():
        remove_atomically(path)
    temporary_path.replace(path)
    if os.name == "posix":
        fsync_path(path.parent)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which is renamed to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_path(get_temporary_path(path))  # a killed process may have left one
    try:
        yield get_temporary_path(path)
        commit_temporary_path(path)
    finally:
        remove_path(get_temporary_path(path))


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_atomically(path: Path) -> None:
    """Rename `path` and then delete it, so that a partly deleted directory is never mistaken for a complete one."""
    remove_path(path.replace(path.with_name(f".{path.name}{_DELETED_SUFFIX}")))


def remove_temporary_paths(directory: Path) -> None:
    """Delete the temporary paths that a killed process left in `directory` during a write or a deletion."""
    for path in [*directory.glob(f".*{_TEMPORARY_SUFFIX}"), *directory.glob(f".*{_DELETED_SUFFIX}")]:
        remove_path(path)


def remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
