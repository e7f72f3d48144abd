"""The recurrent layers of a packed row in a bf16 update, with TRL's Triton kernels."""

from collections import Counter

import torch
from torch import Tensor
from trl.kernels import tree_gated_delta_rule as kernels

from grpo_ext.kernels.segment_tree import SegmentTree

_KERNEL_CHUNK_SIZE = 64
# TRL rejects the delta rule's backward pass here, because these versions of Triton compute it incorrectly.
_HAS_DELTA_RULE_KERNEL = not (
    kernels.IS_NVIDIA_HOPPER and kernels.TRITON_ABOVE_3_4_0 and not kernels.TRITON_ABOVE_3_7_1
)


class CUDASegmentTree:
    """The `RecurrenceBackend` of the segments of `tree`."""

    def __init__(self, tree: SegmentTree) -> None:
        def to_tensor(values: object) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=tree.device)

        self._tree = tree
        self._arguments = {
            "tree_cu_seqlens_q": to_tensor(tree.starts),
            "tree_segment_parents": to_tensor(tree.parents),
            "tree_segment_depths": to_tensor(tree.depths),
            "tree_level_sizes": [count for _, count in sorted(Counter(tree.depths).items())],
            "tree_n_chunks": sum(-(-length // _KERNEL_CHUNK_SIZE) for length in tree.lengths),
        }

    def convolve(self, layer: int, x: Tensor, weight: Tensor) -> Tensor:
        return kernels.tree_causal_conv1d(None, x.T[None], weight.contiguous(), **self._arguments).squeeze(0).T

    def apply_delta_rule(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, gate: Tensor, beta: Tensor
    ) -> Tensor:
        if not _HAS_DELTA_RULE_KERNEL:
            return self._tree.apply_delta_rule(layer, query, key, value, gate, beta)
        inputs = (tensor[None] for tensor in (query, key, value, gate, beta))
        output, _ = kernels.tree_chunk_gated_delta_rule(None, *inputs, use_qk_l2norm_in_kernel=True, **self._arguments)
        return output.squeeze(0)
