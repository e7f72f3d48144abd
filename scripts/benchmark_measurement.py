"""Measurement of one trainer variant on one workload for `benchmark.py`, and of the hardware's peak throughput."""

import argparse
import resource
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import mean, median
from typing import Any

import psutil
import torch
from benchmark_tools import TURN_COUNT, build_tool_model, make_tool
from benchmark_variants import GRPOExtVariant, TrainerVariant, TRLVariant, build_trl_trainer, describe_trl_trainer
from benchmark_workloads import STOP_ID, SYSTEM_PROMPT, Workload, build_random_model, load_problems
from child_process import describe_error
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback

from grpo_ext import hardware
from grpo_ext.config.groups import read_built_in_config
from grpo_ext.data.arithmetic import arithmetic
from grpo_ext.data.dataset import as_dataset
from grpo_ext.evals.held_out import select_deterministic_sample
from grpo_ext.models.preparation import get_compute_dtype
from grpo_ext.patches import configure_cpu_allocator
from grpo_ext.rewards import accuracy_reward
from grpo_ext.rollout import LocalSampler, Sampling
from grpo_ext.trainers import TRAINERS

_MAX_STEPS, _EVAL_INTERVAL = 60, 2  # of a workload with `target_accuracy`
_DECODE_PROMPTS = 16
# After the round count changes, one step prefetches the previous count and the next captures graphs for the new one.
_UNTIMED_RESAMPLING_STEPS = 2


@dataclass(frozen=True)
class HardwareThroughput:
    device_name: str
    flops: float  # of a matmul
    bandwidth: float  # of a copy, in bytes read and written per second


@dataclass
class BenchmarkResult:
    cells: dict[str, Any]  # by column: a number, or a list with one for each timed step
    notes: list[str] = field(default_factory=list)
    error: str | None = None  # from a measurement after training, which leaves the other cells valid


def get_synchronized_time() -> float:
    if hardware.has_accelerator():
        torch.accelerator.synchronize()
    return time.time()


def time_call(function: Callable[[], Any], repeats: int, warm_ups: int = 1) -> float:
    """Return the mean seconds of `repeats` calls."""
    for _ in range(warm_ups):
        function()
    start_time = get_synchronized_time()
    for _ in range(repeats):
        function()
    return (get_synchronized_time() - start_time) / repeats


def measure_hardware_throughput() -> HardwareThroughput:
    """Measure the device's matmul and copy rates on random data, since a GPU multiplies constant data faster."""
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    size, dtype = (512, torch.float32) if device.type == "cpu" else (8192, torch.bfloat16)
    left, right = torch.randn(2, size, size, dtype=dtype, device=device)
    source, destination = torch.randn(2, 16 * size**2, dtype=dtype, device=device)
    return HardwareThroughput(
        device_name=torch.cuda.get_device_name() if device.type == "cuda" else device.type,
        flops=2 * size**3 / time_call(lambda: left @ right, 20, warm_ups=3),
        bandwidth=2 * source.nbytes / time_call(lambda: destination.copy_(source), 20, warm_ups=3),
    )


def measure_gflops(trainer: Any) -> float:
    """Return the current matmul rate in GFLOP/s. It bounds the step's speed, and reveals load on a shared machine."""
    size, device = 4096 if hardware.has_accelerator() else 1024, trainer.accelerator.device
    x = torch.randn(size, size, generator=torch.Generator()).to(device, get_compute_dtype(trainer.accelerator))
    return 2 * size**3 / time_call(lambda: x @ x, 50) / 1e9


@dataclass(eq=False)
class TimingCallback(TrainerCallback):
    """Both trainers score completions between sampling and updating, so the reward function marks those boundaries."""

    workload: Workload
    round_counts: list[int]  # how many resampling rounds the reward makes each step need
    trainer: Any = None
    startup_seconds: float = 0.0
    steps: list[dict[str, float]] = field(default_factory=list)
    prompt_tokens: list[int] = field(default_factory=list)  # of each step's distinct prompts, in a GPU workload
    accuracy: float = 0.0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.startup_seconds = self.startup_seconds or get_synchronized_time() - psutil.Process().create_time()
        self.gflops = {} if self.workload.is_for_gpu else {"GFLOP/s": measure_gflops(self.trainer)}
        self.totals: Any = Counter()
        self.prompts: list[Any] = []
        self.step_start_time = self.rollout_start_time = get_synchronized_time()

    def on_substep_end(self, args: Any, *others: Any, **kwargs: Any) -> None:
        """TRL generates again within a step if `steps_per_generation` is below `gradient_accumulation_steps`."""
        self.totals["micro-batches"] += 1
        if self.totals["micro-batches"] % args.steps_per_generation == 0:
            self.rollout_start_time = get_synchronized_time()

    def compute_rewards(self, prompts: list[Any], completion_ids: list[list[int]], **kwargs: Any) -> list[Any]:
        sampling_end_time, row_count = get_synchronized_time(), len(completion_ids)
        mixed_rows = row_count // self.round_counts[len(self.steps)]
        rewards: list[Any] = [float(row % 2 and row < mixed_rows) for row in range(row_count)]
        if self.workload.real_reward:
            truncated = [ids[-1] not in self.trainer.eos_token_ids for ids in completion_ids]  # TRL passes no flag
            rewards = accuracy_reward(kwargs["completions"], kwargs["answer"], truncated)
        self.prompts += prompts
        self.totals.update(Tokens=sum(map(len, completion_ids)), Rollout=sampling_end_time - self.rollout_start_time)
        self.rollout_start_time = get_synchronized_time()
        self.totals["Reward"] += self.rollout_start_time - sampling_end_time
        return rewards

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        seconds = get_synchronized_time() - self.step_start_time
        rollout, reward, tokens = (self.totals[name] for name in ("Rollout", "Reward", "Tokens"))
        step = {"Rollout": rollout, "Reward": reward, "Update": seconds - rollout - reward, "Step": seconds}
        self.steps.append(step | {"Tokens": tokens, "Tokens/s": tokens / seconds} | self.gflops)
        if self.workload.is_for_gpu:
            self.prompt_tokens.append(sum(len(prompt.split()) for prompt in set(self.prompts)))
        if self.workload.target_accuracy and state.global_step % _EVAL_INTERVAL == 0:
            self.accuracy = self._compute_held_out_accuracy()
            control.should_training_stop |= self.accuracy >= self.workload.target_accuracy

    def _compute_held_out_accuracy(self) -> float:
        """Return the greedy held-out accuracy, with the same scorer for both trainers. It is not timed."""
        trainer, rows = self.trainer, as_dataset(select_deterministic_sample(arithmetic()[1], 256), SYSTEM_PROMPT)[:]
        prompts = trainer.processing_class.apply_chat_template(rows["prompt"], add_generation_prompt=True)["input_ids"]
        sampler = LocalSampler(trainer.model, get_compute_dtype(trainer.accelerator), memory_gb=2)
        with sampler.current_weights():
            greedy = Sampling(1, self.workload.max_tokens, trainer.eos_token_ids, temperature=0)
            completions = [completion for [completion] in sampler.sample(prompts, [0] * len(prompts), greedy)]
        texts = trainer.processing_class.batch_decode([row.ids for row in completions], skip_special_tokens=True)
        truncated = [completion.truncated for completion in completions]
        return mean(score == 1 for score in accuracy_reward(texts, rows["answer"], completion_truncated=truncated))


class FixedLengthCallback(TrainerCallback):
    """Ends each step's completions at the `lengths` of its prompts, so that both trainers process as many tokens.

    The last rows of the decode batch end first. A row's index then stays the same whether or not finished rows leave.
    """

    def __init__(self, model: Any, workload: Workload, dataset: Any) -> None:
        self._prompt_count, self._dataset = workload.prompt_count, dataset
        model.get_output_embeddings().register_forward_hook(self._set_stop_logits)

    def on_step_begin(self, args: Any, state: Any, *others: Any, **kwargs: Any) -> None:
        start = state.global_step * self._prompt_count
        lengths = torch.tensor(self._dataset[start : start + self._prompt_count]["lengths"])
        self._remaining = lengths.flatten().sort(descending=True).values

    def _set_stop_logits(self, head: Any, inputs: Any, logits: torch.Tensor) -> None:
        if self._remaining[0] > 0:
            self._remaining = self._remaining - 1
            logits[:, -1, STOP_ID] = torch.where(self._remaining[: len(logits)] > 0, -1e4, 1e4)


def measure_variant(
    workload: Workload,
    variant: TrainerVariant,
    options: argparse.Namespace,
    throughput: HardwareThroughput | None = None,
) -> BenchmarkResult:
    """Train with `variant`, and return its row of the table. `throughput` adds the columns relative to it."""
    timer = TimingCallback(workload, _plan_round_counts(workload, variant, options))
    with tempfile.TemporaryDirectory() as output_directory:
        trainer = timer.trainer = _build_trainer(workload, variant, options, timer, output_directory)
        trainer.train()
        if workload.round_count > 1:
            return _compare_round_counts(timer, trainer.run_logger.run_directory.read_metrics())
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.accelerator.max_memory_allocated() if hardware.has_accelerator() else resident
    timed_steps = timer.steps[1:]  # the first step is a warm-up
    result = BenchmarkResult({name: [step[name] for step in timed_steps] for name in timer.steps[0]})
    result.cells |= {"Start-up": timer.startup_seconds, "Peak GB": peak / 1e9}
    if isinstance(variant, TRLVariant):
        result.notes += describe_trl_trainer(variant, trainer)
    if workload.target_accuracy:
        if timer.accuracy < workload.target_accuracy:
            raise RuntimeError(f"{variant.name} reached only {timer.accuracy:.1%} in {_MAX_STEPS} steps.")
        total = timer.startup_seconds + sum(step["Step"] for step in timer.steps)
        result.cells |= {"Steps": len(timer.steps), "Accuracy %": 100 * timer.accuracy, "Total": total}
    if workload.is_for_gpu and isinstance(variant, GRPOExtVariant):
        result.cells["First step"] = timer.steps[0]["Step"]
    if throughput is not None and not options.algos:
        result.cells |= _compute_update_rate(timer, throughput)
        if isinstance(variant, GRPOExtVariant):
            try:
                result.cells |= _measure_decode_step(trainer, workload, throughput)
            except Exception as error:
                traceback.print_exc()
                result.error = f"timing the decode step: {describe_error(error)}"
    return result


def _plan_round_counts(workload: Workload, variant: TrainerVariant, options: argparse.Namespace) -> list[int]:
    """Return the number of resampling rounds in each step of the run."""
    timed_steps = (isinstance(variant, TRLVariant) and options.trl_steps) or options.steps
    if workload.round_count > 1:
        return [count for count in (1, workload.round_count) for _ in range(_UNTIMED_RESAMPLING_STEPS + timed_steps)]
    return [1] * (_MAX_STEPS if workload.target_accuracy else 1 + timed_steps)


def _build_trainer(
    workload: Workload,
    variant: TrainerVariant,
    options: argparse.Namespace,
    timer: TimingCallback,
    output_directory: str,
) -> Any:
    on_cpu = not hardware.has_accelerator()
    if on_cpu:
        configure_cpu_allocator()
    model, tokenizer = build_random_model(workload) if workload.has_random_weights else (workload.model, None)
    if has_tool := workload.tool_seconds is not None:
        model, tokenizer = build_tool_model(workload.model)
    lora = {key: value for key, value in read_built_in_config("peft/lora.yaml").items() if key != "name"}
    settings = {
        "output_dir": output_directory,
        "max_steps": len(timer.round_counts),
        "num_generations": workload.generation_count,
        "max_completion_length": workload.max_tokens,
        "learning_rate": workload.learning_rate,
        "use_bias_correction_kl": False,
        "lr_scheduler_type": "constant",
        "shuffle_dataset": False,
        "seed": options.seed,
        "use_cpu": on_cpu,
        "bf16": not options.fp32 and hardware.has_native_bf16(on_cpu),
        "save_strategy": "no",
        "disable_tqdm": True,
    } | variant.get_settings(workload, options)
    arguments: dict[str, Any] = {
        "reward_funcs": timer.compute_rewards,
        "train_dataset": load_problems(workload, vars(options)),
        "processing_class": tokenizer,
        "callbacks": [timer],
        "peft_config": LoraConfig(task_type="CAUSAL_LM", **lora) if workload.lora else None,
    }
    if workload.has_fixed_lengths:
        arguments["callbacks"].append(FixedLengthCallback(model, workload, arguments["train_dataset"]))
    if has_tool:
        settings["max_tool_calling_iterations"] = TURN_COUNT - 1
        arguments["tools"] = [make_tool(workload.tool_seconds or 0.0)]
    if isinstance(variant, TRLVariant):
        trainer = build_trl_trainer(variant, workload, model, settings, **arguments)
    else:
        trainer_class = TRAINERS[variant.algo]
        trainer = trainer_class(model, args=trainer_class.config_class(**settings), **arguments)
        # Saving a large model takes longer than the timed steps.
        trainer.checkpoint_callback.saving_enabled = not (workload.has_random_weights or has_tool)
    trainer.remove_callback(PrinterCallback)
    return trainer


def _compute_update_rate(timer: TimingCallback, throughput: HardwareThroughput) -> dict[str, list[float]]:
    """Count 6 FLOP for each parameter and useful token: padding, repeated prompts and recomputation do not count."""
    parameter_count = timer.trainer.model.num_parameters()
    rates = [
        6 * parameter_count * (step["Tokens"] + prompt_tokens) / step["Update"]
        for step, prompt_tokens in zip(timer.steps[1:], timer.prompt_tokens[1:], strict=True)
    ]
    return {
        "Update TFLOP/s": [rate / 1e12 for rate in rates],
        "% of matmul": [100 * rate / throughput.flops for rate in rates],
    }


def _measure_decode_step(trainer: Any, workload: Workload, throughput: HardwareThroughput) -> dict[str, float]:
    """Subtract a one-token rollout from a longer one, so that prefill and set-up cancel. No row stops early."""
    sampler, step_count = trainer.rollout_worker.sampler, workload.max_tokens // 2
    prompts = trainer.train_dataset[: min(workload.prompt_count, _DECODE_PROMPTS)]["prompt"]
    prompt_ids = trainer.prompt_tokenizer.tokenize_prompts(prompts)

    def time_rollout(max_tokens: int) -> float:
        sampling = Sampling(workload.generation_count, max_tokens, stop_ids=())
        return time_call(lambda: sampler.sample(prompt_ids, list(range(len(prompt_ids))), sampling), repeats=2)

    with sampler.current_weights():
        seconds = (time_rollout(step_count + 1) - time_rollout(1)) / step_count
    read_seconds = 2 * trainer.model.num_parameters() / throughput.bandwidth
    return {"Decode ms": 1e3 * seconds, "Weight read ms": 1e3 * read_seconds, "Decode / read": seconds / read_seconds}


def _compare_round_counts(timer: TimingCallback, metrics: list[dict[str, Any]]) -> BenchmarkResult:
    lines, rounds = [line for line in metrics if "rounds" in line], timer.workload.round_count
    if (actual := [line["rounds"] for line in lines]) != timer.round_counts:
        raise RuntimeError(f"The steps took {actual} rounds; expected {timer.round_counts}.")
    single, multiple = (
        [line["rollout_time"] for line in lines if line["rounds"] == count][_UNTIMED_RESAMPLING_STEPS:]
        for count in (1, rounds)
    )
    cells = {"Rollout of 1 round": single, f"Rollout of {rounds} rounds": multiple}
    return BenchmarkResult(cells | {"Ratio": median(multiple) / median(single), "First step": timer.steps[0]["Step"]})
