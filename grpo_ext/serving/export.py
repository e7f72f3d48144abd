"""The export of a run's weights as a plain transformers model, with its model card."""

import json
import logging
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers.utils.logging import disable_progress_bar

from grpo_ext.evals.trained_questions import load_model_ids, write_trained_ids
from grpo_ext.inference.model_source import EXPORT_FILE, ModelSource, read_export_metadata
from grpo_ext.inference.pretrained_policy import PretrainedPolicy
from grpo_ext.models.composite import read_processor_files, write_processor_files
from grpo_ext.models.metadata import build_meta_model
from grpo_ext.report.card import describe_missing_environment, render_model_card
from grpo_ext.runs import disk
from grpo_ext.runs.directory import FORMAT_VERSION, compute_json_digest
from grpo_ext.serving import hub
from grpo_ext.serving.config import ExportSettings
from grpo_ext.serving.space import SETTINGS_FILE, check_space_directory, write_space
from grpo_ext.validation import InputError, check_writable_directory

logger = logging.getLogger(__name__)

_MODEL_CARD_FILE = "README.md"


class PushOptions(NamedTuple):
    commit_message: str | None = None
    note: str = ""  # `note` and `tags` are added to the model card
    tags: Collection[str] = ()


def export_model(settings: ExportSettings, source: ModelSource, options: PushOptions | None = None) -> None:
    """Export `source`, and then push it and write a Space if `settings` requests them.

    An existing export of the same weights is reused, so that its model card can be edited before it is pushed.
    """
    options = options or PushOptions()
    policy, weights_path = PretrainedPolicy(source), Path(source.require_weights()).resolve()
    source_metadata = read_export_metadata(weights_path)
    parent_directory = source.run.path if source.run else weights_path
    default_directory = weights_path if source_metadata else parent_directory / "export"
    directory = Path(settings.output_dir or default_directory).expanduser().resolve()
    check_writable_directory(directory)
    weights_digest, metadata = compute_json_digest(policy.get_weight_identities()), read_export_metadata(directory)
    dtype = settings.dtype or (metadata or source_metadata).get("dtype", "float32")
    is_reused = metadata.get("dtype") == dtype and (directory == weights_path or metadata["source"] == weights_digest)
    if not is_reused and directory.exists() and any(directory.iterdir()):
        contents = "an export of other weights or in another dtype" if metadata else "other files"
        raise InputError(f"{directory} already contains {contents}. Choose another output_dir.")
    space_directory = None if settings.space is None else check_space_directory(Path(settings.space), directory)
    if settings.repo is not None:
        hub.check_repo(settings.repo, settings.private)

    if not is_reused:
        metadata = {"format_version": FORMAT_VERSION, "source": weights_digest, "dtype": dtype}
        metadata |= source.get_export_settings()
        _write_model(policy, directory, metadata)
    if source.run is not None:
        note = _describe_weight_conversion(policy, dtype) + options.note
        is_final = weights_path == source.run.model_path.resolve()
        card = render_model_card(
            source.run, source.step or 0, settings.repo, note, options.tags, is_final, _get_loader_name(directory)
        )
        _write_card(card, directory, metadata)
    elif not is_reused and source_metadata and (weights_path / _MODEL_CARD_FILE).exists():
        shutil.copyfile(weights_path / _MODEL_CARD_FILE, directory / _MODEL_CARD_FILE)
    elif not is_reused:
        logger.info(
            "note: %s is not in its run's directory, so the export has no model card or system prompt.", source.label
        )
    if names := source.describe_environment():
        logger.info("note: %s", describe_missing_environment(names))
    print(f"model: {directory}", flush=True)
    if settings.repo is not None:
        url = hub.push_directory(directory, settings.repo, settings.private, options.commit_message)
        print(f"pushed, {'private' if settings.private else 'public'}: {url}")
    if space_directory is not None and (space_directory / SETTINGS_FILE).exists():
        logger.info(
            "note: %s already contains a Space and is not overwritten. Delete it to regenerate it.", space_directory
        )
    elif space_directory is not None:
        write_space(space_directory, source, policy, directory, settings.repo)
        print(f"Space: {space_directory}")


def _write_model(policy: PretrainedPolicy, directory: Path, metadata: dict[str, Any]) -> None:
    dtype = getattr(torch, metadata["dtype"])
    model_bytes = build_meta_model(policy.config, policy.args).num_parameters() * dtype.itemsize
    if model_bytes > (free_bytes := disk.get_free_bytes(directory)):
        raise InputError(
            f"The export needs {disk.format_size(model_bytes)} of disk space, but {directory} has "
            f"{disk.format_size(free_bytes)} free. Choose another output_dir."
        )
    disable_progress_bar()
    model = policy.load_merged_model()
    for parameter in model.parameters():  # `model.to` would also round the rotary frequency buffers
        parameter.data = parameter.data.to(dtype)
    # Drop the checkpoint's sampling defaults, such as a repetition penalty, which training and evaluation did not use.
    special_token_ids = {name: getattr(model.generation_config, name) for name in ("bos_token_id", "pad_token_id")}
    model.generation_config = type(model.generation_config)(eos_token_id=policy.stop_ids, **special_token_ids)
    with disk.write_atomically(directory) as temporary_path:
        model.save_pretrained(temporary_path)
        policy.tokenizer.save_pretrained(temporary_path)
        processor_files = read_processor_files(policy.base_model_path, policy.revision, model.config)
        write_processor_files(processor_files, temporary_path)
        _write_export_metadata(temporary_path, metadata)
        # With these IDs, an evaluation of any copy of the export excludes the training questions.
        if len(question_ids := load_model_ids(policy.weights_path, notes=[])):
            write_trained_ids(temporary_path, question_ids)


def _get_loader_name(directory: Path) -> str:
    """Return the class that loads the export in `directory`. `AutoModelForCausalLM` fails on some composite models."""
    config = json.loads((directory / "config.json").read_bytes())
    return config["architectures"][0] if "text_config" in config else "AutoModelForCausalLM"


def _write_card(card: str, directory: Path, metadata: dict[str, Any]) -> None:
    path = directory / _MODEL_CARD_FILE
    if path.exists() and compute_json_digest(path.read_bytes()) != metadata.get("card"):
        logger.info("note: %s has been edited and is not overwritten. Delete it to regenerate it.", path)
    else:
        disk.write_text(path, card)
        _write_export_metadata(directory, metadata | {"card": compute_json_digest(path.read_bytes())})


def _write_export_metadata(directory: Path, metadata: dict[str, Any]) -> None:
    disk.write_text(directory / EXPORT_FILE, json.dumps(metadata, indent=2) + "\n")


def _describe_weight_conversion(policy: PretrainedPolicy, dtype: str) -> str:
    note = ""
    if policy.adapter_config:
        target = "the dequantized 4-bit base weights" if policy.is_quantized else "the base weights"
        note += f"Its LoRA adapter is merged into {target}. "
    if dtype == "bfloat16":
        note += "The weights were rounded to bfloat16 after they were scored."
    return note
