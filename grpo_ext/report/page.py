"""The self-contained HTML report. Its Content Security Policy blocks all requests and all other scripts."""

import logging
from base64 import b64encode
from collections.abc import Sequence
from functools import cache
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, Template
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from grpo_ext.report.charts import build_curve_data, build_ranking_charts
from grpo_ext.report.comparison import Comparison, compare_runs
from grpo_ext.report.curves import AXIS_LABELS, assign_colors, list_axes, list_metrics, select_default_metrics
from grpo_ext.report.results import RunResults
from grpo_ext.report.reward_hacking import find_hacking_signs, format_hacking_warnings
from grpo_ext.report.rollout_samples import sample_rollouts, truncate_middle
from grpo_ext.report.run_groups import RunGroup
from grpo_ext.report.tables import build_ranking_tables, build_settings_table, format_conclusion
from grpo_ext.rewards.arguments import get_message_text
from grpo_ext.rewards.verifier import extract_reference_answer
from grpo_ext.runs import disk
from grpo_ext.runs.directory import RunDirectory

logger = logging.getLogger(__name__)

PAGE_SIGNATURE = '<meta name="generator" content="grpo_ext">'
_MAX_SAMPLED_GROUPS, _SAMPLE_COUNT = 12, 4


def write_page(
    comparison: Comparison, path: Path, hacking_signs: dict[RunResults, str], rollout_steps: Sequence[int] | None = None
) -> None:
    """Write the page of `comparison` to `path`. `rollout_steps` bounds the steps of its rollouts."""
    rankings = [
        {
            "conclusion": format_conclusion(ranking),
            "tables": build_ranking_tables(ranking),
            "charts": build_ranking_charts(comparison, ranking),
        }
        for ranking in comparison.rankings
    ]
    groups, best_first = comparison.groups, comparison.list_groups_best_first()
    scores, diagnostics = select_default_metrics(groups)
    axes = list_axes(groups)
    rollouts = sample_rollouts(_select_browsed_runs(best_first, hacking_signs), rollout_steps)
    if rollout_steps and not rollouts:
        comparison.notes.append("--rollout-steps {} {} selects no stored rollout.".format(*rollout_steps))
    page = _load_template().render(
        runs=[run for group in comparison.groups for run in group.runs],
        notes=comparison.ranking_errors + comparison.notes,
        rankings=rankings,
        warnings=format_hacking_warnings(hacking_signs),
        colors=assign_colors(groups),
        curves=build_curve_data(groups),
        metrics=list_metrics(groups),
        axes={axis: AXIS_LABELS[axis] for axis in axes},
        chart_rows=[[(score, axis) for axis in axes] for score in scores] + [[(name, "step") for name in diagnostics]],
        rollouts=rollouts,
        settings=build_settings_table(comparison),
        samples={
            group.label: pairs for group in best_first[:_MAX_SAMPLED_GROUPS] if (pairs := _select_sample_pairs(group))
        },
    )
    disk.write_text(path, page)


def write_run_page(directory: RunDirectory, is_finished: bool = False) -> None:
    """Write the report of the run in `directory`. `is_finished` ranks a run whose model is not yet saved."""
    if is_replaceable(directory.report_path, PAGE_SIGNATURE):
        comparison = compare_runs([directory.path], all_finished=is_finished)
        write_page(comparison, directory.report_path, find_hacking_signs(comparison.groups))
    else:
        logger.warning(f"{directory.report_path} is not a grpo_ext report, so it is not overwritten.")


def is_replaceable(path: Path, signature: str) -> bool:
    """Return whether `path` is missing, is empty, or has `signature` near its start, which marks a generated file."""
    if not path.exists():
        return True
    with path.open("rb") as file:
        return not (prefix := file.read(200)) or signature.encode() in prefix


@cache
def _load_template() -> Template:
    package_directory = files(__package__)
    scripts = [(package_directory / name).read_text(encoding="utf-8") for name in ("charts.js", "rollouts.js")]
    scripts.insert(0, get_plotlyjs())
    hashes = " ".join(f"'sha256-{b64encode(sha256(script.encode()).digest()).decode()}'" for script in scripts)
    constants = {"scripts": list(map(Markup, scripts)), "hashes": Markup(hashes)}
    return Environment(autoescape=True).from_string(
        (package_directory / "page.html").read_text(encoding="utf-8"), constants
    )


def _select_browsed_runs(groups: list[RunGroup], hacking_signs: dict[RunResults, str]) -> dict[RunResults, str]:
    """Return the runs whose rollouts the page has, with labels: flagged runs, each group's first seed, and so on."""
    runs = [(index, run, group.label) for group in groups for index, run in enumerate(group.runs)]
    runs.sort(key=lambda item: (item[1] not in hacking_signs, item[0]))
    return {run: f"{label}: {run.directory.path}" for _, run, label in runs[:_MAX_SAMPLED_GROUPS]}


def _select_sample_pairs(group: RunGroup) -> list[dict[str, Any]]:
    """Return pairs of completions from the start and the end of the first run in `group`.

    They answer the same held-out problems if the run was evaluated twice, and otherwise come from training steps.
    """
    directory = group.runs[0].directory
    records = directory.read_head_and_tail_completions(held_out_only=True)
    if len({record["step"] for record in records}) < 2:
        all_records = directory.read_head_and_tail_completions()
        records = [record for record in all_records if record.get("split") != "held_out"] or records
    steps = sorted({record["step"] for record in records[:1] + records[-1:]})
    samples_by_step = [
        [_format_sample(record) for record in records if record["step"] == step][:_SAMPLE_COUNT] for step in steps
    ]
    return [
        {"samples": pair, "has_same_prompt": len({sample["prompt"] for sample in pair}) == 1}
        for pair in zip(*samples_by_step, strict=False)
    ]


def _format_sample(record: dict[str, Any]) -> dict[str, Any]:
    reference = None if record.get("answer") is None else extract_reference_answer(record["answer"])
    texts = {
        "prompt": get_message_text(record.get("prompt", "")),
        "completion": record.get("completion", ""),
        "answer": reference,
    }
    return record | {name: text and truncate_middle(str(text)) for name, text in texts.items()}
