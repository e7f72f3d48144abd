"""Writing a run's config, metrics, completions and rollouts to its directory, its tracker and the progress bar."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, TrainerCallback, TrainerControl, TrainerState
from trl.trainer.utils import get_config_model_id

from grpo_ext.config.step_config import StepConfig
from grpo_ext.rollout.dynamic_sampling import DynamicSamplingResult
from grpo_ext.rollout.groups import Rollout, RolloutGroup, split_by_source
from grpo_ext.runs.config import split_source_configs
from grpo_ext.runs.counters import RunCounters
from grpo_ext.runs.directory import RunDirectory
from grpo_ext.runs.progress import ProgressBar
from grpo_ext.runs.rollouts import RolloutWriter
from grpo_ext.runs.secrets import redact_secrets
from grpo_ext.runs.trackers.tracker import Tracker
from grpo_ext.training.held_out_filter import HeldOutFilter
from grpo_ext.training.metrics import build_completion_records, digest_groups, get_problem_scores
from grpo_ext.training.rollout_table import build_rollout_table
from grpo_ext.training.scorer_history import ScorerHistory

logger = logging.getLogger(__name__)

# How many groups of each step and of each evaluation are previewed in completions.jsonl and the tracker.
_STORED_TRAIN_GROUPS, _STORED_HELD_OUT_GROUPS = 1, 16


class RunLoggerCallback(TrainerCallback):
    """Only the main process writes, and only between `on_train_begin` and `close`. It changes no training state."""

    def __init__(
        self,
        run_directory: RunDirectory,
        model_config: PreTrainedConfig,
        correctness_indices: Sequence[int],
        held_out_filter: HeldOutFilter,
        counters: RunCounters,
    ) -> None:
        self.run_directory, self._model_config = run_directory, model_config
        self._correctness_indices = correctness_indices
        self._held_out_filter, self._counters = held_out_filter, counters
        self.settings: dict[str, Any] = {}  # added to config.yaml; the command line puts its own settings here
        self._progress_bar: ProgressBar | None = None
        self._rollout: tuple[DynamicSamplingResult, Rollout, Tensor] | None = None

    def set_run(
        self, resolved: dict[str, Any], reward_functions: Sequence[Any], checkpoint: Path | None, changes: list[str]
    ) -> None:
        """Set config.yaml's `resolved` section, and the `checkpoint` that the run resumes with allowed `changes`."""
        self._resolved, self._checkpoint, self._changes = resolved, checkpoint, changes
        self._reward_functions = reward_functions

    def on_train_begin(self, args: StepConfig, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if not state.is_world_process_zero:
            return
        step = state.global_step
        self._scorers = ScorerHistory(self._reward_functions, self._correctness_indices, step, self._checkpoint)
        if self._checkpoint is not None:
            changes = self._changes + (["the reward functions are not the same"] if self._scorers.has_changed else [])
            logger.info("; ".join([f"resuming from {self._checkpoint}", *changes]))
        for note in self._held_out_filter.notes:
            logger.info("note: %s", note)
        settings = self.settings | self._describe_sources() | {"resolved": self._scorers.record | self._resolved}
        self.run_directory.initialize_run(redact_secrets(settings), step, bool(args.eval_on_start))
        self._held_out_filter.save_trained_ids(self.run_directory.path)
        self._rollout_writer = RolloutWriter(self.run_directory.rollouts_path, args.rollout_storage_gb * 1e9)
        self._tracker = Tracker(self.run_directory, step)
        token_count, show_bar = self._counters.generated_tokens, not args.disable_tqdm
        self._progress_bar = ProgressBar(step, token_count, state.max_steps, args.max_generated_tokens, show_bar)

    def _describe_sources(self) -> dict[str, Any]:
        """Return what cannot be inferred later: which names are Hub ids, and how a program quantized its model."""
        config = self._model_config
        paths = [source.get("data", {}).get("path") for source in split_source_configs(self.settings).values()]
        names = filter(None, (get_config_model_id(config), *paths))
        sources: dict[str, Any] = {"from_hub": [name for name in names if not Path(name).expanduser().exists()]}
        sources["working_dir"] = self.settings.get("working_dir", str(Path.cwd()))
        if "peft" not in self.settings and getattr(config, "quantization_config", None):
            sources["quantization"] = config.to_dict()["quantization_config"]
        return sources

    def show_phase(self, name: str) -> None:
        if self._progress_bar is not None:
            self._progress_bar.set_phase(name)

    def set_rollout(self, result: DynamicSamplingResult, rollout: Rollout, advantages: Tensor) -> None:
        """Keep a step's `rollout` of `result`, and its (B, T) `advantages`, until `on_step_end` stores them."""
        self._rollout = result, rollout, advantages

    def set_step_result(self, metrics: dict[str, float], groups: Sequence[RolloutGroup]) -> None:
        """Keep a step's `metrics` and `groups` until `on_step_end`, when the Trainer has counted the step."""
        self._step_result = metrics, groups

    def on_step_end(self, args: StepConfig, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        rollout, self._rollout = self._rollout, None
        if self._progress_bar is not None:
            metrics, groups = self._step_result
            if rollout and args.rollout_storage_gb:
                self._rollout_writer.write_step(state.global_step, build_rollout_table(state.global_step, *rollout))
            self._write_records(state.global_step, "train", metrics, groups[:_STORED_TRAIN_GROUPS])
            self._progress_bar.log_step(state.global_step, metrics)

    def write_evaluation(self, step: int, metrics: dict[str, float], groups: Sequence[RolloutGroup]) -> None:
        if self._progress_bar is None:
            return
        groups_by_source = split_by_source(groups)
        stored = [group for members in groups_by_source.values() for group in members[:_STORED_HELD_OUT_GROUPS]]
        self._write_records(step, "held_out", metrics, stored)
        for source, members in groups_by_source.items():
            scores = get_problem_scores(members)
            line = {"step": step, "split": "held_out", "judge": self._scorers.identity_by_metric[scores["metric"]]}
            line |= self._held_out_filter.describe_problems(source, [group.example for group in members]) | scores
            line |= {"source": source} if source else {}
            self.run_directory.add_scores(line | ({"completion_digests": digest_groups(members)} if step == 0 else {}))
        self._progress_bar.log_evaluation(step, metrics)

    def close(self, failed: bool = False) -> None:
        if self._progress_bar is not None:
            self._progress_bar.close()
            self._progress_bar = None
            self._scorers.close()
            self._tracker.close(failed)

    def _write_records(self, step: int, split: str, metrics: dict[str, float], groups: Sequence[RolloutGroup]) -> None:
        self.run_directory.add_metrics({"step": step} | metrics)
        records = [{"step": step, "split": split} | record for record in build_completion_records(groups)]
        records = redact_secrets(records)
        self.run_directory.add_completions(records)
        self._tracker.log(step, split == "held_out", metrics, records)
