"""The `train` command's work for one job: check the resources, train, and log where the results are."""

import logging
import shlex
from contextlib import closing
from textwrap import indent

from grpo_ext.checkpoint.resume import format_finished_message
from grpo_ext.checkpoint.store import RunStore
from grpo_ext.config.schema import TrainConfig
from grpo_ext.data.mixture import count_rows
from grpo_ext.launch.estimates import estimate_resources, find_resource_errors, find_resource_warnings
from grpo_ext.launch.job import TrainingJob, prepare_job
from grpo_ext.launch.learning_rate_search import prepare_tuned_job
from grpo_ext.processes import run_on_main_process
from grpo_ext.runs.directory import RunDirectory
from grpo_ext.serving.push import push_finished_run
from grpo_ext.validation import InputError

logger = logging.getLogger(__name__)


def run_training_job(settings: TrainConfig) -> float | None:
    """Train with `settings`, and return the last held-out score for a sweeper to maximize."""
    job = prepare_tuned_job(settings, _run_trainer) if settings.learning_rates else prepare_job(settings)
    _run_trainer(job)
    return run_on_main_process(RunDirectory(job.settings.output_dir).read_held_out_score)


def _run_trainer(job: TrainingJob) -> None:
    settings, args = job.settings, job.args
    is_main_process = args.process_index == 0
    if run_on_main_process(lambda: _is_finished(job)):
        if is_main_process:
            logger.info(format_finished_message(settings.output_dir))
            if args.push_to_hub:  # an earlier push may have failed
                push_finished_run(args)
        return
    run_on_main_process(lambda: _check_resources(job))
    trainer = job.make_trainer()
    if is_main_process:
        logger.info(_format_job_summary(job, trainer.packed))
    with closing(trainer):
        trainer.train()
    directory = trainer.run_logger.run_directory
    if is_main_process and not settings.learning_rates:  # a learning-rate trial's model is not kept
        logger.info("trained model: %s\nreport: %s", directory.model_path, directory.report_path)
        if settings.sweep_name is None:
            logger.info("try it: python -m grpo_ext.chat %s", shlex.quote(f"run={directory.path}"))


def _format_job_summary(job: TrainingJob, is_packed: bool) -> str:
    settings, args = job.settings, job.args
    modes = [f"{args.world_size} x {args.device.type}" if args.world_size > 1 else args.device.type]
    if args.distributed != "none":
        modes.append(args.distributed)
    modes += [f"{args.precision} compute", "packed" if is_packed else "padded"]
    if args.use_vllm:
        modes.append("vLLM")
    return (
        f"{settings.algo.name} on {settings.model.name}: {count_rows(job.datasets['train']):,} training problems, "
        f"{', '.join(modes)}\nrun directory: {args.output_dir}"
    )


def _is_finished(job: TrainingJob) -> bool:
    """Return whether `job`'s run is finished.

    Acquiring the run also downloads its remote copy, and rejects a directory that is in use, before a model is loaded.
    """
    with RunStore(job.args).acquire_run(job.args.resume_from_checkpoint, job.identity) as resume_state:
        return resume_state.is_finished


def _check_resources(job: TrainingJob) -> None:
    estimate = estimate_resources(job)
    if errors := find_resource_errors(job, estimate):
        raise InputError("this run cannot fit.\n" + indent("\n".join(errors), "- "))
    for note in job.notes + find_resource_warnings(estimate):
        logger.info("note: %s", note)
