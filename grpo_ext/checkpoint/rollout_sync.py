"""The incremental copy of a run's stored rollouts to and from its remote copy."""

import json
import logging
from contextlib import suppress
from pathlib import Path

from grpo_ext.checkpoint.remote import RemoteStorage, compute_checksums
from grpo_ext.runs.rollouts import ROLLOUT_FILE_NAME, list_rollout_files

logger = logging.getLogger(__name__)


class RolloutSync:
    """Mirrors `directory`. A manifest of MD5 digests identifies the steps that a resumed run has written again."""

    def __init__(self, remote: RemoteStorage, directory: Path) -> None:
        self._remote, self._directory = remote, directory
        self._manifest_name = f"{directory.name}/.manifest.json"  # Parquet readers skip hidden files
        self._digests: dict[tuple[str, int], str] = {}  # by file name and modification time

    def upload_changes(self) -> None:
        if not self._directory.is_dir():  # deleting the local directory does not delete its copy
            return
        remote_digests, local_digests = self._read_manifest(), self._compute_local_digests()
        for name, digest in list(local_digests.items()):
            try:
                if remote_digests.get(name) != digest:
                    self._remote.upload_file(self._directory / name, f"{self._directory.name}/{name}")
            except FileNotFoundError:
                if (self._directory / name).exists():
                    raise
                del local_digests[name]  # training has thinned it since it was listed
        for name in remote_digests.keys() - local_digests.keys():
            self._remote.delete_file(f"{self._directory.name}/{name}")
        if local_digests != remote_digests:
            self._remote.write_bytes(self._manifest_name, json.dumps(local_digests).encode())

    def download_changes(self) -> None:
        remote_digests, local_digests = self._read_manifest(), self._compute_local_digests()
        for name, digest in remote_digests.items():
            if local_digests.get(name) != digest:
                path = self._directory / name
                with suppress(FileNotFoundError):  # it was thinned after the manifest was written
                    self._remote.download_file(path, f"{self._directory.name}/{name}")
                    if self._compute_digest(path) != digest:
                        logger.warning(f"in remote_dir={self._remote.url}, {name} does not match its checksum")
                        path.unlink()

    def _read_manifest(self) -> dict[str, str]:
        try:
            digests = json.loads(self._remote.read_bytes(self._manifest_name) or b"{}")
        except ValueError:
            return {}
        return {name: digest for name, digest in digests.items() if ROLLOUT_FILE_NAME.fullmatch(name)}

    def _compute_local_digests(self) -> dict[str, str]:
        digests = {}
        for name in list_rollout_files(self._directory).values():
            with suppress(FileNotFoundError):
                digests[name] = self._compute_digest(self._directory / name)
        return digests

    def _compute_digest(self, path: Path) -> str:
        if (key := (path.name, path.stat().st_mtime_ns)) not in self._digests:
            self._digests[key] = compute_checksums(path.open("rb"))[0]
        return self._digests[key]
