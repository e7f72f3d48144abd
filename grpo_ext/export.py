"""The export command: `python -m grpo_ext.export run=RUN` writes a full model and its card, for the Hub or a Space."""

from typing import Any

from grpo_ext.config.schema import parse_command_config
from grpo_ext.launch.command import run_hydra
from grpo_ext.serving.config import ExportSettings


def _run_export(values: dict[str, Any]) -> None:
    settings = parse_command_config(ExportSettings, values)
    settings.check_hub_settings()
    source = settings.find_model_source()
    from grpo_ext.serving.export import export_model

    export_model(settings, source)


def main() -> None:
    run_hydra("export", _run_export)


if __name__ == "__main__":
    main()
