"""The CUDA code path on a CPU: Triton kernels run in the interpreter, and FlashAttention has a plain definition."""

from itertools import pairwise

import pytest
import torch

from grpo_ext import hardware
from grpo_ext.kernels import compilation


def attend_segments(query, key, value, query_offsets, key_offsets, scale, window_size_left):
    """Compute FlashAttention's documented result: the mask aligns at each segment's last query and key."""
    outputs = []
    for query_range, key_range in zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True):
        q, k, v = query[slice(*query_range)], key[slice(*key_range)], value[slice(*key_range)]
        visible = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
        if window_size_left >= 0:
            visible = visible.triu(len(k) - len(q) - window_size_left)
        k, v = (tensor.repeat_interleave(q.size(1) // tensor.size(1), dim=1).double() for tensor in (k, v))
        scores = (scale * torch.einsum("qhd,khd->hqk", q.double(), k)).masked_fill(~visible, -torch.inf)
        outputs.append((scores.softmax(dim=2), q.double(), k, v))
    return outputs


def compute_flash_forward(query, key, value, query_offsets, key_offsets, max_q, max_k, *_, **options):
    assert query.dtype == key.dtype == value.dtype == torch.bfloat16
    assert max_q >= query_offsets.diff().max() and max_k >= key_offsets.diff().max()
    offsets = query_offsets, key_offsets
    segments = attend_segments(query, key, value, *offsets, options["scale"], options["window_size_left"])
    output = torch.cat([torch.einsum("hqk,khd->qhd", probabilities, v) for probabilities, _, _, v in segments])
    unused = [torch.empty(0) for _ in range(3)]
    return output.to(query.dtype).contiguous(), torch.zeros(query.size(1), len(query)), *unused


def compute_flash_backward(gradient, query, key, value, output, lse, query_offsets, key_offsets, *_, **options):
    offsets, scale = (query_offsets, key_offsets), options["scale"]
    segments = attend_segments(query, key, value, *offsets, scale, options["window_size_left"])
    parts = []
    for (p, q, k, v), g in zip(segments, gradient.double().split(query_offsets.diff().tolist()), strict=True):
        dp = torch.einsum("qhd,khd->hqk", g, v)
        ds = scale * p * (dp - (p * dp).sum(dim=2, keepdim=True))
        dk, dv = torch.einsum("hqk,qhd->khd", ds, q), torch.einsum("hqk,qhd->khd", p, g)
        dk, dv = (tensor.unflatten(1, (key.size(1), -1)).sum(dim=2) for tensor in (dk, dv))
        parts.append((torch.einsum("hqk,khd->qhd", ds, k), dk, dv))
    return tuple(torch.cat(gradients).to(query.dtype).contiguous() for gradients in zip(*parts, strict=True))


@pytest.fixture
def cuda_kernels(monkeypatch):
    """Make every device use the CUDA kernels."""
    pytest.importorskip("triton")
    monkeypatch.setattr(hardware, "has_cuda_kernels", lambda device: True)
    monkeypatch.setattr("grpo_ext.kernels.cuda.paged_attention._TARGET_PROGRAMS", 1)  # programs are slow to interpret
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", compute_flash_forward, "CPU")
        library.impl("_flash_attention_backward", compute_flash_backward, "CPU")
        yield


@pytest.fixture
def compiled_graphs(monkeypatch):
    """Return the list of graphs that the layers compile to. A graph break is an error, and no code is generated."""
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(compilation.call_layer, dynamic=True, fullgraph=True, backend=record_graph)
    monkeypatch.setattr(compilation, "_compile_layer_call", lambda: compiled)
    yield graphs
    torch._dynamo.reset()
