"""The built-in Hydra config groups in conf/."""

from importlib.resources import files
from typing import Any

import yaml


def list_config_groups() -> dict[str, list[str]]:
    """Return the choices of each config group in conf/."""
    return {
        group.name: [file.name.removesuffix(".yaml") for file in group.iterdir() if file.name.endswith(".yaml")]
        for group in files("grpo_ext.conf").iterdir()
        if group.is_dir() and not group.name.startswith("_")
    }


def read_built_in_config(name: str) -> dict[str, Any]:
    return yaml.safe_load(files("grpo_ext.conf").joinpath(name).read_bytes())
