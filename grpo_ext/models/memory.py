"""Sizes in bytes of a model's training state, which are the same in memory and on disk."""

from accelerate.utils import is_peft_model
from torch import Tensor, nn

from grpo_ext.models.composite import list_tower_parameters
from grpo_ext.models.preparation import unwrap_model

FP32_BYTES = 4


def count_trainable_bytes(model: nn.Module) -> int:
    """Return the size of `model`'s trainable weights, which is also the size of their gradients."""
    return FP32_BYTES * sum(_count_elements(parameter) for parameter in model.parameters() if parameter.requires_grad)


def count_saved_bytes(model: nn.Module) -> int:
    """Return the size of `model`'s saved weights: its adapter, or else all of them, including frozen towers."""
    if is_peft_model(model):
        return count_trainable_bytes(model)
    return FP32_BYTES * sum(map(_count_elements, model.parameters()))


def count_cast_bytes(model: nn.Module) -> int:
    """Return the size of a bf16 copy of `model`'s fp32 linear layers, excluding those of any towers."""
    unused = set(list_tower_parameters(unwrap_model(model)))
    weights = [layer.weight for layer in model.modules() if type(layer) is nn.Linear and layer.weight not in unused]
    return sum(2 * _count_elements(weight) for weight in weights if weight.itemsize == FP32_BYTES)


def _count_elements(parameter: Tensor) -> int:
    """Return the unsharded element count of `parameter`. ZeRO-3 empties it, and stores the count in `ds_numel`."""
    return getattr(parameter, "ds_numel", parameter.numel())


def count_optimizer_bytes(model: nn.Module, optim: str) -> float:
    """Return the size of `optim`'s state for `model`: AdamW's two fp32 moments, unless it is known to store less."""
    weight_bytes = count_trainable_bytes(model)
    if optim == "sgd":
        return 0
    if "adafactor" in optim:
        return 0.01 * weight_bytes
    if "8bit" in optim or "4bit" in optim:  # transformers keeps the embeddings' moments in fp32
        embedding_bytes = sum(
            count_trainable_bytes(module) for module in model.modules() if isinstance(module, nn.Embedding)
        )
        return 2 * embedding_bytes + 2.03 * (weight_bytes - embedding_bytes) / FP32_BYTES
    return 2 * weight_bytes
