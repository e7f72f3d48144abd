"""Check a model preset on one GPU: that it takes steps within its memory, and that `check` estimates the peak.

    python scripts/check_gpu.py                          # llama3b in 48 GB: gpg, grpo, and ppo with LoRA and QLoRA
    python scripts/check_gpu.py --model qwen1.5b --jobs "algo=ppo" "algo=gpg rollout=local"

The weights are random, in the preset's shape, so nothing is downloaded and every completion takes all its tokens.
vLLM is used if it is installed. The peak must stay within --gb. The temporary directory needs about 7 GB of disk, or
50 GB with --save.
"""

import argparse
import threading
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from child_process import ChildError, call_in_child, choose_start_method  # isort: skip

import psutil
import torch
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from shapes import MODEL_SHAPES, build_preset_config
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from grpo_ext.config.schema import parse_train_config
from grpo_ext.launch.estimates import estimate_resources
from grpo_ext.launch.job import TrainingJob, prepare_job
from grpo_ext.launch.overrides import rewrite_hydra_overrides

_JOBS = ["algo=gpg", "algo=grpo", "algo=ppo peft=lora", "algo=ppo peft=qlora"]
_TOLERANCE = 0.2
_STEPS = 2  # the second has every optimizer's state
_CONTEXT_ALLOWANCE = 1e9  # bytes outside PyTorch's allocator: the CUDA context, kernels and graphs


def parity_reward(completion_ids: list[list[int]], **kwargs: Any) -> list[int]:
    """Score each completion by the parity of its token ids, so that nearly every group has signal."""
    return [sum(ids) % 2 for ids in completion_ids]


def write_model(preset: str, directory: Path) -> None:
    """Save random weights of `preset` in `directory`, with a byte-level tokenizer padded to its vocabulary size."""
    config = build_preset_config(preset)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.cpu().save_pretrained(directory)
    tokens = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"w{index}" for index in range(len(tokens), config.vocab_size)]
    backend_tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend_tokenizer.decoder = decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend_tokenizer, eos_token="<eos>", chat_template=template)
    tokenizer.save_pretrained(directory)


def prepare_job_from_overrides(overrides: list[str]) -> TrainingJob:
    with initialize_config_module("grpo_ext.conf"):
        values: Any = OmegaConf.to_container(compose("train", rewrite_hydra_overrides(overrides)), resolve=True)
    return prepare_job(parse_train_config(values))


class PeakMemoryMonitor:
    """The maximum of `read_bytes()`, sampled every 10 ms until `stop`."""

    def __init__(self, read_bytes: Callable[[], int]) -> None:
        self._read_bytes, self._peak, self._stopped = read_bytes, read_bytes(), threading.Event()
        threading.Thread(target=self._poll_memory, daemon=True).start()

    def stop(self) -> int:
        self._stopped.set()
        return self._peak

    def _poll_memory(self) -> None:
        while not self._stopped.wait(0.01):
            self._peak = max(self._peak, self._read_bytes())


def get_external_bytes() -> int:
    """Return the device's used memory outside this process's PyTorch allocator."""
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def get_process_peak(is_shared: bool) -> tuple[float, str]:
    """Return this process's peak on the GPU, and a description of its parts."""
    allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    external, source = (_CONTEXT_ALLOWANCE, "allowance") if is_shared else (get_external_bytes(), "measured")
    parts = f"{allocated / 1e9:.1f} allocated + {external / 1e9:.1f} {source} outside PyTorch"
    return allocated + external, f"{parts}; {reserved / 1e9:.1f} reserved"


def measure_job(overrides: list[str], options: argparse.Namespace) -> tuple[bool, str]:
    """Train, and return whether the peak is within `options.gb` and near the estimate, with a one-line summary."""
    sets_compile_layers = any("compile_layers=" in override for override in overrides)
    if torch.cuda.is_available() and "peft=qlora" not in overrides and not sets_compile_layers:
        overrides = [*overrides, "trainer.compile_layers=true"]  # as a run of the default length would choose
    job, limit, monitor = prepare_job_from_overrides(overrides), options.gb * 1e9, None
    on_gpu = job.args.device.type == "cuda"
    is_shared = on_gpu and (options.shared_gpu or get_external_bytes() > 2 * _CONTEXT_ALLOWANCE)
    if not on_gpu:
        monitor, description = PeakMemoryMonitor(lambda: psutil.Process().memory_info().rss), "resident"
    elif job.args.use_vllm:  # PyTorch would count a sleeping engine's memory as in use
        monitor = PeakMemoryMonitor(lambda: get_external_bytes() + torch.cuda.memory_allocated())
        description = "entire device, including other processes" if is_shared else "entire device"
    else:
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min((limit - _CONTEXT_ALLOWANCE) / total, 1.0))

    estimated = estimate_resources(job).peak_bytes
    trainer = job.make_trainer()
    trainer.checkpoint_callback.saving_enabled = options.save
    trainer.train()
    peak, description = (monitor.stop(), description) if monitor else get_process_peak(is_shared)
    trainer.close()
    metrics = trainer.run_logger.run_directory.read_metrics()
    seconds = [f"{line['step_time']:.1f}" for line in metrics if "step_time" in line]
    return peak <= limit and abs(estimated / peak - 1) <= _TOLERANCE, (
        f"peak {peak / 1e9:.1f} GB of {options.gb:g} ({description}), estimate {estimated / 1e9:.1f} GB "
        f"({estimated / peak - 1:+.0%}), steps of {' and '.join(seconds)} s, "
        f"{'vLLM' if job.args.use_vllm else 'local sampler'}, {torch.cuda.get_device_name() if on_gpu else 'CPU'}"
    )


def run_job(job: str, model_directory: str, options: argparse.Namespace, start_method: str) -> bool:
    """Measure `job` in a child process, print its line, and return whether it passed."""
    start_time = time.monotonic()
    with TemporaryDirectory() as output_directory:
        overrides = [f"model={options.model}", f"model.name={model_directory}", f"output_dir={output_directory}"]
        overrides += ["data=arithmetic", f"steps={_STEPS}", "eval_every=0", f"save_every={_STEPS * options.save}"]
        overrides += [f"reward.accuracy.function={__file__}:parity_reward", *job.split()]
        try:
            passed, summary = call_in_child(start_method, options.timeout, measure_job, overrides, options)
        except ChildError as error:
            passed, summary = False, str(error)
    seconds = time.monotonic() - start_time
    print(f"{'ok  ' if passed else 'FAIL'} {options.model} {job}: {summary} [{seconds:.0f} s]", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="llama3b", choices=MODEL_SHAPES)
    parser.add_argument("--gb", type=float, default=48)
    parser.add_argument("--jobs", nargs="+", default=_JOBS, help="each is a quoted list of overrides")
    parser.add_argument("--save", action="store_true", help="write a checkpoint and the final model, as a run does")
    parser.add_argument("--shared-gpu", action="store_true", help="other processes use the GPU at the same time")
    parser.add_argument("--timeout", type=float, help="seconds for each job")
    options, start_method = parser.parse_args(), choose_start_method()
    with TemporaryDirectory() as model_directory:
        try:
            call_in_child(start_method, options.timeout, write_model, options.model, Path(model_directory))
        except ChildError as error:
            raise SystemExit(f"FAIL writing the {options.model} model: {error}") from None
        failure_count = sum(not run_job(job, model_directory, options, start_method) for job in options.jobs)
    raise SystemExit(f"{failure_count} of {len(options.jobs)} jobs failed" if failure_count else 0)


if __name__ == "__main__":
    main()
