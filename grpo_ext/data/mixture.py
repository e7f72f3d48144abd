"""Mixtures: a dict of datasets, by the name of their source, wherever a trainer takes one dataset."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from datasets import Dataset

from grpo_ext.data.dataset import get_examples
from grpo_ext.data.order import PromptIndexSampler
from grpo_ext.rewards.arguments import NO_SOURCE, SOURCE_COLUMN

type DatasetOrMixture = Dataset | Mapping[str, Dataset]


def get_sources(dataset: DatasetOrMixture) -> dict[str, Dataset]:
    """Return the datasets of a mixture by name, or a single dataset under `NO_SOURCE`."""
    return dict(dataset) if isinstance(dataset, Mapping) else {NO_SOURCE: dataset}


def join_sources[Value](values: dict[str, Value]) -> Value | dict[str, Value]:
    """Return the value under `NO_SOURCE`, or `values` if they belong to a mixture. This inverts `get_sources`."""
    return values.get(NO_SOURCE, values)


def count_rows(dataset: DatasetOrMixture) -> int:
    return sum(map(len, get_sources(dataset).values()))


def get_all_examples(dataset: DatasetOrMixture) -> list[dict[str, Any]]:
    return [
        _add_source_column(example, name)
        for name, source in get_sources(dataset).items()
        for example in get_examples(source, range(len(source)))
    ]


def get_source_example(source: Dataset, name: str, index: int) -> dict[str, Any]:
    return _add_source_column(get_examples(source, [index])[0], name)


def _add_source_column(example: dict[str, Any], name: str) -> dict[str, Any]:
    return example if name == NO_SOURCE else example | {SOURCE_COLUMN: name}


def interleave_sources(weights: Sequence[float], position: int, count: int) -> list[tuple[int, int]]:
    """Return `count` entries, from `position`, of an infinite sequence of (source index, position in that source).

    Entry k of a source is due at time (k + 1/2) / weight, and the entries are sorted by that time. Every stretch of the
    sequence therefore follows `weights` closely, and any position is found without iterating from the start.
    """
    total = sum(map(Fraction, weights))
    fractions, half = [Fraction(weight) / total for weight in weights], Fraction(1, 2)
    start_time = max(position - len(weights), 0)  # at most `position` entries are due before this time
    positions = [math.ceil(start_time * fraction - half) for fraction in fractions]
    entries = []
    for _ in range(position + count - sum(positions)):
        index = min(range(len(weights)), key=lambda index: (positions[index] + half) / fractions[index])
        entries.append((index, positions[index]))
        positions[index] += 1
    return entries[len(entries) - count :]


class ExampleSampler:
    """The infinite sequence of training rows. Any position in it can be read directly, even for a mixture."""

    def __init__(self, weights: Mapping[str, float] | None, seed: int | None) -> None:
        """A source without an entry in `weights` has weight 1. If `seed` is None, the rows are not shuffled."""
        self._weights, self._seed = weights or {}, seed
        self._index_samplers: dict[tuple[str, int], PromptIndexSampler] = {}  # by the source's name and size

    def get_source_positions(self, sources: Mapping[str, Dataset], position: int, count: int) -> list[tuple[str, int]]:
        """Return `count` entries from `position`, each the name of a source and a position in that source's order."""
        names = sorted(sources)
        entries = interleave_sources([self._weights.get(name, 1.0) for name in names], position, count)
        return [(names[index], source_position) for index, source_position in entries]

    def get_row_index(self, sources: Mapping[str, Dataset], name: str, source_position: int) -> int:
        if (key := (name, len(sources[name]))) not in self._index_samplers:
            self._index_samplers[key] = PromptIndexSampler(key[1], self._seed, stream=sorted(sources).index(name))
        return self._index_samplers[key].get_indices(source_position, 1)[0]
