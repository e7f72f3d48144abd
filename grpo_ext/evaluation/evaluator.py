"""The evaluator, which runs each model on each task, and the tables and reports that summarize its results."""

import logging
import math
import os
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from transformers.utils.logging import disable_progress_bar

from grpo_ext.config.defaults import make_default_output_directory
from grpo_ext.evaluation.config import EvalConfig
from grpo_ext.evaluation.decontamination import TrainedIdLoader, find_training_questions
from grpo_ext.evaluation.episode_runner import EpisodeTaskRunner
from grpo_ext.evaluation.model import EvaluatedModel
from grpo_ext.evaluation.task_runner import TaskRunner
from grpo_ext.evaluation.task_specs import EvalTaskSpec, build_task_specs
from grpo_ext.evaluation.tasks import EvalTask, load_eval_task
from grpo_ext.inference.model_source import ModelSource
from grpo_ext.inference.thinking import add_thinking_defaults
from grpo_ext.launch.subprocess_runner import make_job_error
from grpo_ext.launch.sweep import Sweep
from grpo_ext.report.outputs import format_terminal_table, write_comparison
from grpo_ext.report.page import write_run_page
from grpo_ext.report.scores import EPISODE_COLUMNS
from grpo_ext.report.statistics import Interval
from grpo_ext.report.tables import Table, describe_exclusions, format_interval, format_score
from grpo_ext.runs.evaluations import format_metric_label
from grpo_ext.validation import InputError, check_writable_directory, escape_control_characters

logger = logging.getLogger(__name__)


class WorkItem(NamedTuple):
    source: ModelSource
    tasks: list[EvalTask]
    output_directory: Path


class Evaluator:
    def __init__(self, settings: EvalConfig, sources: list[ModelSource], sweep: Sweep) -> None:
        """Load and validate every task before any model is loaded.

        A source with an invalid task is recorded as a failure in `sweep`. If all `sources` have one, the first error
        is raised.
        """
        self.settings = settings
        self.results: dict[str, dict[str, Any]] = {}
        self.work_items: list[WorkItem] = []
        self._logged_notes: set[str] = set()
        self._task_cache: dict[str, EvalTask | InputError] = {}
        self._trained_id_loader = TrainedIdLoader()

        shared_directory = Path(settings.output_dir or make_default_output_directory()).expanduser()
        self.output_directories = [
            source.run.evaluations_path if source.run and not settings.output_dir else shared_directory
            for source in sources
        ]
        for directory in self.output_directories:
            check_writable_directory(directory)

        errors: dict[str, InputError] = {}
        for source, directory in zip(sources, self.output_directories, strict=True):
            if settings.protocol != "lighteval":  # whose limits have room for reasoning
                with suppress(InputError):  # `evaluate_model` reports a model that cannot be loaded
                    source = add_thinking_defaults(source, settings.max_completion_length, settings.prompt)
            try:
                tasks = list(map(self._get_eval_task, build_task_specs(source, settings)))
                for task in tasks:
                    find_training_questions(task, task.dataset, self._trained_id_loader.load_ids(source))
                self.work_items.append(WorkItem(source, tasks, directory))
            except InputError as error:
                errors.setdefault(source.label, error)
        if not self.work_items:
            raise next(iter(errors.values()))
        for label, input_error in errors.items():
            sweep.record_failure(label, make_job_error(input_error))
        task_notes = [note for item in self.work_items for task in item.tasks for note in task.notes]
        self._log_notes(task_notes + self._trained_id_loader.notes)

    def _get_eval_task(self, spec: EvalTaskSpec) -> EvalTask:
        """Load the task for `spec`. The task or its `InputError` is cached, since many models share one spec."""
        if (key := repr(spec)) not in self._task_cache:
            try:
                self._task_cache[key] = load_eval_task(spec)
            except InputError as error:
                self._task_cache[key] = error
        if isinstance(task := self._task_cache[key], InputError):
            raise task
        return task

    def evaluate_model(self, source: ModelSource, tasks: list[EvalTask], output_directory: Path) -> None:
        model = EvaluatedModel(source, self.settings)
        trained_ids = self._trained_id_loader.load_ids(source)
        runners = [
            (EpisodeTaskRunner if task.environment else TaskRunner)(source, model, task, self.settings, trained_ids)
            for task in tasks
        ]
        self._log_notes([note for runner in runners for note in runner.notes])
        max_sequence_length = max(runner.max_sequence_length for runner in runners)
        with ExitStack() as stack:
            get_sampler = cache(lambda: stack.enter_context(model.open_sampler(max_sequence_length)))
            for runner in runners:
                name = runner.directory_name
                stored_directory = self._find_stored_evaluation(name) if runner.reuses_completions else None
                directory = output_directory / (name if source.step is None else f"{name}-step{source.step}")
                result = runner.run_task(get_sampler, directory, stored_directory)
                self.results.setdefault(f"{source.label} {name}", result | {"is_stored": stored_directory is not None})

    def _find_stored_evaluation(self, name: str) -> Path | None:
        """Search every output directory, so that equal weights, such as a sweep's base models, share completions."""
        directories = dict.fromkeys(self.output_directories)
        return next((path for directory in directories for path in directory.glob(f"{name}*")), None)

    def _log_notes(self, notes: list[str]) -> None:
        for note in dict.fromkeys(note for note in notes if note not in self._logged_notes):
            logger.info("note: %s", escape_control_characters(note))
        self._logged_notes.update(notes)

    def build_tables(self) -> list[Table]:
        """Return one table for each task, with one row for each model."""
        tables: dict[tuple[str, ...], Table] = {}
        for result in self.results.values():
            exclusions = describe_exclusions(len(result["excluded"]))
            title = f"{result['name']}: {result['problems']:,} problems{exclusions}, scored by {result['judge']}"
            unit = " %" if result["is_accuracy"] else ""
            metrics = [
                f"{format_metric_label(name, result['num_generations'])}{unit} [95%]" for name in result["metrics"]
            ]
            columns = ["model", *metrics, "scored", "truncated %", "mean tokens", "limit", "completions"]
            if "environment" in result:
                title += f", in episodes with {result['environment']['names']}"
                columns += EPISODE_COLUMNS.values()
            tables.setdefault((title, *columns), Table(title, columns, [])).rows.append(_format_result_row(result))
        return list(tables.values())


def _format_result_row(result: dict[str, Any]) -> list[str]:
    intervals = [
        Interval(*(math.nan if value is None else value for value in metric.values()))
        for metric in result["metrics"].values()
    ]
    return [
        result["model"],
        *(format_interval(interval, result["is_accuracy"]) for interval in intervals),
        " / ".join(f"{count:,}" for count in dict.fromkeys(result["scored"].values())),
        format_score(result["truncated"], True),
        f"{result['mean_length']:,.0f}",
        f"{result['max_tokens']:,}",
        "stored" if result["is_stored"] else "new",
        *(f"{result['episodes'][name]:.2f}" for name in EPISODE_COLUMNS if "episodes" in result),
    ]


def evaluate_models(settings: EvalConfig, sources: list[ModelSource]) -> None:
    """Evaluate all `sources` and print the results. A model that fails does not stop the others."""
    disable_progress_bar()
    sweep = Sweep()
    evaluator = Evaluator(settings, sources, sweep)
    for source, tasks, output_directory in evaluator.work_items:
        try:
            evaluator.evaluate_model(source, tasks, output_directory)
            sweep.outcomes.setdefault(source.label, None)
        except Exception as error:
            if len(sources) == 1:
                raise
            if source.step == 0:
                error.add_note("Set baseline=false to skip the untrained model.")
            sweep.record_failure(source.label, make_job_error(error))
    if evaluator.results:
        print(*(f"\n{format_terminal_table(table)}" for table in evaluator.build_tables()), sep="\n")
        common_directory = os.path.commonpath([directory.absolute() for directory in evaluator.output_directories])
        print(f"\nrecords: {common_directory}", flush=True)
    if evaluator.results and not settings.output_dir:
        _write_reports(settings, sources)
    sweep.exit_on_failure()


def _write_reports(settings: EvalConfig, sources: list[ModelSource]) -> None:
    runs = {source.run.path.resolve(): source.run for source in sources if source.run}.values()
    for run in runs:
        write_run_page(run)
    if len(runs) > 1:
        sweep_directories = [Path(path) for path in settings.run or ()]
        write_comparison(sweep_directories if len(sweep_directories) == 1 else [run.path for run in runs])
