"""Train every run of the study in docs/testbed.md, and print its analysis. Repeating the command resumes the study.

python scripts/run_testbed_study.py DIRECTORY [OVERRIDE ...]
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from analyze_testbed_study import CONTROLS, MAIN_SWEEP, TRL_DIRECTORY, find_runs, write_analysis

from grpo_ext import train

_TRL_SEED_COUNT = 3


def run_sweep(directory: Path, seeds: range, overrides: list[str]) -> None:
    sweep = [f"output_dir={directory}", f"seed={','.join(map(str, seeds))}"]
    sys.argv[1:] = ["experiment=testbed_study", "hydra/launcher=parallel", *overrides, *sweep]
    train.main()


def run_trl_seed(run_path: Path, directory: Path, seed: int) -> None:
    if not (path := directory / f"{seed}.json").exists():
        from testbed_trl import train_with_trl

        train_with_trl(run_path, seed, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("overrides", nargs="*", help="overrides of grpo_ext.train, for every sweep")
    parser.add_argument("--seed-count", type=int, default=5, help="for each arm; GRPO gets twice as many")
    options = parser.parse_args()
    directory, seed_count = options.directory, options.seed_count

    run_sweep(directory / MAIN_SWEEP, range(seed_count), options.overrides)
    for name, (algo, changes) in CONTROLS.items():
        rate = find_runs(directory / MAIN_SWEEP, algo)[0].read_args()["learning_rate"]
        # A sweep that changes no setting adds seeds to the main arm.
        seeds = range(seed_count) if changes else range(seed_count, 2 * seed_count)
        arm = [f"algo={algo}", f"learning_rate={rate}", "max_learning_rate_trials=null", *changes]
        run_sweep(directory / name, seeds, [*options.overrides, *arm])
    run_seed = partial(run_trl_seed, find_runs(directory / MAIN_SWEEP, "grpo")[0].path, directory / TRL_DIRECTORY)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as executor:
        list(executor.map(run_seed, range(min(seed_count, _TRL_SEED_COUNT))))
    write_analysis(directory)


if __name__ == "__main__":
    main()
