"""The states of the recurrent layers during sampling. Each row and each cached prefix has one slot of fixed size."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from grpo_ext.kernels.architecture import get_state_shapes, list_recurrent_layers
from grpo_ext.kernels.delta_rule import step_delta_rule
from grpo_ext.kernels.segment_tree import SegmentTree

PADDING_SLOT = 0  # receives the states of padding rows
EMPTY_SLOT = 1  # holds the state of an empty sequence, and is never written
RESERVED_SLOT_COUNT = 2


class StateCache:
    """Holds memory only between `allocate` and `release`. After `set_slots` it is a step's `RecurrenceBackend`."""

    def __init__(self, config: PreTrainedConfig, device: torch.device) -> None:
        self.config, self.device, self.layers = config, device, list_recurrent_layers(config)
        self.tables: dict[tuple[str, int], Tensor] = {}  # by kind of state and layer: (slots, ...) in fp32

    @staticmethod
    def get_slot_bytes(config: PreTrainedConfig) -> int:
        """Return the size of one row's states, which is 0 for a model with no recurrent layer."""
        sizes = (math.prod(shape) for _ in list_recurrent_layers(config) for shape in get_state_shapes(config).values())
        return sum(sizes) * torch.float32.itemsize

    def allocate(self, slot_count: int) -> None:
        for layer in self.layers:
            for kind, shape in get_state_shapes(self.config).items():
                self.tables[kind, layer] = torch.empty(slot_count, *shape, dtype=torch.float32, device=self.device)
                self.tables[kind, layer][:RESERVED_SLOT_COUNT] = 0

    def release(self) -> None:
        self.tables = {}

    def copy_slots(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy the states in the first slot of each of `pairs` to its second slot."""
        if pairs:
            sources, targets = torch.tensor(pairs, device=self.device).T
            for table in self.tables.values():
                table[targets] = table[sources]

    def set_slots(self, slots: Tensor) -> None:
        self.slots = slots

    def convolve(self, layer: int, x: Tensor, weight: Tensor) -> Tensor:
        table = self.tables["convolution", layer]
        windows = torch.cat([table.index_select(0, self.slots), x.float()[:, None]], dim=1)
        table.index_copy_(0, self.slots, windows[:, 1:])
        return windows.mul_(weight.T.contiguous()).sum(dim=1)

    def apply_delta_rule(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, gate: Tensor, beta: Tensor
    ) -> Tensor:
        return step_delta_rule(query, key, value, gate, beta, self.tables["delta_rule", layer], self.slots)


class CachedSegmentTree:
    """The `RecurrenceBackend` of a packed row that reads and writes `cache`.

    A root of `tree` starts from its segment's entry of `initial_slots`. `final_segments` maps each slot to write to
    the segment whose final state it receives.
    """

    def __init__(
        self, tree: SegmentTree, cache: StateCache, initial_slots: Sequence[int], final_segments: Mapping[int, int]
    ) -> None:
        self._tree, self._cache, self._initial_slots = tree, cache, list(initial_slots)
        self._final_slots, self._final_segments = list(final_segments), list(final_segments.values())

    def convolve(self, layer: int, x: Tensor, weight: Tensor) -> Tensor:
        table = self._cache.tables["convolution", layer]
        output, states = self._tree.convolve_from_states(x, weight, table[self._initial_slots])
        table[self._final_slots] = states[self._final_segments].float()
        return output

    def apply_delta_rule(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, gate: Tensor, beta: Tensor
    ) -> Tensor:
        table = self._cache.tables["delta_rule", layer]
        initial_states = [table[slot] for slot in self._initial_slots]
        output, states = self._tree.scan_from_states(query, key, value, gate, beta, initial_states)
        table[self._final_slots] = torch.stack([states[segment] for segment in self._final_segments])
        return output
