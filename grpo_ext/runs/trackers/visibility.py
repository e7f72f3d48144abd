"""Checks that keep prompts and reference answers out of a public Trackio Space or bucket."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import BucketNotFoundError, RepositoryNotFoundError

from grpo_ext.validation import InputError


def check_trackio_visibility(settings: Mapping[str, Any]) -> None:
    """Raise InputError if the trainer's `settings` send Trackio's data to an existing public Space or bucket.

    Trackio applies `private` only to what it creates. If the Hub cannot be queried, its client's error is raised.
    """
    uses_trackio = settings["logger"] == "trackio" or "trackio" in (settings["report_to"] or ())
    space_id = settings["trackio_space_id"] or os.environ.get("TRACKIO_SPACE_ID")
    if not uses_trackio or not space_id or settings["hub_private_repo"] is False:
        return
    api = HfApi()

    def qualify_name(name: str) -> str:
        return name if "/" in name else f"{api.whoami()['name']}/{name}"

    bucket_ids = [qualify_name(settings["trackio_bucket_id"])] if settings["trackio_bucket_id"] else []
    with suppress(RepositoryNotFoundError):
        space = api.space_info(qualify_name(space_id))
        if not space.private:
            key = "trackio_space_id" if settings["trackio_space_id"] else "TRACKIO_SPACE_ID"
            raise _make_public_error(f"{key}={space_id} is a public Space")
        if not bucket_ids:  # Trackio reuses the mounted bucket, which either API response may omit
            runtimes = filter(None, (space.runtime, api.get_space_runtime(space.id)))
            bucket_ids = [
                volume.source for runtime in runtimes for volume in runtime.volumes or () if volume.type == "bucket"
            ]
    for bucket_id in dict.fromkeys(bucket_ids):
        with suppress(BucketNotFoundError):
            if not api.bucket_info(bucket_id).private:
                raise _make_public_error(f"The Space {space_id} would store its data in the public bucket {bucket_id}")


def reject_public_destination(settings: Mapping[str, Any]) -> None:
    """Apply `check_trackio_visibility` before training, which an unreachable Hub must not prevent.

    `TrackioBackend` repeats the check, and sends nothing unless it passes.
    """
    try:
        check_trackio_visibility(settings)
    except InputError:
        raise
    except Exception:  # the Hub client's errors have no narrower base class
        return


def _make_public_error(cause: str) -> InputError:
    return InputError(
        f"{cause}, where anyone could read the run's prompts and reference answers. Make it private on the Hub, "
        "choose a private one, or set hub_private_repo to false to publish them."
    )
