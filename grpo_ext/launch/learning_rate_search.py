"""The trials of a search over a list of learning rates. They use a validation split and seeds of their own.

`report/learning_rates.py` decides which trials to run, and which rate they select.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from grpo_ext.checkpoint.store import RunStore
from grpo_ext.config.fields import is_memory_setting
from grpo_ext.config.schema import LoggerConfig, TrainConfig
from grpo_ext.launch.job import TrainingJob, prepare_job
from grpo_ext.launch.trainer_config import build_trainer_config
from grpo_ext.models.identity import identify_model
from grpo_ext.processes import run_on_main_process
from grpo_ext.report.learning_rates import LearningRateTrials, Trial, TrialResult, format_rate, search_learning_rates
from grpo_ext.report.results import read_run
from grpo_ext.rewards.identity import identify_scorer, identify_trainer
from grpo_ext.runs import disk
from grpo_ext.runs.config import has_ended
from grpo_ext.runs.directory import TUNING_DIRECTORY, RunDirectory, compute_json_digest
from grpo_ext.training.health import NoLearningSignalError
from grpo_ext.validation import InputError, TrainingStoppedError

logger = logging.getLogger(__name__)

TrainFunction = Callable[[TrainingJob], None]

_FIRST_TRIAL_SEED = 2**31 - 1  # the later seeds count down from it
_FAILURE_FILE_NAME = "failed.txt"
_DISABLED_LOGGER = LoggerConfig(name="none")


def prepare_tuned_job(settings: TrainConfig, train: TrainFunction) -> TrainingJob:
    """Return the job for the best learning rate. A run that has started keeps its selected rate."""
    if not settings.eval_every:
        raise InputError(
            f"learning_rate={settings.learning_rates} selects a rate by its held-out score, but eval_every=0; "
            "set eval_every above 0."
        )
    args = build_trainer_config(settings)
    trials = run_on_main_process(lambda: _read_saved_trials(RunStore(args)))
    message = "The run has started, so it keeps its trials: "
    if trials is None or list(map(format_rate, trials.listed_rates)) != list(map(format_rate, settings.learning_rates)):
        if args.resume_from_checkpoint:
            raise InputError(
                f"resume_from_checkpoint does not support a search over learning_rate={settings.learning_rates}; "
                "set learning_rate to one rate."
            )
        trials, message = _run_search(settings, train), ""
    if args.process_index == 0:
        logger.info(message + _describe_selection(trials))
    job = prepare_job(settings.model_copy(update={"learning_rate": trials.select_rate(), "learning_rates": []}))
    job.run_config |= trials.to_config()
    return job


def _describe_selection(trials: LearningRateTrials) -> str:
    summary = "; ".join(
        f"{format_rate(rate)}: " + ", ".join("failed" if score is None else f"{score:.3f}" for score in scores)
        for rate, scores in sorted(trials.scores.items())
    )
    message = f"learning_rate={format_rate(trials.select_rate())} scored best in validation ({summary})."
    if trials.find_extension() is not None:
        message += " It is at an end of the range, and max_learning_rate_trials allows no trial beyond it."
    return message


def _read_saved_trials(run: RunStore) -> LearningRateTrials | None:
    """Return the trials in the config of `run`.

    A run that failed before its first step is not checked against the data, so its possibly stale trials are ignored.
    """
    if run.run_directory.config_path.exists() and not run.run_directory.has_run():
        return None
    return LearningRateTrials.from_config(run.read_saved_config())


def _run_search(settings: TrainConfig, train: TrainFunction) -> LearningRateTrials:
    group_name = f"{settings.algo.name}-{_compute_search_digest(settings)}"
    directory = run_on_main_process(
        lambda: Path(settings.tuning_dir or Path(settings.output_dir, TUNING_DIRECTORY), group_name).expanduser()
    )

    def run_trials(batch: list[Trial]) -> list[TrialResult | None]:
        return _run_batch([_build_trial_config(settings, trial, directory) for trial in batch], train)

    trials = search_learning_rates(settings.learning_rates, settings.max_learning_rate_trials, run_trials)
    if not trials.compute_means():
        raise TrainingStoppedError(
            f"Training failed with every learning rate; the errors are in {directory}/*/{_FAILURE_FILE_NAME}. "
            f"Fix the cause, and then delete {directory} to rerun the trials."
        )
    return trials


def _compute_search_digest(settings: TrainConfig) -> str:
    """Return a digest that is equal for jobs that can share their trials, such as those that differ only in `seed`.

    It covers the problems, the scorers, a user's algorithm and local models, which can change under the same settings.
    """
    job = prepare_job(settings)
    inputs = [job.identity["resolved"]["data_sample"], job.identity["resolved"]["held_out_sample"]]
    inputs += [*map(identify_scorer, job.rewards), *([job.environment.identity] if job.environment else [])]
    inputs += filter(None, [identify_trainer(job.trainer_class)])
    model_names = filter(None, [job.settings.model.name, getattr(job.args, "teacher", None)])
    inputs += run_on_main_process(lambda: [identify_model(name, None) for name in model_names if Path(name).is_dir()])
    shared_settings = settings.model_dump(
        exclude={"seed", "output_dir", "remote_dir", "learning_rate", "max_learning_rate_trials"}
    )
    if not settings.env.has_code:
        del shared_settings["env"]
    shared_settings["logger"] = _DISABLED_LOGGER.model_dump(exclude_none=True)
    shared_settings["trainer"] = {
        name: value for name, value in settings.trainer.items() if not is_memory_setting(name)
    }
    return compute_json_digest([shared_settings, inputs])[:8]


def _build_trial_config(settings: TrainConfig, trial: Trial, search_directory: Path) -> TrainConfig:
    """Return the config of `trial`: evaluated only at its end, with no remote copy, tracker or Hub push."""
    name = format_rate(trial.rate) + (f"-seed{trial.seed_index + 1}" if trial.seed_index else "")
    changes: dict[str, object] = {"learning_rate": trial.rate, "seed": _FIRST_TRIAL_SEED - trial.seed_index}
    changes |= {"output_dir": str(search_directory / name), "remote_dir": None, "logger": _DISABLED_LOGGER}
    changes |= {"data": settings.data.model_copy(update={"validation": True}), "eval_every": settings.steps}
    trainer = {name: value for name, value in settings.trainer.items() if name != "push_to_hub"}
    return settings.model_copy(update=changes | {"trainer": trainer | {"eval_on_start": False}})


def _run_batch(batch: list[TrainConfig], train: TrainFunction) -> list[TrialResult | None]:
    """Return the results of the trials in `batch`. Parallel jobs that share these trials divide them.

    The first pass trains the trials that no other job has locked, and the second waits for the rest.
    """
    directories = [RunDirectory(trial.output_dir) for trial in batch]
    for blocking in (False, True):
        for trial, directory in zip(batch, directories, strict=True):
            with ExitStack() as stack:
                if run_on_main_process(partial(_acquire_trial_lock, directory, stack, blocking)):
                    _complete_trial(trial, directory, train)
    return run_on_main_process(lambda: list(map(_read_trial_result, directories)))


def _acquire_trial_lock(directory: RunDirectory, stack: ExitStack, blocking: bool) -> bool:
    """Lock the trial in `directory` until `stack` closes, and return whether the lock was acquired."""
    directory.path.parent.mkdir(parents=True, exist_ok=True)
    try:
        stack.enter_context(FileLock(directory.path.with_name(f".{directory.path.name}.lock"), blocking=blocking))
    except Timeout:
        return False
    return True


def _complete_trial(trial: TrainConfig, directory: RunDirectory, train: TrainFunction) -> None:
    failure_path = directory.path / _FAILURE_FILE_NAME
    is_finished = run_on_main_process(
        lambda: failure_path.exists() or has_ended(directory.read_config(), directory.read_metrics())
    )
    if not is_finished:
        try:
            train(prepare_job(trial))
        except (FloatingPointError, NoLearningSignalError) as error:
            run_on_main_process(partial(disk.write_text, failure_path, f"{error}\n"))
    run_on_main_process(lambda: _delete_weights(directory))


def _read_trial_result(directory: RunDirectory) -> TrialResult | None:
    """Return the validation scores of the trial in `directory`, or None if it failed or scored no problem."""
    if (directory.path / _FAILURE_FILE_NAME).exists():
        return None
    run = read_run(directory, None)
    if (eval_key := run.find_training_key()) is None or np.isnan(scores := run.final_scores[eval_key]).all():
        return None
    return TrialResult(scores[~np.isnan(scores)], eval_key.problems_digest)


def _delete_weights(directory: RunDirectory) -> None:
    for path in [*directory.list_checkpoints(), *directory.list_models()]:
        disk.remove_atomically(path)
