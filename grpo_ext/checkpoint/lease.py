"""Exclusive write access to a `remote_dir`, without atomic operations or synchronized clocks.

A process writes its own lease file and then lists the directory, so of two that race, at least one sees the other.
The lease file is written once and only its heartbeat is rewritten, so a revoked lease cannot reappear.
"""

import json
import logging
import socket
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any
from uuid import uuid4

import psutil

from grpo_ext.checkpoint.remote import RemoteStorage
from grpo_ext.validation import InputError, TrainingStoppedError

logger = logging.getLogger(__name__)

LEASE_TIMEOUT = 60.0  # seconds without a heartbeat after which another process may revoke the lease
_HEARTBEATS_PER_TIMEOUT = 6
_LEASE_PREFIX, _HEARTBEAT_PREFIX = ".lease-", ".heartbeat-"


class LeaseLostError(TrainingStoppedError):
    """Another process has revoked this process's lease."""


class RemoteLease:
    def __init__(self, url: str, output_directory: Path) -> None:
        """Create an unacquired lease on `url`. The caller must lock `output_directory` while it holds the lease."""
        self._remote, self._id = RemoteStorage(url), uuid4().hex
        self._owner = {
            "host": socket.gethostname(),
            "boot_time": psutil.boot_time(),
            "output_dir": str(output_directory.resolve()),
        }
        self._released = threading.Event()
        self._thread: threading.Thread | None = None

    def acquire(self) -> None:
        """Revoke expired leases and acquire a new one. Raise InputError if another process holds an active lease."""
        for lease_id in self._list_other_leases():
            owner = self._read_owner(lease_id)
            if owner != self._owner:  # the lock on `output_dir` proves that an equal owner has exited
                self._wait_for_expiry(lease_id, owner)
            self._delete_lease(lease_id)
        self._remote.write_bytes(_LEASE_PREFIX + self._id, json.dumps(self._owner).encode())
        if other_ids := self._list_other_leases():
            self._delete_lease(self._id)
            raise self._make_in_use_error(self._read_owner(other_ids[0]))
        self._thread = threading.Thread(target=self._send_heartbeats, daemon=True)
        self._thread.start()

    def verify(self) -> None:
        """Raise LeaseLostError unless this process still holds the lease."""
        if self._released.is_set() or _LEASE_PREFIX + self._id not in self._remote.list_names():
            raise LeaseLostError(
                f"Another run has taken over remote_dir={self._remote.url}, so this run no longer writes to it. "
                f"The files in {self._owner['output_dir']} are intact. To resume from them, choose another remote_dir."
            )

    def release(self) -> None:
        """Delete the lease. If the storage is unreachable, the lease expires instead."""
        self._released.set()
        thread, self._thread = self._thread, None
        if thread is not None:
            thread.join(LEASE_TIMEOUT / _HEARTBEATS_PER_TIMEOUT)
            with suppress(Exception):  # each storage client has its own exception types
                self._delete_lease(self._id)

    def _send_heartbeats(self) -> None:
        for index in count(1):
            if self._released.wait(LEASE_TIMEOUT / _HEARTBEATS_PER_TIMEOUT):
                return
            with suppress(Exception):  # the uploader reports an outage
                # fsspec caches a client for each thread, which matters where clients are not thread-safe.
                RemoteStorage(self._remote.url).write_bytes(_HEARTBEAT_PREFIX + self._id, str(index).encode())

    def _wait_for_expiry(self, lease_id: str, owner: dict[str, Any]) -> None:
        logger.info(
            f"remote_dir={self._remote.url} is leased to {_describe_owner(owner)}; "
            f"waiting up to {LEASE_TIMEOUT:g} seconds to see whether that run is still active"
        )
        heartbeat, deadline = self._remote.read_bytes(_HEARTBEAT_PREFIX + lease_id), time.monotonic() + LEASE_TIMEOUT
        while time.monotonic() < deadline:
            time.sleep(LEASE_TIMEOUT / _HEARTBEATS_PER_TIMEOUT / 4)
            latest_heartbeat = self._remote.read_bytes(_HEARTBEAT_PREFIX + lease_id)
            if lease_id not in self._list_other_leases():
                return
            if latest_heartbeat != heartbeat:
                raise self._make_in_use_error(owner)

    def _list_other_leases(self) -> list[str]:
        lease_ids = [
            name.removeprefix(_LEASE_PREFIX) for name in self._remote.list_names() if name.startswith(_LEASE_PREFIX)
        ]
        return [lease_id for lease_id in lease_ids if lease_id != self._id]

    def _read_owner(self, lease_id: str) -> dict[str, Any]:
        with suppress(ValueError):  # the lease file is partly written, or was just deleted
            return json.loads(self._remote.read_bytes(_LEASE_PREFIX + lease_id) or b"")
        return {}

    def _delete_lease(self, lease_id: str) -> None:
        for prefix in (_LEASE_PREFIX, _HEARTBEAT_PREFIX):
            self._remote.delete_file(prefix + lease_id)

    def _make_in_use_error(self, owner: dict[str, Any]) -> InputError:
        return InputError(
            f"remote_dir={self._remote.url} is in use by {_describe_owner(owner)}; stop that run, or choose another "
            "remote_dir."
        )


def _describe_owner(owner: dict[str, Any]) -> str:
    return f"the run in {owner['output_dir']} on {owner['host']}" if owner else "another run"
