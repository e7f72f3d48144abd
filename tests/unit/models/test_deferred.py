"""Tests of loading a model whose weights stay on disk."""

from copy import deepcopy

import pytest
import torch
from peft import LoraConfig

from grpo_ext.models.deferred import DeferredParameter, copy_weights, read_weight
from grpo_ext.models.deferred_loading import load_deferred_model
from grpo_ext.models.loading import load_model
from helpers.composites import COMPOSITE_TYPES, save_composite
from helpers.processes import mark_slow
from helpers.tiny import PACKED_ARCHITECTURES, PADDED_ARCHITECTURES, build_model

_DEFAULT_FAMILIES = ("llama", "mixtral", "composite_gemma4")
_FAMILIES = (*PACKED_ARCHITECTURES, *PADDED_ARCHITECTURES, *(f"composite_{name}" for name in COMPOSITE_TYPES))


@pytest.mark.parametrize(
    "family", [*_DEFAULT_FAMILIES, *mark_slow(*(name for name in _FAMILIES if name not in _DEFAULT_FAMILIES))]
)
def test_deferred_model_reads_the_weights_and_buffers_of_from_pretrained(family, tmp_path):
    if family.startswith("composite_"):
        save_composite(family.removeprefix("composite_"), tmp_path)
    else:
        changes = {"num_local_experts": 12} if family == "mixtral" else {}  # 10 sorts before 2 as text
        build_model(family, **changes).bfloat16().save_pretrained(tmp_path, max_shard_size="20KB")
    expected, deferred = load_model(str(tmp_path)), deepcopy(load_deferred_model(str(tmp_path)))
    assert all(isinstance(weight, DeferredParameter) for weight in deferred.parameters())
    assert {weight.untyped_storage().nbytes() for weight in deferred.parameters()} == {4}
    weights = {name: read_weight(weight) for name, weight in deferred.named_parameters()}
    torch.testing.assert_close(weights, dict(expected.named_parameters()), atol=0, rtol=0)
    torch.testing.assert_close(dict(deferred.named_buffers()), dict(expected.named_buffers()), atol=0, rtol=0)


def test_weights_are_copied_to_and_from_a_deferred_model(model_path):
    deferred, loaded = load_deferred_model(model_path()), load_model(model_path())
    doubled = {name: 2 * weight for name, weight in loaded.state_dict().items()}
    copy_weights(deferred, doubled)
    copy_weights(loaded, deferred.state_dict(keep_vars=True))
    torch.testing.assert_close(loaded.state_dict(), doubled)


def test_adapter_that_reads_the_base_weights_gets_a_full_model(model_path):
    model = load_deferred_model(model_path(), peft_config=LoraConfig(use_dora=True))
    assert not any(isinstance(weight, DeferredParameter) for weight in model.parameters())
