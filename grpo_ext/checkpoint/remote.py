"""Storage for a run's copy at an fsspec URL.

Object stores cannot rename, so a manifest, which is written last, marks a directory as complete.
"""

import hashlib
import json
import re
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import fsspec
import yaml

from grpo_ext.runs import disk
from grpo_ext.validation import InputError

_MANIFEST_FILE = "manifest.json"
REMOTE_MARKER_FILE = ".remote-copy"  # a remote directory without this file is never pruned or overwritten
_MULTIPART_CHUNK_BYTES = 50 * 2**20  # s3fs uploads a large file in parts of this size


class ChecksumError(OSError):
    """A transferred file differs from the original."""


class RemoteStorage:
    def __init__(self, url: str, verify_lease: Callable[[], None] = lambda: None) -> None:
        """Connect to `url`. `verify_lease` is called before each write or deletion, and raises to prevent it."""
        self.url, self._verify_lease = url, verify_lease
        with self.translate_errors():
            self.fs, root = fsspec.url_to_fs(url)
        self.root = root.rstrip("/")
        self._is_object_store = self.fs.async_impl  # an object store has no directories, and its writes are atomic

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert any storage error to InputError, for use before training. Each client has its own exception types."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"remote_dir={self.url} cannot be used: {type(error).__name__}: {error}. Check the URL and your "
                "credentials; s3:// needs the s3fs package, and gs:// needs gcsfs."
            ) from error

    def list_names(self) -> list[str]:
        self.fs.invalidate_cache()
        try:
            paths = self.fs.ls(self.root, detail=False)
        except FileNotFoundError:
            return []
        return [PurePosixPath(path).name for path in paths if path.strip("/") != self.root.strip("/")]

    def read_config(self) -> dict[str, Any]:
        if "config.yaml" not in self.list_names():
            return {}
        return yaml.safe_load(self.fs.cat_file(self._get_path("config.yaml")))

    def list_complete_directories(self) -> dict[str, int]:
        """Return the step of each complete checkpoint and model, by directory name."""
        steps_by_name = {}
        for name in self.list_names():
            if re.fullmatch(r"checkpoint-\d+|model(-\d+)?", name):
                with suppress(FileNotFoundError, json.JSONDecodeError):
                    steps_by_name[name] = self._read_manifest(name)["step"]
        return steps_by_name

    def write_marker(self) -> None:
        """Write `REMOTE_MARKER_FILE`, which also verifies that the URL is writable."""
        self.write_bytes(REMOTE_MARKER_FILE, b"grpo_ext keeps a copy of a run here.\n")

    def read_bytes(self, name: str) -> bytes | None:
        """Return the content of the file `name`, or None if it does not exist."""
        self.fs.invalidate_cache()
        try:
            return self.fs.cat_file(self._get_path(name))
        except FileNotFoundError:
            return None

    def write_bytes(self, name: str, content: bytes) -> None:
        self._verify_lease()
        self._make_directory(self._get_path(name).rpartition("/")[0])
        self.fs.pipe_file(self._get_path(name), content)

    def delete_file(self, name: str) -> None:
        """Delete the file `name` if it exists."""
        self.fs.invalidate_cache()
        if self.fs.exists(self._get_path(name)):
            self._verify_lease()
            with suppress(FileNotFoundError):
                self.fs.rm_file(self._get_path(name))

    def upload_file(self, source: Path, name: str) -> None:
        """Upload `source` as `name`. A failed upload leaves the previous version intact."""
        if self._is_object_store:
            self._upload_and_verify(source, name)
        else:
            temporary_name = disk.get_temporary_path(Path(name)).as_posix()
            self._upload_and_verify(source, temporary_name)
            self.fs.mv(self._get_path(temporary_name), self._get_path(name))

    def upload_directory(self, source: Path, step: int) -> None:
        self.delete_directory(source.name)
        files = {file.relative_to(source).as_posix(): file for file in disk.list_files(source)}
        digests = {name: self._upload_and_verify(file, f"{source.name}/{name}") for name, file in files.items()}
        self.write_bytes(f"{source.name}/{_MANIFEST_FILE}", json.dumps({"step": step, "md5": digests}).encode())

    def download_file(self, target: Path, name: str) -> None:
        with disk.write_atomically(target) as temporary_path:
            self.fs.get_file(self._get_path(name), str(temporary_path))

    def download_directory(self, target: Path) -> None:
        with disk.write_atomically(target) as temporary_path:
            for name, digest in self._read_manifest(target.name)["md5"].items():
                if not (file := temporary_path / name).resolve().is_relative_to(temporary_path.resolve()):
                    raise ChecksumError(f"the manifest of {target.name} lists {name}, which is outside that directory")
                file.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):
                    self.fs.get_file(self._get_path(f"{target.name}/{name}"), str(file))
                if not file.exists() or compute_checksums(file.open("rb"))[0] != digest:
                    raise ChecksumError(f"{target.name}/{name} is missing or does not match its checksum")

    def delete_manifest(self, name: str) -> None:
        """Mark the directory `name` as incomplete by deleting its manifest."""
        self.delete_file(f"{name}/{_MANIFEST_FILE}")

    def delete_directory(self, name: str) -> None:
        self._verify_lease()
        self.delete_manifest(name)
        for path in self.fs.find(self._get_path(name)):
            self.fs.rm_file(path)
        if not self._is_object_store and self.fs.exists(self._get_path(name)):
            self.fs.rm(self._get_path(name), recursive=True)

    def _upload_and_verify(self, source: Path, name: str) -> str:
        """Upload `source` as `name`, verify the copy, and return its MD5 digest.

        The copy is read back only if the checksum that the store reports does not match.
        """
        path, expected = self._get_path(name), compute_checksums(source.open("rb"))
        self._verify_lease()
        self._make_directory(path.rpartition("/")[0])
        self.fs.put_file(str(source), path)
        self.fs.invalidate_cache()
        info = self.fs.info(path)
        reported = str(info.get("md5Hash") or info.get("ETag")).strip('"')
        if reported not in expected and compute_checksums(self.fs.open(path, "rb"))[0] != expected[0]:
            raise ChecksumError(f"the uploaded copy of {name} does not match its checksum")
        return expected[0]

    def _make_directory(self, path: str) -> None:
        if not self._is_object_store:  # in an object store, `makedirs` would create a mistyped bucket
            self.fs.makedirs(path, exist_ok=True)

    def _read_manifest(self, name: str) -> dict[str, Any]:
        return json.loads(self.fs.cat_file(self._get_path(f"{name}/{_MANIFEST_FILE}")))

    def _get_path(self, name: str) -> str:
        return f"{self.root}/{name}"


def compute_checksums(file: BinaryIO) -> tuple[str, str, str]:
    """Return the MD5 of `file` as hex, as base64 (Google Cloud Storage), and as a multipart ETag (S3)."""
    md5 = partial(hashlib.md5, usedforsecurity=False)
    total, parts = md5(), []
    with file:
        while part := file.read(_MULTIPART_CHUNK_BYTES):
            total.update(part)
            parts.append(md5(part).digest())
    return total.hexdigest(), b64encode(total.digest()).decode(), f"{md5(b''.join(parts)).hexdigest()}-{len(parts)}"
