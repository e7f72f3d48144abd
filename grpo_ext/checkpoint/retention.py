"""The retention policy, which keeps the newest checkpoints and the one with the best held-out score."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from grpo_ext.runs import disk
from grpo_ext.runs.directory import RunDirectory, parse_step


@dataclass
class RetentionPolicy:
    """Selects checkpoints by the scores in metrics.jsonl, so a resumed run or a remote copy needs no extra state."""

    run_directory: RunDirectory
    checkpoint_limit: int | None  # None or 0 keeps every checkpoint
    metric: str | None = None  # None selects accuracy, or reward if the run has no accuracy
    lower_is_better: bool = False

    def find_best_step(self, steps: Collection[int]) -> int | None:
        """Return the step in `steps` with the best score (the earliest in a tie), or None if none was evaluated."""
        lines = [line for line in self.run_directory.read_metrics() if line["step"] in steps]
        default_metric = "accuracy" if any("eval_accuracy" in line for line in lines) else "reward"
        metric_key = "eval_" + (self.metric or default_metric).removeprefix("eval_")
        scores = {line["step"]: line[metric_key] for line in lines if line.get(metric_key) is not None}
        return (min if self.lower_is_better else max)(scores, key=scores.__getitem__, default=None)

    def find_prunable_steps(self, steps: Collection[int]) -> set[int]:
        if not self.checkpoint_limit:
            return set()
        return set(sorted(steps)[: -self.checkpoint_limit]) - {self.find_best_step(steps)}

    def partition_checkpoints(self) -> tuple[list[Path], list[Path]]:
        """Return the local checkpoints to keep and those to prune, each oldest first."""
        paths = self.run_directory.list_checkpoints()
        prunable_steps = self.find_prunable_steps({parse_step(path.name) for path in paths})
        retained = [path for path in paths if parse_step(path.name) not in prunable_steps]
        return retained, [path for path in paths if path not in retained]

    def prune_checkpoints(self) -> None:
        for path in self.partition_checkpoints()[1]:
            disk.remove_atomically(path)
