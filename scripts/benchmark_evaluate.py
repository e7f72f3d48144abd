"""Time avg@8 against lighteval's own transformers back end, on the same prompts, limit and sampling settings.

Our time covers the command without its imports: reading, loading the model, sampling, scoring and saving. lighteval's
covers its generation alone, with bf16 weights where the hardware has bf16, and the same allocator settings.
"""

import argparse
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from lighteval.models.model_input import GenerationParameters
from lighteval.models.transformers.transformers_model import TransformersModel, TransformersModelConfig
from lighteval.tasks.requests import Doc

import grpo_ext.evaluation.evaluator  # noqa: F401
from grpo_ext import evaluate, hardware
from grpo_ext.runs.evaluations import read_problems

_SAMPLE_COUNT = 8


def measure_grpo_ext(options: argparse.Namespace) -> tuple[float, int, list[Any]]:
    """Run the evaluate command, and return its duration in seconds, its token count and its prompts."""
    with TemporaryDirectory() as directory:
        sys.argv[1:] = [f"model.name={options.model}", f"tasks={options.task}", f"data.path={options.data}"]
        sys.argv += [f"data.eval_size={options.problems}", f"max_completion_length={options.max_tokens}"]
        sys.argv += [f"num_generations={_SAMPLE_COUNT}", "greedy=false", "rollout=local", f"output_dir={directory}"]
        start = time.perf_counter()
        evaluate.main()
        seconds, problems = time.perf_counter() - start, read_problems(*Path(directory).iterdir())
    tokens = sum(len(completion["ids"]) for problem in problems for completion in problem["completions"])
    return seconds, tokens, [problem["prompt"] for problem in problems]


def measure_lighteval(options: argparse.Namespace, prompts: list[Any], batch_size: int) -> tuple[float, int]:
    with TemporaryDirectory() as cache:
        config = TransformersModelConfig(
            model_name=options.model,
            batch_size=batch_size,
            dtype="bfloat16" if hardware.has_native_bf16(not hardware.has_accelerator()) else "float32",
            system_prompt=prompts[0][0]["content"],
            generation_parameters=GenerationParameters(temperature=1.0),
            cache_dir=cache,
        )
        model = TransformersModel(config)
        model.generation_config_dict |= {"do_sample": True, "top_k": 0}
        sizes = {"generation_size": options.max_tokens, "num_samples": _SAMPLE_COUNT, "stop_sequences": []}
        docs = [Doc(prompt[-1]["content"], [""], 0, id=str(row), **sizes) for row, prompt in enumerate(prompts)]
        start = time.perf_counter()
        with torch.inference_mode():
            responses = model._padded_greedy_until(docs)  # `greedy_until`, without its response cache
        seconds = time.perf_counter() - start
    return seconds, sum(len(model.tokenizer(text)["input_ids"]) for response in responses for text in response.text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a local copy of the task")
    parser.add_argument("--task", default="gsm8k")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--problems", type=int, default=16)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4, 8, 16], help="in problems")
    options = parser.parse_args()
    seconds, tokens, prompts = measure_grpo_ext(options)
    print(f"grpo_ext: {seconds:.1f} s, {tokens:,} tokens", flush=True)
    for size in options.batch_sizes:
        lighteval_seconds, tokens = measure_lighteval(options, prompts, size)
        ratio = lighteval_seconds / seconds
        print(f"lighteval, batches of {size}: {lighteval_seconds:.1f} s, {tokens:,} tokens, {ratio:.2f}x", flush=True)


if __name__ == "__main__":
    main()
