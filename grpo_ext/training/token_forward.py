"""Log-probs or values of a micro-batch's completion tokens, from one packed row or a padded batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from grpo_ext.kernels.logprobs import compute_token_logps
from grpo_ext.kernels.packed_batch import PackedBatch
from grpo_ext.models.cloning import Critic
from grpo_ext.rollout.groups import Rollout
from grpo_ext.training.routing import record_routing

_IGNORE_INDEX = -100


@dataclass
class TokenOutputs:
    values: Tensor  # (rows, T): log-probs, or a critic's values just before each token; zero after a completion's end
    entropy: Tensor | None = None  # the same shape, from the policy's fused head only
    router_loss: Tensor | None = None
    expert_counts: Tensor | None = None  # (MoE layers, experts): how many tokens each expert received


@dataclass(frozen=True)
class TokenForward:
    """The forward pass over one micro-batch. If `packed`, it must be called inside `use_attention_backend`."""

    packed: bool
    varlen: bool  # whether a packed row takes one variable-length attention call in each layer
    device: torch.device
    temperature: float
    # A packed row with at most this many completion tokens goes through the model's own LM head, not TRL's fused one.
    plain_head_tokens: int
    has_recurrent_layers: bool = False

    def __call__(
        self, model: nn.Module, rollout: Rollout, rows: Sequence[int], has_router_loss: bool = False
    ) -> TokenOutputs:
        """Run `model` on the `rows` of `rollout`.

        If `rows` is empty, one token still runs through the model, so the empty result is part of the autograd graph.
        """
        groups = rollout.group_rows_by_prompt(rows)
        prompts = [rollout.get_prompt_ids(group[0]) for group in groups] or [rollout.prompt_ids[0][-1:]]
        sequences = [[rollout.sequences[row] for row in group] for group in groups] or [[prompts[0]]]
        targets = [_mask_labels(rollout.sequences[row], rollout.sampled_masks[row]) for row in rows] or [prompts[0]]
        lengths = [len(rollout.completion_ids[row]) for row in rows] or [1]
        is_token = (torch.arange(rollout.loss_mask.size(1)) < torch.tensor(lengths)[:, None]).to(self.device)

        def scatter_to_rows(tokens: Tensor) -> Tensor:
            return tokens.new_zeros(is_token.shape).masked_scatter(is_token, tokens)[: len(rows)]

        if has_router_loss:  # as in TRL, it also covers each row's last token, which predicts nothing
            sequences = [[[*ids, 0] for ids in group] for group in sequences]
            targets = [[*labels, _IGNORE_INDEX] for labels in targets]
        build_inputs = self._build_packed_inputs if self.packed else self._build_padded_inputs
        inputs, labels, row_counts = build_inputs(prompts, sequences, targets)
        if isinstance(getattr(model, "module", model), Critic):  # DDP and DeepSpeed wrap the model as `.module`
            return TokenOutputs(scatter_to_rows(model(**inputs)[labels != _IGNORE_INDEX]))
        if has_router_loss:
            inputs["output_router_logits"] = True
        with record_routing(model, row_counts) as routing:
            logps, entropy = self._compute_logps(model, inputs, labels, sum(lengths))
        return TokenOutputs(
            scatter_to_rows(logps),
            None if entropy is None else scatter_to_rows(entropy),
            routing.compute_router_loss(),
            routing.stack_expert_counts(),
        )

    def _compute_logps(
        self, model: nn.Module, inputs: dict[str, Any], labels: Tensor, label_count: int
    ) -> tuple[Tensor, Tensor | None]:
        """Return the log-probs of the `label_count` `labels` that are not ignored, and any entropies: (labels,)."""
        if self.packed and label_count <= self.plain_head_tokens:
            # Given a count instead of indices, Gemma 4 would drop the other tokens before its last layers.
            kept = torch.nonzero_static(labels[0] != _IGNORE_INDEX, size=label_count)[:, 0]
            logits = model(**inputs, logits_to_keep=kept, use_cache=False).logits.squeeze(0)
            return compute_token_logps(logits, labels[0, kept], self.temperature), None
        output = model(**inputs, shift_labels=labels, fused_lm_head=True)
        return output.log_probs[output.label_mask], None if output.entropy is None else output.entropy[
            output.label_mask
        ]

    def _build_packed_inputs(
        self, prompts: list[list[int]], sequences: list[list[list[int]]], targets: list[list[int]]
    ) -> tuple[dict[str, Any], Tensor, Tensor]:
        """Return the model's inputs, their labels, and the number of rows that each token stands for."""
        batch = PackedBatch(prompts, sequences, self.device)
        labels = [_IGNORE_INDEX] * batch.prompt_token_count + [label for row in targets for label in row]
        inputs = batch.inputs | {"layout": batch.get_attention_backend(self.varlen)}
        if self.varlen and self.has_recurrent_layers:
            from grpo_ext.kernels.cuda.segment_tree import CUDASegmentTree

            inputs["recurrence"] = CUDASegmentTree(batch.tree)
        return inputs, torch.tensor([labels], device=self.device), batch.count_token_rows()

    def _build_padded_inputs(
        self, prompts: list[list[int]], sequences: list[list[list[int]]], targets: list[list[int]]
    ) -> tuple[dict[str, Any], Tensor, Tensor]:
        def pad_rows(rows: list[list[int]], value: int) -> Tensor:
            tensors = [torch.tensor(row, device=self.device) for row in rows]
            return pad_sequence(tensors, batch_first=True, padding_value=value)

        pairs = [(prompt, ids) for prompt, group in zip(prompts, sequences, strict=True) for ids in group]
        tokens = [prompt + ids[:-1] for prompt, ids in pairs]
        inputs = {"input_ids": pad_rows(tokens, 0), "attention_mask": pad_rows([[1] * len(row) for row in tokens], 0)}
        labels = [[_IGNORE_INDEX] * (len(prompt) - 1) + row for (prompt, _), row in zip(pairs, targets, strict=True)]
        return inputs, pad_rows(labels, _IGNORE_INDEX), inputs["attention_mask"]


def _mask_labels(ids: list[int], mask: list[bool]) -> list[int]:
    return [token if is_sampled else _IGNORE_INDEX for token, is_sampled in zip(ids, mask, strict=True)]
