"""The per-problem scores in a run directory, and the key that says which of them are comparable."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from grpo_ext.config.fields import JUDGE_CONNECTION_KEYS
from grpo_ext.report.settings import flatten_dict, format_value, get_built_in_names, normalize_identity
from grpo_ext.rewards.identity import join_identities, upgrade_identity
from grpo_ext.runs.config import SAMPLING_KEYS, get_trainer_args, split_source_configs
from grpo_ext.runs.directory import RunDirectory, compute_json_digest
from grpo_ext.runs.evaluations import METRICS, format_metric_label, read_results

HELD_OUT, VALIDATION = "held out in training", "validation in training"
TRAINING_DATA = "training questions (not held out)"
TRAINING_EVALUATIONS = (HELD_OUT, VALIDATION, TRAINING_DATA)
EPISODE_COLUMNS = {"turns": "turns", "tool_calls": "tool calls"}  # the means that tables show, with their labels


def is_training_evaluation(name: str) -> bool:
    """Return whether the evaluation `name` ran during training. That of one source has the suffix `: SOURCE`."""
    return name.partition(": ")[0] in TRAINING_EVALUATIONS


class EvalKey(NamedTuple):
    """Identifies an evaluation. Scores are ranked together only if their keys are equal."""

    name: str
    metric: str  # the displayed label, such as `avg@8`
    is_fraction: bool
    problems_digest: str  # a digest of the questions and answers
    scorer_digest: str
    overrides: str = ""  # the evaluation's settings that differ from the run's
    sampling: str = ""  # a digest of the sampling settings; empty for greedy decoding
    environment: str = ""  # the identity of the tools and the environment, if there are any
    teacher: str = ""  # if the score is minus the KL to a teacher, a digest of what that KL depends on

    @property
    def display_scale(self) -> int:
        """Return the factor from a score to the unit that tables and command-line options use."""
        return 100 if self.is_fraction else 1

    @property
    def label(self) -> str:
        return f"{self.name} with {self.overrides}" if self.overrides else self.name


class ScoreRecord(NamedTuple):
    step: int
    eval_key: EvalKey
    values: Sequence[float | None]
    excluded_indices: Sequence[int] = ()  # of the training questions among the problems, which `values` omits
    completion_digests: Sequence[str] = ()
    episode_means: dict[str, float] | None = None  # with the keys of `EPISODE_COLUMNS`

    def align_values(self, values: Sequence[Any], missing: Any) -> np.ndarray:
        """Return `values` with `missing` at the excluded indices, to align runs with different exclusions."""
        if not self.excluded_indices:
            return np.array(values)
        excluded, remaining = set(self.excluded_indices), iter(values)
        count = len(values) + len(excluded)
        return np.array([missing if index in excluded else next(remaining) for index in range(count)])

    def align_scores(self) -> np.ndarray:
        """Return a score for each problem, which is NaN if the problem is excluded or has none."""
        return self.align_values(self.values, None).astype(float)


def read_held_out_scores(
    directory: RunDirectory, config: dict[str, Any], metrics: list[dict[str, Any]]
) -> Iterator[ScoreRecord]:
    """Yield the per-problem scores of each evaluation during training."""
    split_name = VALIDATION if config.get("data", {}).get("validation") else HELD_OUT
    reward_settings, teacher = _list_reward_settings(config), _identify_teacher(config)
    means_by_step = {
        line["step"]: {name: line[f"eval_episodes/{name}"] for name in EPISODE_COLUMNS}
        for line in metrics
        if "eval_episodes/turns" in line
    }
    lines = directory.read_scores()
    lines += _pool_sources(lines)
    names = {(line["step"], line.get("source")): TRAINING_DATA for line in lines if line.get("is_training_data")}
    for line in lines:
        step, metric, source = line["step"], line["metric"], line.get("source")
        is_accuracy = metric == "accuracy"
        identity = upgrade_identity(line.get("judge"), () if is_accuracy else get_built_in_names(config))
        uses_settings = not is_accuracy or "judge_reward@" in (identity or "")  # a judge's rubric is in the settings
        scorer_digest = compute_json_digest(
            [normalize_identity(identity, config), reward_settings if uses_settings else None]
        )
        name = names.get((step, source), split_name) + (f": {source}" if source else "")
        eval_key = EvalKey(
            name,
            metric,
            is_accuracy,
            line["problems"],
            scorer_digest,
            environment=_identify_environment(config, step),
            teacher=teacher,
        )
        details = line.get("excluded", ()), line.get("completion_digests", ())
        yield ScoreRecord(step, eval_key, line["scores"], *details, None if source else means_by_step.get(step))


def _list_reward_settings(config: dict[str, Any]) -> list[Any]:
    """Return the settings that a reward depends on, and that the identities of its functions may omit."""
    args = get_trainer_args(config)
    if "reward" not in config:
        return [config.get("resolved", {}).get("reward_funcs"), args.get("reward_weights")]
    return [
        {
            key: value
            for key, value in flatten_dict(source["reward"], "reward.")
            if key not in JUDGE_CONNECTION_KEYS and value is not None
        }
        | ({"reward.cosine.max_len": args.get("max_completion_length")} if "cosine" in source["reward"] else {})
        for source in split_source_configs(config).values()
    ]


def _identify_teacher(config: dict[str, Any]) -> str:
    """Return `EvalKey.teacher`, which is empty unless the run distills with no reward function.

    The KL is summed over a sampled completion, so it also depends on how that is sampled and where it ends.
    """
    resolved, args = config.get("resolved", {}), get_trainer_args(config)
    if not args.get("teacher") or {name.partition("/")[0] for name in resolved["reward_funcs"]} != {"no_reward"}:
        return ""
    settings = [args.get(key) for key in (*SAMPLING_KEYS, "max_completion_length", "stop_strings")]
    return compute_json_digest([resolved.get("teacher_weights") or args["teacher"], settings])


def _identify_environment(config: dict[str, Any], step: int) -> str:
    """Return the identity of the code that ran the episodes of `step`. `reward_history` has it after the rewards."""
    resolved = config.get("resolved", {})
    history = [entry for entry in resolved.get("reward_history", ()) if entry["from_step"] < max(step, 1)]
    return join_identities(history[-1]["scorers"][len(resolved.get("reward_funcs", ())) :]) if history else ""


def _pool_sources(lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return, for each evaluation of a mixture in `lines`, a line with the problems of all its sources.

    As in the metric `eval_accuracy`, a source with no accuracy is omitted if another has one.
    """
    lines_by_step: dict[int, dict[str, dict[str, Any]]] = {}
    for line in (line for line in lines if "source" in line):
        lines_by_step.setdefault(line["step"], {})[line["source"]] = line
    pooled_lines = []
    for step, lines_by_source in lines_by_step.items():
        parts = [lines_by_source[source] for source in sorted(lines_by_source)]
        parts = [part for part in parts if part["metric"] == "accuracy"] or parts
        pooled = {"step": step, "metric": parts[0]["metric"], "judge": parts[0]["judge"]}
        pooled |= {"scores": [], "excluded": [], "completion_digests": []}
        for part in parts:
            offset = len(pooled["scores"]) + len(pooled["excluded"])
            pooled["excluded"] += [offset + index for index in part.get("excluded", ())]
            pooled["scores"] += part["scores"]
            pooled["completion_digests"] += part.get("completion_digests", ())
        pooled["problems"] = compute_json_digest([part["problems"] for part in parts])
        pooled_lines.append(pooled | {"is_training_data": any(part.get("is_training_data") for part in parts)})
    return pooled_lines


def read_evaluation_scores(
    directory: RunDirectory, config: dict[str, Any], requested_metric: str | None
) -> Iterator[ScoreRecord]:
    results = read_results(directory.evaluations_path)
    for metric in [requested_metric] if requested_metric else reversed(METRICS[:2]):
        for result in (result for result in results if metric in result["scores"]):
            label = format_metric_label(metric, result["num_generations"])
            names = () if result["is_accuracy"] else get_built_in_names(config)
            scorer_digest = compute_json_digest([result["judge"], upgrade_identity(result["judge_code"], names)])
            overrides = ", ".join(f"{key}={format_value(value)}" for key, value in flatten_dict(result["given"]))
            sampling_digest = (
                "" if metric == "greedy" else compute_json_digest([result.get(key) for key in SAMPLING_KEYS])
            )
            eval_key = EvalKey(
                result["name"],
                label,
                result["is_accuracy"],
                result["problems_digest"],
                scorer_digest,
                overrides,
                sampling_digest,
                result.get("environment", {}).get("identity", ""),
            )
            details = result.get("excluded", ()), result.get("completion_digests", ())
            yield ScoreRecord(result["step"], eval_key, result["scores"][metric], *details, result.get("episodes"))
