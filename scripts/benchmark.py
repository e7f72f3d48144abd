"""Time our trainer and stock `trl.GRPOTrainer` on the same jobs, one at a time, each in its own process.

    python scripts/benchmark.py gsm8k real_reward kl few_shot quickstart 360m lora
    python scripts/benchmark.py tools slow_tools        # four-turn episodes, with a tool that takes 0 or 200 ms
    python scripts/benchmark.py qwen3_5 qwen3_moe olmo3 phi3 granite ministral3 lfm2 gemma3 gemma4 --steps 1
    python scripts/benchmark.py qwen1.5b llama3b        # one 80 GB GPU; random weights, so nothing is downloaded
    python scripts/benchmark.py qwen1.5b_64 --contenders ours generate+liger:16 --trl-steps 1     # 64 prompts, not 16
    python scripts/benchmark.py llama3b_dapo            # our rollout of four resampling rounds against one of one

Both get the same model, prompts in the same order, sampling settings, reward, loss, fp32 weights, compute precision
and allocator settings. Ours runs at its defaults, with compiled layers in the GPU workloads. TRL's fastest variant
without vLLM is the baseline. Unless a workload has the real reward, rewards alternate between 0 and 1, so that no row
is skipped.

Each name in --contenders is `ours`, `trl` for TRL's usual variants, or METHOD[+liger][+checkpointing][:SIZE]. SIZE is
the row count of a micro-batch, by default each of the workload's sizes. A variant that runs out of memory is repeated
with checkpointing.

    generate      transformers' `generate`
    static        the same with a static KV cache, which TRL does not compile
    compiled      the same, compiled by overriding TRL's `disable_compile`; not in `trl`, and reported separately
    continuous    transformers' continuous batching, for which TRL casts the policy to bf16
    vllm          a colocated engine; reported separately

With `--algos dr_grpo ppo prime`, it compares those algorithms with each other instead, each with its own number of
updates. Their learning rate is 0, so that all of them sample the same tokens in every step.
"""

import argparse
import json
import multiprocessing
import os
from statistics import median
from typing import Any

from child_process import ChildError, call_in_child, choose_start_method  # isort: skip

from benchmark_measurement import BenchmarkResult, HardwareThroughput, measure_hardware_throughput, measure_variant
from benchmark_variants import GRPOExtVariant, TrainerVariant, TRLVariant, get_fallback, select_variants
from benchmark_workloads import WORKLOADS, Workload
from tabulate import tabulate

from grpo_ext.trainers import TRAINERS


def get_median(cell: Any) -> float:
    return median(cell) if isinstance(cell, list) else cell


def format_cell(cell: Any) -> str:
    decimals = 2 if get_median(cell) < 10 else 1 if get_median(cell) < 1000 else 0
    text = f"{get_median(cell):.{decimals}f}"
    if isinstance(cell, list) and len(cell) > 1:
        text += f" ({min(cell):.{decimals}f}–{max(cell):.{decimals}f})"
    return text


def format_report(results: dict[TrainerVariant, BenchmarkResult]) -> str:
    """Return the table, and the ratios of the other variants to the first grpo_ext variant."""
    rows = [
        {"Trainer": variant.name} | {column: format_cell(cell) for column, cell in result.cells.items()}
        for variant, result in results.items()
    ]
    lines = [tabulate(rows, "keys", "github", disable_numparse=True), ""]
    lines += [f"{variant.name}: {note}." for variant, result in results.items() for note in result.notes]
    our_variants = [variant for variant in results if isinstance(variant, GRPOExtVariant)]
    if not our_variants:
        return "\n".join(lines)
    reference, compared = results[our_variants[0]].cells, list[TrainerVariant](our_variants[1:])
    trl_variants = [variant for variant in results if isinstance(variant, TRLVariant)]
    trl_variants.sort(
        key=lambda variant: get_median(results[variant].cells.get("Total", results[variant].cells["Step"]))
    )
    compared += [variant for variant in trl_variants if variant.is_baseline][:1]
    compared += [variant for variant in trl_variants if not variant.is_baseline]
    for variant in compared:
        cells = results[variant].cells
        columns = [column for column in ("Total", "Step", "Rollout", "Update", "Peak GB") if column in cells]
        ratios = ", ".join(f"{name} {get_median(cells[name]) / get_median(reference[name]):.2f}x" for name in columns)
        lines.append(f"{variant.name}, over {our_variants[0].name}: {ratios}")
    return "\n".join(lines)


def run_workload(
    title: str,
    workload: Workload,
    options: argparse.Namespace,
    start_method: str,
    throughput: HardwareThroughput | None,
) -> int:
    """Print a line for each variant as it ends, then the report. Return the number of failures."""
    results: dict[TrainerVariant, BenchmarkResult] = {}
    pending, failure_count = select_variants(workload, options), 0
    while pending:
        variant = pending.pop(0)
        try:
            result = call_in_child(
                start_method, options.timeout, measure_variant, workload, variant, options, throughput
            )
        except ChildError as error:
            if error.is_out_of_memory and (fallback := get_fallback(variant)):
                print(f"OOM  {title}, {variant.name}: ran out of memory", flush=True)
                if fallback not in pending and fallback not in results:
                    pending.insert(0, fallback)
            else:
                print(f"FAIL {title}, {variant.name}: {error}", flush=True)
                failure_count += 1
            continue
        results[variant] = result
        parts = [f"{column} {format_cell(cell)}" for column, cell in result.cells.items()] + result.notes
        print(f"ok   {title}, {variant.name}: {'; '.join(parts)}", flush=True)
        if result.error:
            print(f"FAIL {title}, {variant.name}: {result.error}", flush=True)
            failure_count += 1
    if results:
        print(f"\n{title}: seconds, as medians with their range\n\n{format_report(results)}\n", flush=True)
    return failure_count


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--gsm8k", default="openai/gsm8k", help="a Hub id, file or directory")
    parser.add_argument("--math", default="HuggingFaceH4/MATH-500", help="a Hub id, file or directory")
    parser.add_argument("--contenders", nargs="+", default=["ours", "trl"], help="see above")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one untimed")
    parser.add_argument("--trl-steps", type=int, help="timed steps for TRL, instead of --steps")
    parser.add_argument("--timeout", type=float, help="seconds for each variant")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fp32", action="store_true", help="compute in fp32, as on a CPU without bf16 instructions")
    parser.add_argument("--trl-sizes", type=int, nargs="+", help="rows in a micro-batch, instead of the workload's")
    parser.add_argument("--our-settings", type=json.loads, default={}, help="a JSON object of our config's fields")
    parser.add_argument("--trl-settings", type=json.loads, default={}, help="a JSON object of GRPOConfig's fields")
    parser.add_argument(
        "--algos", nargs="+", choices=TRAINERS, help="compare these algorithms with the first, without TRL"
    )
    options = parser.parse_args(arguments)
    if options.steps < 1 or (options.trl_steps is not None and options.trl_steps < 1):
        parser.error(f"--steps={options.steps} and --trl-steps={options.trl_steps} must each be 1 or more")
    for title in options.workloads:
        try:
            if not select_variants(WORKLOADS[title], options):
                parser.error(f"{title} times only our trainer; add ours to --contenders")
        except ValueError as error:
            parser.error(str(error))
    return options


def main() -> None:
    options = parse_options()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # stock TRL would report each run
    start_method, throughput, failure_count = choose_start_method(), None, 0
    if any(WORKLOADS[title].is_for_gpu for title in options.workloads):
        try:
            throughput = call_in_child(start_method, options.timeout, measure_hardware_throughput)
            rates = f"matmul {throughput.flops / 1e12:.1f} TFLOP/s; copy {throughput.bandwidth / 1e12:.2f} TB/s"
            print(f"ok   hardware throughput, {throughput.device_name}: {rates}", flush=True)
        except ChildError as error:
            print(f"FAIL hardware throughput: {error}", flush=True)
            failure_count += 1
    multiprocessing.set_forkserver_preload(["benchmark_measurement"])
    for title in options.workloads:
        workload = WORKLOADS[title]
        # The family workloads are short, so their processes share one set of imports, which "Start-up" then omits.
        method = "forkserver" if workload.has_fixed_lengths and start_method == "spawn" else start_method
        failure_count += run_workload(title, workload, options, method, throughput if workload.is_for_gpu else None)
    raise SystemExit(f"{failure_count} of the measurements failed" if failure_count else 0)


if __name__ == "__main__":
    main()
