"""Decoding for any architecture, in left-padded batches with the model's own cache."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, PreTrainedConfig, PreTrainedModel
from trl.trainer.utils import pad

from grpo_ext.kernels.architecture import get_static_rope_length, list_head_shapes
from grpo_ext.rollout.interface import Sampling
from grpo_ext.rollout.local.memory import MAX_EAGER_ROWS
from grpo_ext.rollout.local.token_sampler import TokenSampler

_LOGIT_COPIES = 4


def get_padded_row_bytes(config: PreTrainedConfig, dtype: torch.dtype, prompt_length: int, max_tokens: int) -> float:
    """Return the memory of one row: its cache, its logits, and one layer's activations for its prompt."""
    config = config.get_text_config()
    cache = 2 * sum(map(math.prod, list_head_shapes(config))) * (prompt_length + max_tokens) * dtype.itemsize
    activations = 32 * config.hidden_size * prompt_length * dtype.itemsize
    return cache + activations + _LOGIT_COPIES * config.vocab_size * torch.float32.itemsize


def decode_padded(
    model: PreTrainedModel,
    dtype: torch.dtype,
    requests: Sequence[tuple[list[int], Tensor]],
    sampling: Sampling,
    memory_bytes: float,
) -> Iterator[tuple[list[int], list[float]]]:
    """Yield each row's tokens and log-probs.

    `requests` has each row's context, longest first, with one random number for each token that it may sample.
    """
    waiting = list(requests)
    config, stop_ids = model.config.get_text_config(), set(sampling.stop_ids)
    while waiting:
        batch_size = max(
            int(memory_bytes / get_padded_row_bytes(config, dtype, len(waiting[0][0]), sampling.max_tokens)), 1
        )
        if model.device.type == "cpu":
            batch_size = min(batch_size, MAX_EAGER_ROWS)
        # A finished row keeps decoding with the others, and must stay within the model's positions.
        positions = getattr(config, "max_position_embeddings", math.inf)
        step_limit = max(positions - len(waiting[0][0]), len(waiting[0][1]))
        batch = waiting[:batch_size]
        batch = batch[: next((index for index, row in enumerate(batch) if len(row[1]) > step_limit), None)]
        if len(batch[0][0]) + max(len(row[1]) for row in batch) > get_static_rope_length(config):
            batch = [row for row in batch if len(row[0]) == len(batch[0][0])]  # so that no row changes another's RoPE
        (prompts, uniforms), waiting = zip(*batch, strict=True), waiting[len(batch) :]
        ids, logps = _decode_batch(model, prompts, uniforms, sampling)
        for row_ids, row_logps, limit in zip(ids.tolist(), logps.tolist(), map(len, uniforms), strict=True):
            end = next((index + 1 for index, token in enumerate(row_ids[:limit]) if token in stop_ids), limit)
            if sampling.stop_matcher is not None:
                end = sampling.stop_matcher.find_end(row_ids[:end]) or end
            yield row_ids[:end], row_logps[:end]


def _decode_batch(
    model: PreTrainedModel, prompts: Sequence[list[int]], uniforms: Sequence[Tensor], sampling: Sampling
) -> tuple[Tensor, Tensor]:
    """Return tokens and log-probs of shape (rows, max_tokens). Entries after a row's end are meaningless."""
    rows = [torch.tensor(prompt, device=model.device) for prompt in prompts]
    # `generate` would take unset options from the checkpoint's generation config, such as a cache implementation.
    checkpoint_config, model.generation_config = model.generation_config, GenerationConfig()
    try:
        return model.generate(
            input_ids=pad(rows, padding_side="left"),
            attention_mask=pad([torch.ones_like(row) for row in rows], padding_side="left"),
            custom_generate=_make_decoding_loop(uniforms, sampling),
            max_new_tokens=max(map(len, uniforms)),
            use_cache=True,
        )
    finally:
        model.generation_config = checkpoint_config


def _make_decoding_loop(row_uniforms: Sequence[Tensor], sampling: Sampling) -> Callable[..., tuple[Tensor, Tensor]]:
    """Return a replacement for the loop of `generate`, which prepares the model's own `inputs` for it."""

    def decode(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> tuple[Tensor, Tensor]:
        to_tensor, token_sampler = partial(torch.tensor, device=input_ids.device), TokenSampler(sampling)
        uniforms = pad(list(row_uniforms), padding_value=1).to(input_ids.device)
        limits, stop_ids = to_tensor(list(map(len, row_uniforms))), to_tensor(list(sampling.stop_ids))
        ids, logps = torch.zeros_like(uniforms, dtype=torch.long), torch.zeros_like(uniforms)
        can_select = _can_select_rows(model, inputs)
        # For each row that is being decoded: its index in the results, and in the batch of the model's next call.
        rows = sources = torch.arange(len(input_ids), device=input_ids.device)
        if can_select:
            mask = inputs.get("attention_mask")  # `generate` drops one with no padding
            contexts = input_ids if mask is None else input_ids.masked_fill(mask == 0, -1)
            _, sources, counts = contexts.unique_consecutive(dim=0, return_inverse=True, return_counts=True)
            input_ids, inputs = _select_rows(input_ids, inputs, counts.cumsum(0) - counts)
        is_finished = torch.zeros_like(rows, dtype=torch.bool)
        for step in range(uniforms.size(1)):
            options = {"next_sequence_length": 1} if step else {"is_first_iteration": True}
            outputs = model(**model.prepare_inputs_for_generation(input_ids, **options, **inputs), return_dict=True)
            inputs = model._update_model_kwargs_for_generation(outputs, inputs)
            tokens, logps[rows, step] = token_sampler(outputs.logits[sources, -1].float(), uniforms[rows, step])
            ids[rows, step] = tokens
            del outputs
            is_finished[rows] |= torch.isin(tokens, stop_ids) | (limits[rows] == step + 1)
            if matcher := sampling.stop_matcher:
                windows = ids[rows, : step + 1][:, -matcher.window_size :].tolist()
                is_finished[rows] |= to_tensor(list(map(matcher.has_match, windows)))
            if is_finished.all():
                break
            if can_select and (is_finished[rows].any() or len(rows) != len(input_ids)):
                is_kept = ~is_finished[rows]
                input_ids, inputs = _select_rows(input_ids, inputs, sources[is_kept])
                rows, tokens = rows[is_kept], tokens[is_kept]
                sources = torch.arange(len(rows), device=rows.device)
            input_ids = torch.cat([input_ids, tokens[:, None]], dim=1)
        return ids, logps

    return decode


def _can_select_rows(model: Any, inputs: dict[str, Any]) -> bool:
    """Return whether all of a row's state is in a standard cache. RecurrentGemma keeps some in its layers."""
    has_standard_cache = any(type(value) is DynamicCache for value in inputs.values())
    return has_standard_cache and not model.is_remote_code() and model.config.model_type != "recurrent_gemma"


def _select_rows(input_ids: Tensor, inputs: dict[str, Any], indices: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """Keep or repeat the rows at `indices`. The cache in `inputs` changes in place."""
    selected = dict(inputs)
    for name, value in inputs.items():
        if isinstance(value, DynamicCache):
            value.reorder_cache(indices)
        elif isinstance(value, Tensor) and value.ndim > 1:
            selected[name] = value.index_select(-2, indices)  # position ids may have a leading dimension
    return input_ids[indices], selected
