"""The filter that removes from the evaluation dataset the questions that a model or its ancestors were trained on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from datasets import Dataset
from transformers import PreTrainedModel

from grpo_ext.data.dataset import get_examples
from grpo_ext.data.identity import compute_dataset_ids, compute_row_ids, find_first_occurrences, serialize_rows
from grpo_ext.data.mixture import DatasetOrMixture, get_sources, join_sources
from grpo_ext.evals.held_out import compute_problems_digest
from grpo_ext.evals.trained_questions import (
    NO_IDS,
    find_excluded_indices,
    load_model_ids,
    load_run_ids,
    write_trained_ids,
)
from grpo_ext.processes import run_on_main_process
from grpo_ext.rewards.arguments import SOURCE_COLUMN
from grpo_ext.runs.directory import RunDirectory

_IDS_BY_MODEL: WeakKeyDictionary[PreTrainedModel, np.ndarray] = WeakKeyDictionary()  # trained in this process


@dataclass(frozen=True)
class HeldOutSelection:
    indices: list[int]  # the rows of the evaluation dataset that are scored
    record: dict[str, Any]  # for held_out_scores.jsonl
    notes: list[str]


class HeldOutFilter:
    """Tracks the IDs of the questions that `model` and its ancestors trained on. Only the main process holds them."""

    def __init__(self, model: PreTrainedModel, compares_rows: bool = False) -> None:
        """With `compares_rows`, a problem is a whole row, since an environment builds it from any of its columns."""
        self._compares_rows = compares_rows
        self._model, self._ids, self._notes = model, NO_IDS, list[str]()
        self._train_dataset: DatasetOrMixture | None = None
        self._unfiltered: DatasetOrMixture | None = None
        self._filtered: DatasetOrMixture | None = None
        self._selections: dict[str, HeldOutSelection] = {}  # by source
        run_on_main_process(self._load_model_ids)

    @property
    def notes(self) -> list[str]:
        notes = [
            f"{source}: {note}" if source else note
            for source, selection in self._selections.items()
            for note in selection.notes
        ]
        return list(dict.fromkeys(self._notes + notes))

    def get_unfiltered(self, eval_dataset: DatasetOrMixture | None) -> DatasetOrMixture | None:
        """Return the dataset from which `filter_dataset` made `eval_dataset`, or else `eval_dataset` itself."""
        return self._unfiltered if eval_dataset is self._filtered else eval_dataset

    def filter_dataset(
        self, eval_dataset: DatasetOrMixture | None, train_dataset: DatasetOrMixture, checkpoint: Path | None = None
    ) -> DatasetOrMixture | None:
        """Return, on each process, `eval_dataset` without the questions of `train_dataset` or `checkpoint`'s run."""
        self._unfiltered = self.get_unfiltered(eval_dataset)
        sources = {} if self._unfiltered is None else get_sources(self._unfiltered)

        def select_rows() -> dict[str, HeldOutSelection]:
            if train_dataset is not self._train_dataset:
                self._train_dataset = train_dataset
                for dataset in get_sources(train_dataset).values():
                    self._ids = np.union1d(self._ids, compute_dataset_ids(dataset))
                    if self._compares_rows:
                        self._ids = np.union1d(self._ids, compute_row_ids(serialize_rows(dataset)))
            if checkpoint is not None:
                # A checkpoint has its own record, in case it is copied out of its run.
                runs = [RunDirectory(checkpoint.parent), RunDirectory(checkpoint)]
                for run in [run for run in runs if run.questions_path.exists()] or runs[:1]:
                    self._ids = np.union1d(self._ids, load_run_ids(run, self._notes))
            return {source: self._select_rows(dataset) for source, dataset in sources.items()}

        self._selections = run_on_main_process(select_rows)
        filtered = {
            source: _keep_rows(dataset, self._selections[source].indices) for source, dataset in sources.items()
        }
        self._filtered = join_sources(filtered) if filtered else None
        return self._filtered

    def describe_problems(self, source: str, examples: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the record of the evaluated `examples` of `source`. A callback may have evaluated another dataset."""
        digest = compute_problems_digest({key: row[key] for key in row if key != SOURCE_COLUMN} for row in examples)
        dataset = get_sources(self._filtered or {}).get(source, [])
        if len(examples) == len(dataset) and digest == compute_problems_digest(dataset):
            return self._selections[source].record
        return {"problems": digest}

    def save_trained_ids(self, directory: Path) -> None:
        _IDS_BY_MODEL[self._model] = self._ids
        write_trained_ids(directory, self._ids)

    def _load_model_ids(self) -> None:
        stored_ids = load_model_ids(self._model.config.name_or_path, self._notes)
        self._ids = np.union1d(_IDS_BY_MODEL.get(self._model, NO_IDS), stored_ids)

    def _select_rows(self, dataset: Dataset) -> HeldOutSelection:
        """Select each question of `dataset` once, without the training questions.

        A dataset with only training questions is scored in full, and recorded as not held out.
        """
        problems = serialize_rows(dataset) if self._compares_rows else dataset
        ids = compute_row_ids(problems)
        distinct = find_first_occurrences(ids)
        excluded, notes = find_excluded_indices(problems.select(distinct, keep_in_memory=True), self._ids), []
        record: dict[str, Any] = {"problems": compute_problems_digest(get_examples(dataset, distinct.tolist()))}
        if len(distinct) < len(ids):
            notes.append(f"{len(ids) - len(distinct):,} evaluation rows repeat a question, which is scored once.")
        if len(excluded) == len(distinct):
            notes.append("Every evaluation question is a training question, so the scores are not held-out scores.")
            return HeldOutSelection(distinct.tolist(), record | {"is_training_data": True}, notes)
        if excluded:
            notes.append(f"{len(excluded):,} of the {len(distinct):,} evaluation questions are excluded as trained on.")
        return HeldOutSelection(np.delete(distinct, excluded).tolist(), record | {"excluded": excluded}, notes)


def _keep_rows(dataset: Dataset, indices: list[int]) -> Dataset:
    if len(indices) == len(dataset):
        return dataset
    if "data_row" not in dataset.column_names:  # reward functions get each row's number in the user's dataset
        dataset = dataset.add_column("data_row", list(range(1, len(dataset) + 1)))
    return dataset.select(indices, keep_in_memory=True)
