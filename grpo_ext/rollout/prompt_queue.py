"""The order of the training prompts, without those that `retire_pass_rate` has retired.

The rule is ScaleRL's No-Positive-Resampling (arXiv 2510.13786): once a prompt's pass rate reaches the threshold, it is
permanently removed from later epochs.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import count
from typing import Any

from datasets import Dataset

from grpo_ext.config.step_config import StepConfig
from grpo_ext.data.mixture import DatasetOrMixture, ExampleSampler, get_source_example, get_sources
from grpo_ext.rollout.groups import RolloutGroup, split_by_source
from grpo_ext.runs.counters import RunCounters
from grpo_ext.runs.directory import compute_json_digest


class PromptQueue:
    """Its state is in `counters`. Every rank makes the same calls with the same groups, and so has the same state.

    A retired row is recorded by its digest, so that a replaced dataset does not lose other rows at the same indices.
    """

    def __init__(self, args: StepConfig, counters: RunCounters) -> None:
        self._args, self._counters = args, counters
        self._digests: dict[str, tuple[Dataset, dict[int, str]]] = {}  # by source, a cache of its rows' digests

    @cached_property
    def _sampler(self) -> ExampleSampler:
        args = self._args
        seed = args.seed if args.data_seed is None else args.data_seed
        return ExampleSampler(args.source_weights, seed if args.shuffle_dataset else None)

    def peek_examples(self, dataset: DatasetOrMixture, example_count: int) -> list[dict[str, Any]]:
        """Return the next `example_count` examples, without advancing."""
        sources, (rows, _, _) = get_sources(dataset), self._find_next_rows(dataset, example_count)
        return [get_source_example(sources[name], name, index) for name, index in rows]

    def skip_examples(self, dataset: DatasetOrMixture, example_count: int) -> None:
        """Advance past the next `example_count` examples."""
        _, self._counters.prompts, self._counters.skipped_prompts = self._find_next_rows(dataset, example_count)

    def retire_prompts(self, dataset: DatasetOrMixture, groups: Sequence[RolloutGroup]) -> dict[str, float]:
        """Retire the prompts of the `groups` that reach `retire_pass_rate`, and return the metrics of retirement."""
        threshold, retired = self._args.retire_pass_rate, dict(self._counters.retired_prompts)
        if threshold is None:
            return {}
        passed = [group for group in groups if group.correct.nansum().item() / len(group.correct) >= threshold]
        for name, source_groups in split_by_source(passed).items():
            digests = dict.fromkeys(compute_json_digest(group.example) for group in source_groups)
            retired[name] = list(dict.fromkeys(retired.get(name, [])) | digests)
        self._counters.retired_prompts = retired
        metrics = {f"retired_prompts/{name}": len(retired.get(name, [])) for name in get_sources(dataset) if name}
        total_count = sum(map(len, retired.values()))
        return {"retired_prompts": total_count, **metrics, "all_prompts_retired": int(self.is_empty(dataset))}

    def is_empty(self, dataset: DatasetOrMixture) -> bool:
        """Return whether every row of `dataset` is retired."""
        return not self._find_active_sources(get_sources(dataset))

    def _find_next_rows(
        self, dataset: DatasetOrMixture, row_count: int
    ) -> tuple[list[tuple[str, int]], int, dict[str, int]]:
        """Return the source and index of the next `row_count` rows, then the new `prompts` and `skipped_prompts`.

        A retired row is replaced by the next one of its source, so a mixture keeps its weights until a source is empty.
        """
        sources, rows = get_sources(dataset), list[tuple[str, int]]()
        position, skipped_counts = self._counters.prompts, dict(self._counters.skipped_prompts)
        retired_by_source = self._find_active_sources(sources)
        assert retired_by_source, "every prompt is retired"
        while len(rows) < row_count:
            entries = self._sampler.get_source_positions(sources, position, row_count - len(rows))
            position += len(entries)
            for name, offset in entries:
                if name not in retired_by_source:
                    continue
                for skipped_count in count(skipped_counts.get(name, 0)):
                    index = self._sampler.get_row_index(sources, name, offset + skipped_count)
                    if not self._is_retired(sources[name], name, index, retired_by_source[name]):
                        break
                    skipped_counts[name] = skipped_count + 1
                rows.append((name, index))
        return rows, position, skipped_counts

    def _find_active_sources(self, sources: dict[str, Dataset]) -> dict[str, set[str]]:
        """Return the digests of the retired rows of each source that still has another row."""
        recorded = {} if self._args.retire_pass_rate is None else self._counters.retired_prompts
        retired = {name: set(recorded.get(name, ())) for name in sources}
        return {
            name: retired[name]
            for name, source in sources.items()
            if len(retired[name]) < len(source)
            or not all(self._is_retired(source, name, index, retired[name]) for index in range(len(source)))
        }

    def _is_retired(self, source: Dataset, name: str, index: int, retired_digests: set[str]) -> bool:
        if not retired_digests:
            return False
        if name not in self._digests or self._digests[name][0] is not source:
            self._digests[name] = source, {}
        digests = self._digests[name][1]
        if index not in digests:
            digests[index] = compute_json_digest(get_source_example(source, name, index))
        return digests[index] in retired_digests
