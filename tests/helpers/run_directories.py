"""Helpers that write run directories with known scores."""

import numpy as np
import pyarrow as pa
import yaml

from grpo_ext.runs.directory import RunDirectory
from grpo_ext.runs.rollouts import RolloutWriter

HTML_INJECTION = "</script><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">"
PROBLEM_EASINESS = np.random.default_rng(0).normal(size=400)


def write_run(path, algo="grpo", seed=0, skill=0.0, steps=4, problems="a", system="s", **args):
    """Write a run to `path`. A higher `skill` gives a correct score on more problems."""
    directory, rng = RunDirectory(path), np.random.default_rng([seed, *str(path).encode()[-20:]])
    directory.path.mkdir(parents=True)
    args = {"seed": seed, "max_steps": 4, "eval_strategy": "steps", "output_dir": str(path)} | args
    config = {"format_version": 1, "algo": {"name": algo}, "data": {"name": "d"}, "prompt": {"system": system}}
    directory.config_path.write_text(
        yaml.safe_dump(config | {"seed": seed, "resolved": {"args": args, "data_sample": "x1"}})
    )
    for step in range(steps + 1):
        if step:
            line = {"accuracy": step / 10 + seed / 100, "generated_tokens": 100 * (seed + 1), "step_time": 30}
            directory.add_metrics({"step": step} | line | {"entropy": 1, "kl": 0.1, "completions/mean_length": 5})
        if step in (0, 4):
            scores = 1.0 * (PROBLEM_EASINESS + (skill + 0.3 * rng.normal(size=400) if step else -1) > 0)
            directory.add_metrics({"step": step, "eval_accuracy": scores.mean(), "eval_problems": 400})
            record = {"step": step, "split": "held_out"}
            directory.add_completions(
                [record | {"prompt": HTML_INJECTION, "completion": f"{HTML_INJECTION} at {step}", "reward": 0}]
            )
            directory.add_scores(
                record | {"judge": "j", "metric": "accuracy", "problems": problems, "scores": scores.tolist()}
            )


def write_scores(path, accuracies, excluded=()):
    """Replace the held-out scores of the run in `path`. At each step of `accuracies`, the first problems are solved."""
    directory, count = RunDirectory(path), len(PROBLEM_EASINESS) - len(excluded)
    directory.scores_path.unlink()
    for step, accuracy in accuracies.items():
        record = {"step": step, "split": "held_out", "judge": "j", "metric": "accuracy", "problems": "a"}
        scores = [float(index < round(accuracy * count)) for index in range(count)]
        directory.add_scores(record | {"excluded": list(excluded), "scores": scores})


def write_sweep(path, skills, seeds=3, **settings):
    for algo, skill in skills.items():
        for seed in range(seeds):
            write_run(path / f"{len(list(path.glob('*')))}", algo, seed, skill, **settings)


def write_rollouts(path, steps, make_row, prompt_count=16):
    """Store two completions for each prompt of `steps`. `make_row(prompt_index)` returns columns to replace."""
    writer = RolloutWriter(RunDirectory(path).rollouts_path, 1e9)
    defaults = {"status": "trained", "tokens": 5, "truncated": False, "verdict": "right", "reward": 1.0, "extra": "{}"}
    for step in steps:
        rows = []
        for index in range(prompt_count):
            question = f"Problem {index} of step {step}"
            row = {"step": step, "group": index, "prompt": question, "question": question, "answer": str(index)}
            rows += [defaults | row | {"advantage": 0.0} | make_row(index)] * 2
        writer.write_step(step, pa.Table.from_pylist(rows))
