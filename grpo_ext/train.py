"""The training command: `python -m grpo_ext.train [group=choice] [key=value]`. `--help` lists the settings."""

import os
from pathlib import Path

from grpo_ext.config.schema import TrainConfig
from grpo_ext.launch.command import run_command
from grpo_ext.runs.directory import RunDirectory


def _run_training(settings: TrainConfig) -> float | None:
    from grpo_ext.launch.training import run_training_job

    return run_training_job(settings)


def _compare_runs(directories: list[Path]) -> None:
    """Write the comparison of the runs in `directories`, if there are two or more."""
    from grpo_ext.report.outputs import write_comparison

    if sum(RunDirectory(directory).has_run() for directory in directories) > 1:
        write_comparison(directories, Path(os.path.commonpath(directories)))


def main() -> None:
    run_command("train", _run_training, _compare_runs)


if __name__ == "__main__":
    main()
