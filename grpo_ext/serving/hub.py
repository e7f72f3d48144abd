"""Functions that check a Hugging Face Hub repository and push an export to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, get_token

from grpo_ext.runs.directory import RunDirectory
from grpo_ext.runs.secrets import redact_secrets
from grpo_ext.validation import InputError

# A push deletes these files of an earlier push, because they could be loaded instead of the new weights.
_STALE_WEIGHT_PATTERNS = ["model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json"]
_STALE_WEIGHT_PATTERNS += ["adapter_model.safetensors", "adapter_config.json"]


def check_repo(repo: str, private: bool, setting: str = "private") -> str:
    """Return the full id of `repo`, or raise `InputError` if there is no token or `private` contradicts the Hub.

    A push never changes the visibility of an existing repository. `setting` is the user's name for `private`.
    """
    if get_token() is None:
        raise InputError("Pushing to the Hub requires a token with write access; run `hf auth login`, or set HF_TOKEN.")
    api = HfApi()
    with _translate_hub_errors(repo):
        user = api.whoami()["name"]
        repo = repo if "/" in repo else f"{user}/{repo}"
        is_private = api.repo_info(repo).private if api.repo_exists(repo) else private
    if is_private != private:
        raise InputError(
            f"{repo} already exists and is {'private' if is_private else 'public'}. Choose another repo, change its "
            f"visibility on the Hub, or set {setting}={str(not private).lower()}."
        )
    return repo


def push_directory(directory: Path, repo: str, private: bool, commit_message: str | None) -> str:
    """Upload `directory` to `repo`, without the IDs of the training questions, and return the repository's URL."""
    api = HfApi()
    with _translate_hub_errors(repo):
        url = api.create_repo(repo, private=private, exist_ok=True)
        api.upload_folder(
            repo_id=repo,
            folder_path=directory,
            commit_message=commit_message,
            delete_patterns=_STALE_WEIGHT_PATTERNS,
            ignore_patterns=[RunDirectory(directory).questions_path.name],
        )
    return str(url)


@contextmanager
def _translate_hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub client's errors have no narrower base class
        raise InputError(
            f"Cannot push to {repo}: {redact_secrets(str(error))}\n"
            "Check your connection and your token's write access to the repository, and then rerun the command."
        ) from error
