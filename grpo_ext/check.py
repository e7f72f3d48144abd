"""The preflight command: `python -m grpo_ext.check` validates a training run and estimates its cost."""

import os

from grpo_ext.config.schema import TrainConfig
from grpo_ext.launch.command import SCRATCH_DIRECTORY_ENV_VAR, run_command


def _run_check(settings: TrainConfig) -> None:
    from grpo_ext.launch.preflight.report import run_preflight

    # Without an output_dir, training would create a directory under outputs/, so that is the location to check.
    if settings.output_dir.startswith(os.environ[SCRATCH_DIRECTORY_ENV_VAR]):
        settings.output_dir = "outputs/new"
    run_preflight(settings)


def main() -> None:
    run_command("check", _run_check)


if __name__ == "__main__":
    main()
