"""The routing of a mixture-of-experts model: its load-balancing loss, and the metrics of its balance."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from grpo_ext.kernels.architecture import count_active_experts, get_decoder


class RoutingRecord:
    """The routing of one forward pass, in which each token stands for its entry of `row_counts` rows."""

    def __init__(self, row_counts: Tensor, top_k: int) -> None:
        self._row_counts, self._top_k = row_counts.float(), top_k
        self._expert_counts: list[Tensor] = []
        self._router_logits: tuple[Tensor, ...] | None = None

    def record_experts(self, experts: Any, args: tuple[Any, ...]) -> None:
        """Count the tokens of each of `experts`, whose arguments are the tokens, their experts and their weights."""
        if len(args) > 1 and args[1].numel() == self._row_counts.numel() * self._top_k:
            weights = self._row_counts.flatten().repeat_interleave(self._top_k)
            counts = weights.new_zeros(experts.num_experts)
            self._expert_counts.append(counts.index_add_(0, args[1].flatten(), weights))

    def record_logits(self, decoder: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self._router_logits = getattr(output, "router_logits", None)

    def stack_expert_counts(self) -> Tensor | None:
        return torch.stack(self._expert_counts) if self._expert_counts else None

    def compute_router_loss(self) -> Tensor | None:
        """Return TRL's loss for the equivalent padded batch, or None unless the pass had `output_router_logits`."""
        if not (logits := self._router_logits):
            return None
        # The function weights each token by its entry of the attention mask.
        return load_balancing_loss_func(logits, logits[0].size(-1), self._top_k, self._row_counts)


@contextmanager
def record_routing(model: nn.Module, row_counts: Tensor) -> Iterator[RoutingRecord]:
    """Record the forward pass of `model` that runs inside this context. A dense model records nothing."""
    decoder = get_decoder(model)
    record = RoutingRecord(row_counts, top_k := count_active_experts(decoder.config))
    with ExitStack() as stack:
        if top_k:
            stack.enter_context(decoder.register_forward_hook(record.record_logits))
            for module in decoder.modules():
                if "has_gate" in vars(module):  # set by transformers on each module of fused experts
                    stack.enter_context(module.register_forward_pre_hook(record.record_experts))
        yield record


class RouterStatistics:
    """Sums over the micro-batches of one process."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator, self._sums = accelerator, dict[str, Tensor]()

    def add(self, expert_counts: Tensor | None, router_loss: Tensor | None, row_count: int) -> None:
        if expert_counts is not None:
            self._add_sum("expert_counts", expert_counts * bool(row_count))
        if router_loss is not None:
            self._add_sum("loss_and_rows", torch.stack([router_loss.detach(), router_loss.new_ones(())]) * row_count)

    def extend(self, other: Self) -> None:
        for name, value in other._sums.items():
            self._add_sum(name, value)

    def _add_sum(self, name: str, value: Tensor) -> None:
        self._sums[name] = self._sums[name] + value if name in self._sums else value

    def clear(self) -> None:
        self._sums = {}

    def pop_metrics(self) -> dict[str, float]:
        """Return the metrics of all processes since the last call. There are none if no row was computed."""
        sums, metrics = self._accelerator.reduce(self._sums, "sum"), {}
        self.clear()
        if (counts := sums.get("expert_counts")) is not None and counts.any():
            metrics["router/max_load"] = (counts.amax(dim=1) / counts.mean(dim=1)).mean().item()
            metrics["router/unused_experts"] = (counts == 0).float().mean().item()
        if (pair := sums.get("loss_and_rows")) is not None and pair[1]:
            metrics["aux_loss"] = (pair[0] / pair[1]).item()
        return metrics
