"""The stored results of `evaluate`: one directory per evaluation, named after a digest of its inputs."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from grpo_ext.runs import disk

METRICS = ("avg", "greedy", "pass", "maj")  # a comparison ranks by the first of these that was measured
_RESULT_FILE, _PROBLEMS_FILE = "result.json", "problems.jsonl"


def format_metric_label(metric: str, sample_count: int) -> str:
    return metric if metric == "greedy" else f"{metric}@{sample_count}"


def write_evaluation(directory: Path, result: dict[str, Any], problems: Iterable[dict[str, Any]]) -> None:
    with disk.write_atomically(directory) as temporary_path:
        temporary_path.mkdir()
        (temporary_path / _RESULT_FILE).write_text(json.dumps(result, default=str) + "\n", encoding="utf-8")
        with (temporary_path / _PROBLEMS_FILE).open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(problem, default=str) + "\n" for problem in problems)


def read_results(directory: Path) -> list[dict[str, Any]]:
    """Return the results of the evaluations stored in `directory`, oldest first."""
    results = [_read_result(path.parent) for path in directory.glob(f"[!.]*/{_RESULT_FILE}")]
    return sorted(results, key=lambda result: result["time"])


def _read_result(directory: Path) -> dict[str, Any]:
    """Return the result stored in `directory`.

    A result without the key `excluded` has a score for every row, so the scores of repeated prompts become None.
    """
    result = json.loads((directory / _RESULT_FILE).read_bytes())
    if "excluded" not in result and (directory / _PROBLEMS_FILE).exists():
        prompts = [json.dumps(problem["prompt"]) for problem in read_problems(directory)]
        first_indices = {prompt: index for index, prompt in reversed(list(enumerate(prompts)))}
        for name, scores in result["scores"].items():
            result["scores"][name] = [
                score if first_indices[prompts[index]] == index else None for index, score in enumerate(scores)
            ]
    return result


def read_problems(directory: Path) -> list[dict[str, Any]]:
    with (directory / _PROBLEMS_FILE).open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]
