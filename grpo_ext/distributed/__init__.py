"""Engines that train a model on several processes: replicated by DDP, or sharded by DeepSpeed ZeRO or PyTorch FSDP2.

In every mode the weights are fp32, matmuls run under autocast, and checkpoints hold full tensors. The modes therefore
make the same updates, and a checkpoint can be resumed in any of them, on any number of processes. Where weights are
sharded, those that autocast would round are rounded before they are gathered. Gradients are reduced in fp32.
"""

from grpo_ext.distributed.engine import ModelEngine
from grpo_ext.distributed.weights import gather_full_state_dict, gather_full_tensor


def get_engine_class(mode: str) -> type[ModelEngine]:
    if mode == "none":
        return ModelEngine
    if mode == "fsdp":
        from grpo_ext.distributed.fsdp import FSDPEngine

        return FSDPEngine
    from grpo_ext.distributed.zero import DeepSpeedEngine

    return DeepSpeedEngine


__all__ = ["ModelEngine", "gather_full_state_dict", "gather_full_tensor", "get_engine_class"]
