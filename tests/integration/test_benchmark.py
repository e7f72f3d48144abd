"""The benchmark's GPU workloads at a tiny size, and the process handling of the GPU scripts."""

import os
import sys
import time
from dataclasses import replace

import benchmark
import psutil
import pytest
import run_gpu_checks
from benchmark import format_report, parse_options, run_workload
from benchmark_measurement import BenchmarkResult, HardwareThroughput, measure_hardware_throughput, measure_variant
from benchmark_variants import GRPOExtVariant, TRLVariant, select_variants
from benchmark_workloads import WORKLOADS
from child_process import ChildError, call_in_child
from run_gpu_checks import Check, plan_stages, run_stages

from helpers.tiny import build_model

THROUGHPUT = HardwareThroughput("cpu", flops=1e11, bandwidth=1e10)


def make_tiny_workload(name, **changes):
    return replace(WORKLOADS[name], model=build_model(vocab_size=2048).config, max_tokens=16, **changes)


def parse_arguments(arguments):
    return parse_options(["llama3b", "--fp32", "--steps", "1", *arguments.split()])


def test_the_gpu_workload_runs_on_both_trainers_at_a_tiny_size():
    workload, options = make_tiny_workload("llama3b", prompt_count=1), parse_arguments("--trl-sizes 4 --trl-steps 2")
    throughput = measure_hardware_throughput()
    results = {
        variant: measure_variant(workload, variant, options, throughput)
        for variant in select_variants(workload, options)
    }
    our_cells, trl_cells = (result.cells for result in results.values())
    assert (len(our_cells["Step"]), len(trl_cells["Step"])) == (1, 2)
    for cells in (our_cells, trl_cells):
        assert 8 < cells["Tokens"][0] < 8 * 16  # some rows stop early
    # Both count the same prompt's tokens once.
    flops = [cells["Update TFLOP/s"][0] * cells["Update"][0] * 1e12 for cells in (our_cells, trl_cells)]
    token_flops = 6 * build_model(vocab_size=2048).num_parameters()
    assert flops[0] - flops[1] == pytest.approx(token_flops * (our_cells["Tokens"][0] - trl_cells["Tokens"][0]), abs=1)
    assert "Decode ms" in our_cells
    assert "TRL generate:4, over grpo_ext: Step" in format_report(results)


@pytest.mark.parametrize("name", ["generate:4", "static:4", "continuous:4"])
def test_each_trl_method_stops_at_every_eos_id_and_restores_the_length_after_the_warm_up(name):
    workload = replace(make_tiny_workload("llama3b", prompt_count=2, trl_generation_rows=8), max_tokens=64)
    options = parse_arguments(f"--contenders {name}")
    options.trl_settings = {"transformers_continuous_batching_config": {"num_blocks": 32, "max_batch_tokens": 512}}
    options.trl_settings["bf16"] = True
    [variant] = select_variants(workload, options)
    result = measure_variant(workload, variant, options, THROUGHPUT)
    assert 16 * 12 < result.cells["Tokens"][0] < 16 * 48  # the expected length is 28
    assert result.cells["Update"][0] > 0
    [note] = result.notes
    assert ("cast to torch.bfloat16" if name == "continuous:4" else "generates 8 rows at a time") in note


def test_the_dapo_workload_times_steps_of_one_round_and_of_four():
    workload, options = make_tiny_workload("llama3b_dapo", prompt_count=4, generation_count=2), parse_arguments("")
    [variant] = select_variants(workload, options)
    cells = measure_variant(workload, variant, options, THROUGHPUT).cells
    assert [cells["Rollout of 4 rounds"][0] / cells["Rollout of 1 round"][0]] == [cells["Ratio"]]


@pytest.mark.parametrize("arguments", ["--contenders liger", "--contenders generate:5", "--trl-steps 0"])
def test_invalid_options_are_rejected(arguments):
    with pytest.raises(SystemExit):
        parse_arguments(arguments)


def test_a_failure_prints_one_line_and_only_out_of_memory_falls_back_to_checkpointing(monkeypatch, capsys):
    outcomes = {
        GRPOExtVariant("grpo_ext", "dr_grpo"): 1.0,
        TRLVariant("generate", 8): ChildError("OutOfMemoryError: CUDA out of memory."),
        TRLVariant("generate", 8, checkpointing=True): 7.0,
        TRLVariant("continuous", 8): ChildError("ValueError: unsupported"),
        TRLVariant("static", 8): 9.0,
        TRLVariant("vllm", 8): 2.0,
    }

    def return_outcome(start_method, timeout, function, workload, variant, *others):
        if isinstance(outcome := outcomes.pop(variant), ChildError):
            raise outcome
        return BenchmarkResult({"Step": [outcome]})

    monkeypatch.setattr(benchmark, "call_in_child", return_outcome)
    options = parse_arguments("--trl-sizes 8 --contenders ours generate continuous static vllm")
    assert run_workload("llama3b", WORKLOADS["llama3b"], options, "spawn", None) == 1
    lines = capsys.readouterr().out.splitlines()
    assert not outcomes
    assert "FAIL llama3b, TRL continuous:8: ValueError: unsupported" in lines
    assert [line for line in lines if ", over " in line] == [
        "TRL generate+checkpointing:8, over grpo_ext: Step 7.00x",
        "TRL vllm:8, over grpo_ext: Step 2.00x",
    ]


def test_a_child_returns_its_result_or_reports_why_it_did_not():
    assert call_in_child("spawn", 60, int, "3") == 3
    for timeout, function, argument, message in (
        (60, int, "x", "ValueError: invalid literal"),
        (60, os._exit, 3, "exited with status 3"),
        (0.2, time.sleep, 60, "timed out after 0.2 s"),
    ):
        with pytest.raises(ChildError, match=message):
            call_in_child("spawn", timeout, function, argument)


def test_the_checks_continue_after_a_failure_and_a_timeout_kills_the_process_group(tmp_path, capsys):
    def make_check(name, code, timeout=60):
        return Check(name, [sys.executable, "-c", code], timeout)

    start_worker = "import subprocess; worker = subprocess.Popen(['sleep', '60']); print(worker.pid); worker.wait()"
    stages = [
        [make_check("slow", start_worker, timeout=2), make_check("failing", "raise SystemExit(3)")],
        [make_check("passing", "print('detail'); print('ok   result')")],
    ]
    assert sorted(run_stages(stages, tmp_path, total_timeout=60)) == ["failing", "slow"]
    output = capsys.readouterr().out
    assert output.index("FAIL slow: timed out") < output.index("[passing] ok   result") < output.index("ok   passing")
    assert "detail" not in output
    assert "\ndetail\n" in (tmp_path / "all.log").read_text()
    worker = int((tmp_path / "slow.log").read_text().split()[0])
    assert not psutil.pid_exists(worker) or psutil.Process(worker).status() == psutil.STATUS_ZOMBIE
    assert run_stages(stages[1:], tmp_path, total_timeout=0) == ["passing"]


def test_a_check_fails_without_its_expected_output(tmp_path):
    check = Check("tests", [sys.executable, "-c", "print('91 skipped')"], timeout=60, expected_output=" passed")
    assert run_stages([[check]], tmp_path, total_timeout=60) == ["tests"]


def test_benchmarks_run_last_and_alone_with_valid_arguments():
    correctness, *benchmarks = plan_stages(run_gpu_checks.parse_options([]))
    assert [check.name for check in correctness] == ["tests", "memory"]
    assert "--shared-gpu" in correctness[1].command
    assert [parse_options(check.command[2:]).workloads for [check] in benchmarks] == [["qwen1.5b"], ["llama3b"]]
