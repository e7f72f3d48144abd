"""What two CPU processes hold in memory and send to each other under FSDP2 and ZeRO-3."""

import ctypes
import gc
import json
import re
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from helpers.composites import save_composite
from helpers.processes import run_ranks
from helpers.sharded_jobs import skip_deepspeed_compilation
from helpers.tiny import build_model, build_tokenizer, compute_relative_error, make_lora_settings, make_trainer

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("mode", ["fsdp", "zero3"])]
LARGE_SHAPES = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 10, "vocab_size": 16384}


class ModelsLoadedError(Exception):
    """Stops a run when its models are sharded."""


def read_memory_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1])


def measure_loading(mode, tiny_model, model, directory):
    """Write how far the peak resident memory, which includes mapped files, grows while `model` loads."""
    if mode == "zero3":
        skip_deepspeed_compilation()
    make_trainer("dr_grpo", tiny_model, directory / "warm_up", distributed=mode).train()  # imports what training needs
    # The next call after sharding. DeepSpeed's allocates the training state, which on a CPU is in host memory too.
    next_call = "deepspeed.initialize" if mode == "zero3" else "transformers.Trainer.create_optimizer"
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)  # otherwise loading would reuse what the warm-up has freed
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    initial_bytes = read_memory_bytes("VmRSS")
    with patch(next_call, side_effect=ModelsLoadedError):
        trainer = make_trainer("dr_grpo", model, directory / "run", distributed=mode)
        with suppress(ModelsLoadedError):
            trainer.train()
    (directory / f"peak_{trainer.args.process_index}").write_text(str(read_memory_bytes("VmHWM") - initial_bytes))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_each_process_loads_only_its_shard(mode, dtype, model_path, tmp_path):
    model = build_model(**LARGE_SHAPES)
    model.to(dtype).save_pretrained(tmp_path / "large", max_shard_size="100MB")
    build_tokenizer().save_pretrained(tmp_path / "large")
    run_ranks(2, measure_loading, mode, model_path(), str(tmp_path / "large"), tmp_path)
    fractions = [int((tmp_path / f"peak_{rank}").read_text()) / (4 * model.num_parameters()) for rank in range(2)]
    assert all(0.45 < fraction < 0.7 for fraction in fractions), fractions


class CollectiveRecorder(TorchDispatchMode):
    """Records the bytes that all-gathers receive, and the dtypes of reductions."""

    def __init__(self):
        super().__init__()
        self.gathered_bytes, self.reduced_dtypes = 0, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # a DTensor dispatches again, with its local tensors
        result, name = function(*args, **kwargs or {}), str(function)
        if "c10d" in name and "gather" in name:
            outputs = torch.utils._pytree.tree_leaves(result if "functional" in name else args[0])
            self.gathered_bytes += sum(tensor.nbytes for tensor in outputs)
        elif "c10d" in name and "reduce" in name:
            tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            self.reduced_dtypes |= {str(tensor.dtype) for tensor in tensors}
        return result


def train_in_both_precisions(mode, model, directory):
    if mode == "zero3":
        skip_deepspeed_compilation()
    for bf16 in (False, True):
        trainer = make_trainer(
            "dr_grpo",
            model,
            directory / f"{bf16=}",
            distributed=mode,
            bf16=bf16,
            optim="sgd",
            trainer_arguments={"callbacks": []},  # the default one would gather the gradients
            updates_per_step=1,
            prompts_per_step=2,
            max_completion_length=4,
        )
        recorder, training_step = CollectiveRecorder(), trainer.training_step

        def record_step(*arguments, recorder=recorder, training_step=training_step):
            with recorder:
                return training_step(*arguments)

        trainer.training_step = record_step
        trainer.train()
        if trainer.is_world_process_zero():
            record = {"bytes": recorder.gathered_bytes, "dtypes": list(recorder.reduced_dtypes)}
            (directory / f"{bf16=}.json").write_text(json.dumps(record))


def load_weights(directory):
    [path] = directory.glob("*.safetensors")
    # Gemma 4's scalar buffers are infinite.
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(path).items()) if tensor.dim()])


def test_weights_are_gathered_in_bf16_and_saved_in_fp32(mode, tmp_path):
    build_model(hidden_size=128, intermediate_size=512, head_dim=32).save_pretrained(tmp_path / "base")
    build_tokenizer().save_pretrained(tmp_path / "base")
    run_ranks(2, train_in_both_precisions, mode, str(tmp_path / "base"), tmp_path)
    fp32, bf16 = (json.loads((tmp_path / f"bf16={value}.json").read_bytes()) for value in (False, True))
    assert 0.45 < bf16["bytes"] / fp32["bytes"] < 0.6
    assert "torch.float32" in bf16["dtypes"]
    assert "torch.bfloat16" not in bf16["dtypes"]
    initial, trained = load_weights(tmp_path / "base"), load_weights(tmp_path / "bf16=True" / "model")
    # One clipped SGD step moves the weights by the learning rate. Rounding them would move them much further.
    assert (trained - initial).norm() == pytest.approx(1e-2, rel=0.02)


def train_from_each_model(models, directory, mode="none"):
    if mode == "zero3":
        skip_deepspeed_compilation()
    for name, (model, algo, peft_config) in models.items():
        settings = {
            "beta": 0.1,
            "max_steps": 2,
            "prompts_per_step": 2,
            "max_completion_length": 5,
            "adam_epsilon": 1e-3,
            "learning_rate": 3e-3,
            "distributed": mode,
        }
        arguments = {"peft_config": peft_config}
        make_trainer(algo, model, directory / name, trainer_arguments=arguments, **settings).train()


def test_composites_experts_and_adapters_train_as_in_one_process(mode, model_path, tmp_path):
    make_trainer("dr_grpo", model_path(), tmp_path / "adapter", **make_lora_settings()).train()
    composite, adapter = save_composite("gemma4", tmp_path / "composite"), str(tmp_path / "adapter")
    models = {
        "composite": (composite, "grpo", None),
        "experts": (model_path("mixtral"), "grpo", None),
        "continued": (adapter, "grpo", LoraConfig()),
        "merged": (adapter, "grpo", None),
    }
    train_from_each_model(models, tmp_path / "single")
    run_ranks(2, train_from_each_model, models, tmp_path / "sharded", mode)
    for name in models:
        expected, actual = (load_weights(tmp_path / run / name / "model") for run in ("single", "sharded"))
        assert compute_relative_error(actual, expected) < 1e-4, name
