"""Several prompts and their completions in one row with no padding.

    | shared prefix | rest of prompt a | rest of prompt b | a1 | a2 | a3 | b1 | b2 |

The shared prefix is what all the prompts start with, such as a system prompt or few-shot examples. A prompt's segment
omits its last token. That token starts each of its completions instead, so the output at every completion position
predicts a completion token, and no prompt position has to reach the LM head.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, takewhile
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from grpo_ext.kernels.attention import AttentionBackend, make_additive_mask
from grpo_ext.kernels.segment_tree import NO_PARENT, SegmentTree
from grpo_ext.kernels.tiled_attention import compute_tiled_attention, should_use_tiled_attention
from grpo_ext.kernels.varlen_attention import VarlenLayout

# Short segments share an attention call up to this many tokens. Beyond it the masked-out work, which is quadratic,
# costs more than the calls it saves.
_MAX_BLOCK_TOKENS = 128
_MAX_MASKED_TOKENS = 2048  # tokens of a prompt. A mask is quadratic in them, and plain causal attention needs none


def find_shared_prefix_length(prompts: Sequence[list[int]]) -> int:
    """Return the length of the prefix that all `prompts` share, or 0 if it is too short to justify masking them."""
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    length = len(list(takewhile(lambda column: len(set(column)) == 1, columns))) if len(prompts) > 1 else 0
    prompt_lengths = list(map(len, prompts))
    return (
        length
        if 4 * length * len(prompt_lengths) >= sum(prompt_lengths)
        and max(prompt_lengths) - length <= _MAX_MASKED_TOKENS
        else 0
    )


@dataclass
class _AttentionBlock:
    """The queries of one attention call: consecutive segments that attend to the same context and not to each other."""

    context_segments: list[int]  # indices of the earlier segments that form the context
    start_position: int  # position of the first token of each segment
    segments: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    masks: dict[int | None, Tensor] = field(default_factory=dict)  # by sliding window, shared between layers

    def build_position_ids(self) -> Tensor:
        return torch.cat([torch.arange(self.start_position, self.start_position + length) for length in self.lengths])

    def is_causal(self, window: int | None) -> bool:
        return not self.context_segments and len(self.segments) == 1 and window is None

    def get_mask(self, window: int | None, like: Tensor) -> Tensor:
        """Return the additive mask with the dtype and device of `like`: (1, 1, queries, context + queries)."""
        if window not in self.masks:
            query = self.build_position_ids().to(like.device)
            segment_ids = torch.repeat_interleave(torch.tensor(self.lengths, device=like.device))
            key = torch.cat([torch.arange(self.start_position, device=like.device), query])
            visible = key <= query[:, None]
            visible[:, self.start_position :] &= segment_ids == segment_ids[:, None]
            if window is not None:
                visible &= key > query[:, None] - window
            self.masks[window] = make_additive_mask(visible, like.dtype)[None, None]
        return self.masks[window]


class PackedBatch:
    """The model inputs for `prompts`, each with its list of `completions`, and their backends."""

    def __init__(
        self, prompts: Sequence[list[int]], completions: Sequence[Sequence[list[int]]], device: torch.device
    ) -> None:
        self._segments: list[list[int]] = []
        self._contexts: list[list[int]] = []
        self._blocks: list[_AttentionBlock] = []
        shared_length = find_shared_prefix_length(prompts)
        shared_context = self._add_segment(prompts[0][:shared_length], [])
        self.prompt_segments = [self._add_segment(prompt[shared_length:-1], shared_context) for prompt in prompts]
        self.prompt_token_count, self._first_completion = sum(map(len, self._segments)), len(self._segments)
        for prompt, context, group in zip(prompts, self.prompt_segments, completions, strict=True):
            for completion in group:
                self._add_segment([prompt[-1], *completion[:-1]], context)
        self.lengths = list(map(len, self._segments))
        parents = [context[-1] if context else NO_PARENT for context in self._contexts]
        self.tree = SegmentTree(self.lengths, parents, device)
        self.inputs: dict[str, Any] = {
            "recurrence": self.tree,
            "input_ids": torch.tensor([list(chain.from_iterable(self._segments))], device=device),
            "position_ids": torch.cat([block.build_position_ids() for block in self._blocks])[None].to(device),
        }

    def _add_segment(self, tokens: list[int], context: list[int]) -> list[int]:
        """Append a segment of `tokens` that attends to the segments in `context`. Return its successors' context."""
        if not tokens:
            return context
        last_block = self._blocks[-1] if self._blocks else None
        if (
            last_block is None
            or last_block.context_segments != context
            or sum(last_block.lengths) + len(tokens) > _MAX_BLOCK_TOKENS
        ):
            self._blocks.append(_AttentionBlock(context, sum(len(self._segments[segment]) for segment in context)))
        self._blocks[-1].segments.append(len(self._segments))
        self._blocks[-1].lengths.append(len(tokens))
        self._segments.append(tokens)
        self._contexts.append(context)
        return [*context, len(self._segments) - 1]

    def count_token_rows(self) -> Tensor:
        """Return how many rows of the equivalent padded batch contain each token: (1, tokens)."""
        completions = range(self._first_completion, len(self.lengths))
        segments = torch.tensor([index for last in completions for index in (*self._contexts[last], last)])
        return segments.bincount().repeat_interleave(torch.tensor(self.lengths))[None].to(self.tree.device)

    def get_attention_backend(self, varlen: bool) -> AttentionBackend:
        """Return a backend with one attention call for the row if `varlen`, and otherwise one for each block."""
        return VarlenLayout(self.lengths, self._contexts, self.inputs["input_ids"].device) if varlen else self

    def compute_attention(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, window: int | None, scaling: float, dropout: float
    ) -> Tensor:
        # The backward pass of `split` is one concatenation; that of a slice allocates a full row of zeros.
        queries = query.split([sum(block.lengths) for block in self._blocks], dim=2)
        keys, values = key.split(self.lengths, dim=2), value.split(self.lengths, dim=2)
        outputs = []
        for block, q in zip(self._blocks, queries, strict=True):
            segments = block.context_segments + block.segments
            k, v = (torch.cat([states[index] for index in segments], dim=2) for states in (keys, values))
            is_causal = block.is_causal(window)
            if should_use_tiled_attention(q, dropout) and not (is_causal and q.size(2) > _MAX_MASKED_TOKENS):
                outputs.append(compute_tiled_attention(q, k, v, block.get_mask(window, q), scaling))
            else:
                mask = None if is_causal else block.get_mask(window, q)
                outputs.append(sdpa_attention_forward(module, q, k, v, mask, dropout, scaling)[0])
        return torch.cat(outputs, dim=1)
