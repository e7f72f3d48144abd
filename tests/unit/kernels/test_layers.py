"""The memory-efficient training layers and the fused inference layers, against the model's own layers."""

from contextlib import nullcontext

import pytest
import torch
from peft import LoraConfig, get_peft_model

from grpo_ext.kernels.attention import use_attention_backend
from grpo_ext.kernels.cast_weights import CastWeights
from grpo_ext.kernels.cpu.training_layers import patch_memory_efficient_layers
from grpo_ext.kernels.inference_layers import make_inference_forwards
from grpo_ext.kernels.logprobs import compute_token_logps
from grpo_ext.kernels.packed_batch import PackedBatch
from grpo_ext.kernels.patching import patch_forwards
from helpers.tiny import PACKED_ARCHITECTURES, build_model, compute_relative_error, list_architectures

IDS = torch.arange(4, 24).view(2, 10)


def compute_gradient(model, compute_logps):
    """Return the flattened gradient of two backward passes, so that the second accumulates into the first."""
    model.zero_grad()
    for _ in range(2):
        compute_logps().sum().backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("architecture", list_architectures(PACKED_ARCHITECTURES))
def test_packed_gradient_with_memory_efficient_layers_matches_unpacked_rows(architecture, dtype):
    """The prompts share a prefix, one has no other cached token, and one completion spans two query tiles."""
    model, generator = build_model(architecture), torch.Generator().manual_seed(0)

    def make_tokens(count):
        return torch.randint(4, 24, (count,), generator=generator).tolist()

    prefix = make_tokens(20)
    prompts = [prefix + make_tokens(9), [*prefix, 5], prefix + make_tokens(3)]
    completions = [[make_tokens(270), make_tokens(1)], [make_tokens(7), make_tokens(12)], [make_tokens(5)]]
    labels = torch.tensor([token for group in completions for ids in group for token in ids])

    def compute_unpacked_logps():
        pairs = [(prompt, ids) for prompt, group in zip(prompts, completions, strict=True) for ids in group]
        logits = torch.cat(
            [model(torch.tensor([prompt + ids[:-1]])).logits[0, len(prompt) - 1 :] for prompt, ids in pairs]
        )
        return logits.log_softmax(1)[range(len(labels)), labels]

    def compute_packed_logps():
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            output = model(**batch.inputs, layout=batch, logits_to_keep=torch.arange(-len(labels), 0), use_cache=False)
        return compute_token_logps(output.logits[0], labels, 1.0)

    batch, expected = PackedBatch(prompts, completions, model.device), compute_gradient(model, compute_unpacked_logps)
    assert batch.prompt_token_count == 20 + 8 + 2
    with use_attention_backend(model), patch_memory_efficient_layers(model, dtype):
        actual = compute_gradient(model, compute_packed_logps)
    tolerance = 1e-4
    if dtype == torch.bfloat16:
        stock = compute_gradient(model, torch.autocast("cpu")(compute_unpacked_logps))
        tolerance = 2 * compute_relative_error(stock, expected)
    assert compute_relative_error(actual, expected) < tolerance
    assert not any("forward" in vars(module) for module in model.modules())


def test_memory_efficient_layers_save_under_half_the_bytes_for_the_backward_pass():
    model = build_model(hidden_size=64, intermediate_size=192, head_dim=16)
    weights = {parameter.data_ptr() for parameter in model.parameters()}

    def measure_saved_bytes(context):
        storages = {}

        def record_storage(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with (
            context,
            torch.autocast("cpu"),
            torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor),
        ):
            model(IDS)
        return sum(storage.nbytes() for pointer, storage in storages.items() if pointer not in weights)

    default_bytes = measure_saved_bytes(nullcontext())
    assert measure_saved_bytes(patch_memory_efficient_layers(model, torch.bfloat16)) < default_bytes / 2


def test_a_large_vocabulary_is_scored_and_accumulated_in_tiles():
    model = build_model(vocab_size=60_000)

    def compute_logits():
        return model(IDS).logits.flatten(0, 1)

    labels = torch.arange(20) * 2999
    expected = compute_gradient(model, lambda: (compute_logits() / 0.7).log_softmax(1)[range(20), labels])
    with patch_memory_efficient_layers(model, torch.float32):
        actual = compute_gradient(model, lambda: compute_token_logps(compute_logits(), labels, 0.7))
    assert compute_relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": "all-linear", "use_rslora": True},
        {"target_modules": ["q_proj", "v_proj", "down_proj"]},
        {"target_modules": "all-linear", "use_dora": True},
    ],
    ids=str,
)
@torch.no_grad()
def test_fused_inference_layers_apply_adapters_and_biases(lora):
    # Only the MLP's weights are large enough for oneDNN.
    model = get_peft_model(build_model("qwen2", intermediate_size=4096), LoraConfig(r=4, **lora))
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    expected = model(IDS).logits
    with patch_forwards(make_inference_forwards(model, CastWeights(torch.float32), fuse_layers=True)):
        assert compute_relative_error(model(IDS).logits, expected) < 1e-5


def test_a_hook_on_a_weight_sees_every_micro_batch():
    model = build_model()
    weight = model.model.layers[0].mlp.down_proj.weight
    weight.register_hook(torch.zeros_like)
    with patch_memory_efficient_layers(model, torch.float32):
        assert compute_gradient(model, lambda: model(IDS).logits).any()
    assert not weight.grad.any()
