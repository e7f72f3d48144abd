"""The gated delta rule of Gated DeltaNet (https://arxiv.org/abs/2412.06464), in portable PyTorch.

Each head has a state S of shape (key size, value size). With unit-length k and q, one token computes

    u = β (v − exp(g) Sᵀk)        S ← exp(g) S + k uᵀ        output = Sᵀq / √(key size)

Both functions compute in fp32, and take value heads in consecutive groups that share a query and key head.
"""

import torch
from torch import Tensor

CHUNK_SIZE = 32
_NORM_EPSILON = 1e-6
_MIN_LOG_DECAY = -20.0  # far below the precision of fp32


def scan_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, gate: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the outputs and the final state of sequences that start from `state`, (rows, heads, key, value).

    The other inputs are (rows, tokens, heads, ...), with a multiple of `CHUNK_SIZE` tokens. A token whose `gate` and
    `beta` are 0 leaves the state unchanged. Within a chunk, the u of all tokens solve one triangular system.
    """
    with torch.autocast(value.device.type, enabled=False):
        # (chunks, rows, heads, CHUNK_SIZE, ...)
        query, key, value, gate, beta = (
            tensor.unflatten(1, (-1, CHUNK_SIZE)).movedim(1, 0).transpose(2, 3).float()
            for tensor in (query, key, value, gate, beta)
        )
        keys_and_queries = _normalize_and_repeat(torch.cat([key, query], dim=3), value.size(2), dim=2)
        key = keys_and_queries[..., :CHUNK_SIZE, :]
        log_decay = gate.cumsum(dim=3)[..., None]  # from the start of the chunk
        decay = _compute_decay((log_decay - log_decay.mT).tril()).tril()  # from each earlier token
        key_scores, query_scores = (keys_and_queries @ key.mT).chunk(2, dim=3)
        # The decay is a similarity transform of the system, so it can be applied to the solution instead.
        solution = decay * torch.linalg.solve_triangular(
            key_scores * beta[..., None], torch.diag_embed(beta), upper=False, unitriangular=True
        )
        scale, outputs = key.size(-1) ** -0.5, []
        chunks = (
            keys_and_queries,
            key,
            value,
            solution,
            query_scores * decay * scale,
            _compute_decay(log_decay),
            decay[..., -1, :],
        )
        for kq, k, v, chunk_solution, scores, from_start, to_end in zip(*chunks, strict=True):
            key_reads, query_reads = (kq @ state).chunk(2, dim=2)
            update = chunk_solution @ torch.addcmul(v, key_reads, from_start, value=-1)
            outputs.append(torch.addcmul(scores @ update, query_reads, from_start, value=scale).transpose(1, 2))
            state = torch.addcmul(k.mT @ (update * to_end[..., None]), state, from_start[:, :, -1:])
    return torch.cat(outputs, dim=1), state


def _compute_decay(log_decay: Tensor) -> Tensor:
    """Flush negligible factors to 0, because their products are subnormal numbers, on which a CPU is very slow."""
    return log_decay.clamp(min=_MIN_LOG_DECAY).exp() * (log_decay > _MIN_LOG_DECAY)


def step_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, gate: Tensor, beta: Tensor, states: Tensor, slots: Tensor
) -> Tensor:
    """Advance `states[slots]` in place by one token for each row, and return the outputs: (rows, heads, dim) each."""
    keys_and_queries = _normalize_and_repeat(torch.stack([key, query], dim=2).float(), value.size(1), dim=1)
    key, query = keys_and_queries.split(1, dim=2)
    decay, beta = gate.float().exp()[..., None, None], beta.float()[..., None, None]
    # One matmul with the state turns these two rows into u and exp(g) Sᵀq.
    reads = torch.cat([beta * value[:, :, None], torch.zeros_like(value[:, :, None], dtype=torch.float32)], dim=2)
    probes = keys_and_queries * torch.cat([-beta * decay, decay], dim=2)
    update, query_reads = reads.split(1, dim=2)
    if states.is_cpu:  # one row's state stays in the CPU cache between its operations, and is never copied
        for slot, *row in zip(slots.tolist(), probes, reads, decay, key.mT, update, strict=True):
            _advance_state(states[slot], *row)
    else:
        selected = states[slots]
        _advance_state(*(tensor.flatten(0, 1) for tensor in (selected, probes, reads, decay, key.mT, update)))
        states[slots] = selected
    output = torch.addcmul(query_reads, (key * query).sum(dim=3, keepdim=True), update)
    return output[:, :, 0] * key.size(-1) ** -0.5


def _advance_state(state: Tensor, probes: Tensor, reads: Tensor, decay: Tensor, key: Tensor, update: Tensor) -> None:
    """`update` is a view of the first row of `reads`."""
    reads.baddbmm_(probes, state)
    state.mul_(decay).addcmul_(key, update)


def _normalize_and_repeat(vectors: Tensor, head_count: int, dim: int) -> Tensor:
    vectors = vectors * (torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).square() + _NORM_EPSILON).rsqrt()
    group_size = head_count // vectors.size(dim)
    return vectors if group_size == 1 else vectors.repeat_interleave(group_size, dim=dim)
