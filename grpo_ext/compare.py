"""Compare runs: which setting scored best, and whether seeds and problems could explain the difference.

    python -m grpo_ext.compare SWEEP_OR_RUNS...

It prints the tables, and writes them as CSV, Markdown and LaTeX beside one offline page, report.html.
"""

import argparse
from pathlib import Path

from grpo_ext.runs.evaluations import METRICS
from grpo_ext.validation import InputError


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m grpo_ext.compare", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="SWEEP_OR_RUNS", help="run directories, or directories of them"
    )
    parser.add_argument(
        "--output-dir", type=Path, help="by default the given directory if there is only one, else ./comparison"
    )
    parser.add_argument(
        "--metric", choices=METRICS, help="the evaluation metric; by default avg if it was measured, else greedy"
    )
    parser.add_argument("--gap", type=float, help="estimate the seeds that detect this difference; by default 5 points")
    parser.add_argument("--target", type=float, help="report the tokens and time to reach this accuracy, in percent")
    parser.add_argument(
        "--figures",
        nargs="*",
        metavar="LOGGED_METRIC",
        help="draw figures as PDF, SVG and PNG; any names from metrics.jsonl replace the default panels",
    )
    parser.add_argument("--x-axis", choices=("step", "tokens", "time"), help="of those panels; by default step")
    parser.add_argument(
        "--rollout-steps", nargs=2, type=int, metavar=("FIRST", "LAST"), help="sample the page's rollouts from these"
    )
    options = parser.parse_args()
    if options.x_axis and options.figures is None:
        parser.error(f"--x-axis {options.x_axis} has no effect without --figures")
    if options.rollout_steps and options.rollout_steps != sorted(options.rollout_steps):
        parser.error(f"--rollout-steps has FIRST={options.rollout_steps[0]} after LAST={options.rollout_steps[1]}")
    from grpo_ext.report.outputs import write_comparison

    try:
        comparison = write_comparison(
            options.paths,
            options.output_dir,
            options.metric,
            options.gap,
            options.target,
            figure_metrics=options.figures,
            figure_axis=options.x_axis or "step",
            rollout_steps=options.rollout_steps,
        )
    except (InputError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    if comparison.ranking_errors and not comparison.rankings:
        raise SystemExit("error: these runs cannot be ranked; the notes above say why.")


if __name__ == "__main__":
    main()
