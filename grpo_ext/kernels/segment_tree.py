"""Convolutions and delta rules over a packed row, in which each segment continues from the end of its parent."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from grpo_ext.kernels.delta_rule import CHUNK_SIZE, scan_delta_rule

NO_PARENT = -1
# Padded tokens in one scan. A CPU is fastest on what stays in its cache, and an accelerator with few kernel launches.
_CPU_SCAN_TOKENS, _DEVICE_SCAN_TOKENS = 128, 8192


class SegmentTree:
    """The `RecurrenceBackend` of consecutive segments of `lengths`. Each of `parents` precedes its children."""

    def __init__(self, lengths: Sequence[int], parents: Sequence[int], device: torch.device) -> None:
        self.lengths, self.parents, self.device = lengths, parents, device
        self.starts, self.depths = [0, *accumulate(lengths)], list[int]()
        for parent in parents:
            self.depths.append(0 if parent == NO_PARENT else self.depths[parent] + 1)
        self._window_indices: dict[int, tuple[Tensor, ...]] = {}

    def convolve(self, layer: int, x: Tensor, weight: Tensor) -> Tensor:
        initial_states = x.new_zeros(len(self.lengths), weight.size(1) - 1, x.size(1))
        return self.convolve_from_states(x, weight, initial_states)[0]

    def apply_delta_rule(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, gate: Tensor, beta: Tensor
    ) -> Tensor:
        zeros = gate.new_zeros(value.size(1), key.size(2), value.size(2), dtype=torch.float32)
        return self.scan_from_states(query, key, value, gate, beta, [zeros] * len(self.lengths))[0]

    def convolve_from_states(self, x: Tensor, weight: Tensor, initial_states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the convolution of `x` and each segment's final state. Only roots read their `initial_states`.

        A state is the last inputs: (segments, width - 1, channels). The row is convolved as one sequence, and then the
        first tokens of each segment, whose windows cross its start, are computed again.
        """
        if (width := weight.size(1)) not in self._window_indices:
            self._window_indices[width] = self._build_window_indices(width - 1)
        edge_tokens, first_tokens, windows, final_windows = self._window_indices[width]
        taps = weight.T.to(x.dtype).contiguous()
        edges = torch.cat([initial_states.flatten(0, 1).to(x.dtype), x.index_select(0, edge_tokens)])
        first_outputs = (edges[windows] * taps).sum(dim=1).to(x.dtype)
        return _CausalConvolution.apply(x, taps).index_copy_(0, first_tokens, first_outputs), edges[final_windows]

    def _build_window_indices(self, state_length: int) -> tuple[Tensor, ...]:
        """Return the tokens near the ends of segments, the first tokens, their windows, and the final states' windows.

        A window indexes the concatenation of all initial states and the tokens near the ends.
        """
        edge_tokens, first_tokens, windows, final_windows = list[int](), list[int](), [], list[list[int]]()
        for segment, parent in enumerate(self.parents):
            tokens = range(self.starts[segment], self.starts[segment + 1])
            edges = sorted({*tokens[:state_length], *tokens[-state_length:]})
            offset = len(self.lengths) * state_length + len(edge_tokens)
            own_state = range(segment * state_length, (segment + 1) * state_length)
            path = [*(own_state if parent == NO_PARENT else final_windows[parent]), *range(offset, offset + len(edges))]
            windows += [path[index : index + state_length + 1] for index in range(min(len(tokens), state_length))]
            final_windows.append(path[-state_length:])
            edge_tokens += edges
            first_tokens += tokens[:state_length]
        indices = edge_tokens, first_tokens, windows, final_windows
        return tuple(torch.tensor(index, device=self.device) for index in indices)

    def scan_from_states(
        self, query: Tensor, key: Tensor, value: Tensor, gate: Tensor, beta: Tensor, initial_states: Sequence[Tensor]
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Return the delta rule's output and each segment's final state. Only roots read their `initial_states`."""
        batches, sources, is_token, output_indices = self._scan_plan
        padded = [tensor.index_select(0, sources) for tensor in (query, key, value)]
        padded += [tensor.index_select(0, sources) * is_token[:, None] for tensor in (gate, beta)]
        sizes = [len(segments) * self._get_padded_length(segments[0]) for segments in batches]
        outputs, final_states = [], dict[int, Tensor]()
        for segments, *inputs in zip(batches, *(tensor.split(sizes) for tensor in padded), strict=True):
            inputs = [tensor.unflatten(0, (len(segments), -1)) for tensor in inputs]
            states = torch.stack([final_states.get(self.parents[index], initial_states[index]) for index in segments])
            # The scan's intermediates take several times the memory of the rest of the layer.
            output, states = checkpoint(scan_delta_rule, *inputs, states, use_reentrant=False, preserve_rng_state=False)
            outputs.append(output.flatten(0, 1).to(value.dtype))
            final_states |= zip(segments, states, strict=True)
        return torch.cat(outputs).index_select(0, output_indices), final_states

    def _get_padded_length(self, segment: int) -> int:
        return -(-self.lengths[segment] // CHUNK_SIZE) * CHUNK_SIZE

    @cached_property
    def _scan_plan(self) -> tuple[list[list[int]], Tensor, Tensor, Tensor]:
        """Group the segments of each depth into padded batches, longest first.

        Returns the batches, each padded entry's token, whether that entry is real, and each token's padded entry.
        """
        max_tokens = _CPU_SCAN_TOKENS if self.device.type == "cpu" else _DEVICE_SCAN_TOKENS
        batches, entries = list[list[int]](), list[int]()
        for segment in sorted(range(len(self.lengths)), key=lambda index: (self.depths[index], -self.lengths[index])):
            if (
                not batches
                or self.depths[batches[-1][0]] != self.depths[segment]
                or (len(batches[-1]) + 1) * self._get_padded_length(batches[-1][0]) > max_tokens
            ):
                batches.append([])
            batches[-1].append(segment)
            entries += range(self.starts[segment], self.starts[segment + 1])
            entries += [-1] * (self._get_padded_length(batches[-1][0]) - self.lengths[segment])
        sources = torch.tensor(entries)
        indices = sources.clamp(min=0), sources >= 0, sources.argsort()[-self.starts[-1] :]
        return batches, indices[0].to(self.device), indices[1].to(self.device), indices[2].to(self.device)


class _CausalConvolution(torch.autograd.Function):
    """A depthwise convolution of (tokens, channels) with (width, channels) taps, as a sum of shifted copies.

    On a CPU, PyTorch's convolution takes several times as long, because it works with the tokens innermost.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor) -> Tensor:
        ctx.save_for_backward(x, taps)
        output = x * taps[-1]
        for shift in range(1, len(taps)):
            output[shift:].addcmul_(x[:-shift], taps[-1 - shift])
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        x, taps = ctx.saved_tensors
        x_gradient = gradient * taps[-1]
        for shift in range(1, len(taps)):
            x_gradient[:-shift].addcmul_(gradient[shift:], taps[-1 - shift])
        if not ctx.needs_input_grad[1]:
            return x_gradient, None
        shifts = reversed(range(len(taps)))
        return x_gradient, torch.stack([(gradient[shift:] * x[: -shift or None]).sum(dim=0) for shift in shifts])
