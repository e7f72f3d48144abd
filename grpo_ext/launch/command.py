"""The entry point that the commands share: it runs Hydra and validates the settings of each job."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from grpo_ext.config.defaults import make_default_output_directory
from grpo_ext.config.keys import check_known_fields, get_supported_fields, is_text_key, make_unknown_key_error
from grpo_ext.config.schema import TrainConfig, UnknownKeyError, parse_train_config
from grpo_ext.launch.environment_presets import ENVIRONMENT_COMMANDS, defer_environment_choice
from grpo_ext.launch.mixture_overrides import check_single_data_choice
from grpo_ext.launch.overrides import check_config_groups, check_no_shadowed_configs, rewrite_hydra_overrides
from grpo_ext.launch.parallel import defer_job, is_parallel_launcher, register_parallel_launcher
from grpo_ext.launch.subprocess_runner import EXPECTED_ERRORS, make_job_error
from grpo_ext.launch.sweep import Sweep, make_default_sweep_directory
from grpo_ext.patches import disable_hub_telemetry, limit_hub_timeouts, omit_multirun_file
from grpo_ext.runs.directory import TUNING_DIRECTORY
from grpo_ext.validation import InputError

SCRATCH_DIRECTORY_ENV_VAR = "GRPO_EXT_SCRATCH"  # names a temporary parent for the unneeded directories of Hydra
_RUN_DIRECTORY_ENV_VAR = "GRPO_EXT_RUN"  # names the default directory of a single run
_SWEEP_DIRECTORY_ENV_VAR = "GRPO_EXT_SWEEP"  # names the default directory of a sweep


def _resolve_job_directory(output_dir: Any, default: str) -> str:
    """Return the directory that Hydra creates for a job: `output_dir` or `default` on the main process.

    Hydra creates one in every process, so the other ranks get a temporary directory.
    """
    if os.environ.get("RANK", "0") != "0":
        return os.environ[SCRATCH_DIRECTORY_ENV_VAR]
    return str(Path(default if output_dir is None else str(output_dir)).expanduser())


OmegaConf.register_resolver("job_directory", _resolve_job_directory, replace=True)


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Exit with a message instead of a traceback on an error that the user has to fix."""
    try:
        yield
    except EXPECTED_ERRORS as error:
        raise SystemExit(f"error: {make_job_error(error)}") from None
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None


def run_hydra(config_name: str, run_job: Callable[[dict[str, Any]], Any]) -> None:
    """Compose `config_name` with the command line's overrides, and call `run_job` with the values of each job."""

    @hydra.main(config_path="pkg://grpo_ext.conf", config_name=config_name)
    def run_task(config: DictConfig) -> Any:
        with exit_on_user_error():
            job = HydraConfig.get()
            user_directories = [
                source.path
                for source in job.runtime.config_sources
                if source.schema == "file" and source.provider != "main"
            ]
            # The user's trainers and rewards are imported from these directories.
            sys.path += [directory for directory in user_directories if directory not in sys.path]
            check_single_data_choice(job)
            check_no_shadowed_configs(job.runtime.choices, user_directories)
            values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
            return run_job(values)

    disable_hub_telemetry()
    limit_hub_timeouts()
    register_parallel_launcher()
    os.environ[_RUN_DIRECTORY_ENV_VAR] = make_default_output_directory()
    os.environ[_SWEEP_DIRECTORY_ENV_VAR] = make_default_sweep_directory(sys.argv[1:])
    with exit_on_user_error():
        check_config_groups(sys.argv[1:], config_name)
        sys.argv[1:] = rewrite_hydra_overrides(sys.argv[1:], is_text_key)
    if config_name in ENVIRONMENT_COMMANDS:
        sys.argv[1:] = defer_environment_choice(sys.argv[1:])
    with TemporaryDirectory() as scratch_directory, omit_multirun_file():
        os.environ[SCRATCH_DIRECTORY_ENV_VAR] = scratch_directory
        run_task()
    if processes := sys.modules.get("grpo_ext.processes"):  # imported only if a job has run
        processes.leave_process_group()


def run_command(
    config_name: str, action: Callable[[TrainConfig], Any], on_sweep_end: Callable[[list[Path]], None] | None = None
) -> None:
    """Call `action` with the settings of each job, then `on_sweep_end` with the directories of a sweep's jobs.

    `on_sweep_end` is called only if this process started the jobs. `action` imports PyTorch itself, so that `--help`
    and most input errors do not wait for that import.
    """
    sweep, directories = Sweep(), []

    def run_job(values: dict[str, Any]) -> Any:
        job = HydraConfig.get()
        if job.mode != RunMode.MULTIRUN:
            return action(_build_train_config(values))
        label = f"job {job.job.num}"
        directories.append(Path(job.runtime.output_dir))
        try:
            settings = _build_train_config(values)
        except InputError as error:
            return sweep.record_failure(label, make_job_error(error))
        if "direction" in job.sweeper and (not settings.eval_every or "minimize" in str(job.sweeper.direction)):
            raise InputError(
                "A job returns its held-out score, so Optuna needs eval_every above 0 and "
                "hydra.sweeper.direction=maximize."
            )
        if is_parallel_launcher(job.launcher) and on_sweep_end is not None:  # `check` must print to the terminal
            return defer_job(job, sweep, label, action, settings)
        return sweep.run_job(label, action, settings)

    run_hydra(config_name, run_job)
    if on_sweep_end is not None and directories and os.environ.get("RANK", "0") == "0":
        with exit_on_user_error():
            on_sweep_end(directories)
    sweep.exit_on_failure()


def _build_train_config(values: dict[str, Any]) -> TrainConfig:
    job = HydraConfig.get()
    is_sweep = job.mode == RunMode.MULTIRUN
    if values.get("output_dir") is None:
        values["output_dir"] = job.runtime.output_dir
    elif is_sweep:
        values["output_dir"] = str(Path(str(values["output_dir"]), str(job.sweep.subdir)).expanduser().absolute())
    if is_sweep and values.get("remote_dir") is not None:
        values["remote_dir"] = f"{str(values['remote_dir']).rstrip('/')}/{job.sweep.subdir}"
    try:
        settings = parse_train_config(values)
    except UnknownKeyError as error:
        algo = job.runtime.choices["algo"]
        raise make_unknown_key_error(error.key, algo, get_supported_fields(algo)) from None
    check_known_fields(settings)
    if is_sweep:
        directory = Path(job.sweep.dir).absolute()
        settings.tuning_dir, settings.sweep_name = str(directory / TUNING_DIRECTORY), directory.name
    return settings
