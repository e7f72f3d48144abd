"""Functions that write a Hugging Face Space: a directory that serves the chat page without grpo_ext installed."""

import json
import shutil
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from grpo_ext.inference.model_source import ModelSource
from grpo_ext.inference.pretrained_policy import PretrainedPolicy
from grpo_ext.models.identity import ADAPTER_KEY, read_base_identity
from grpo_ext.report.card import describe_missing_environment, get_hub_id
from grpo_ext.report.markdown import escape_markdown
from grpo_ext.runs import disk
from grpo_ext.runs.config import get_base_model_name
from grpo_ext.runs.directory import RunDirectory
from grpo_ext.serving.chat_config import TRAINED_LABEL, UNTRAINED_LABEL, build_chat_fields
from grpo_ext.validation import InputError, check_writable_directory

SETTINGS_FILE = "chat.json"
_APP_PATH = Path(__file__).with_name("app.py")


def check_space_directory(directory: Path, export_directory: Path) -> Path:
    directory = directory.expanduser().resolve()
    if directory.is_relative_to(export_directory) or export_directory.is_relative_to(directory):
        raise InputError(
            f"space={directory} overlaps the export directory {export_directory}. Choose a directory outside it."
        )
    check_writable_directory(directory, "space")
    if directory.exists() and any(directory.iterdir()) and not (directory / SETTINGS_FILE).exists():
        raise InputError(f"space={directory} is not empty. Choose another directory.")
    return directory


def write_space(
    directory: Path, source: ModelSource, policy: PretrainedPolicy, export_directory: Path, repo: str | None
) -> None:
    """Write a Space that loads the trained model from `repo`, or from a copy of `export_directory` if that is None.

    The Space also shows the untrained model if that is a full model on the Hub.
    """
    models = {TRAINED_LABEL: (repo or "model", None)}
    base_hub_id = get_hub_id(source.config, get_base_model_name(source.config) or "")
    if base_hub_id and ADAPTER_KEY not in read_base_identity(source.require_weights()):
        models[UNTRAINED_LABEL] = (base_hub_id, policy.revision)
    name = repo or directory.name
    settings: dict[str, Any] = {"models": models} | build_chat_fields(source, policy, name)
    summary = "A chat with a model that grpo_ext trained."
    if names := source.describe_environment():
        settings["title"] += f". This chat runs without {names}, with which the model was trained."
        summary += f" {escape_markdown(describe_missing_environment(names))}"
    header = {"title": Path(name).name, "sdk": "gradio", "sdk_version": version("gradio"), "app_file": "app.py"}
    header["python_version"] = "{}.{}".format(*sys.version_info)
    files = {
        "README.md": f"---\n{yaml.safe_dump(header)}---\n\n{summary}\n",
        "requirements.txt": f"accelerate\njinja2\ntorch\ntransformers=={version('transformers')}\n",
        SETTINGS_FILE: json.dumps(settings, indent=2) + "\n",
    }
    with disk.write_atomically(directory) as temporary_path:
        temporary_path.mkdir()
        shutil.copyfile(_APP_PATH, temporary_path / "app.py")
        for file_name, text in files.items():
            (temporary_path / file_name).write_text(text, encoding="utf-8")
        if repo is None:
            ignore = shutil.ignore_patterns(RunDirectory(export_directory).questions_path.name)
            shutil.copytree(export_directory, temporary_path / "model", ignore=ignore)
