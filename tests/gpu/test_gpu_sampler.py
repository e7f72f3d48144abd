"""The local sampler on a GPU, against `generate` and the model's plain forward pass."""

import random
from collections import Counter
from itertools import product

import pytest
import torch
from peft import LoraConfig, get_peft_model
from scipy.stats import chisquare

from grpo_ext.rollout import LocalSampler, Sampling
from helpers.sampling import compute_reference_logps, sample_groups
from helpers.tiny import PACKED_ARCHITECTURES, STOP_IDS, VOCABULARY, build_model

pytestmark = pytest.mark.gpu

FP32, BF16 = pytest.param(torch.float32, id="fp32"), pytest.param(torch.bfloat16, id="bf16")
TOLERANCES = {torch.float32: (2e-5, 2e-4), torch.bfloat16: (0.03, 0.3)}  # of the mean and maximum log-prob error
MIN_P_VALUE = 4e-4


def make_tokens(length, seed):
    return random.Random(seed).choices(range(4, len(VOCABULARY)), k=length)


# A page has 64 tokens, and a prompt's last token is not prefilled. The last two prompts share their first page.
PROMPTS = [[5], make_tokens(64, 0), make_tokens(65, 1), make_tokens(130, 2), make_tokens(70, 2) + make_tokens(9, 3)]


def check_logps(model, prompts, groups, dtype, temperature=1.0):
    """Compare the log-probs in `groups` with those of `model`'s plain forward pass in fp32."""
    rows = [(prompt, row) for prompt, group in zip(prompts, groups, strict=True) for row in group]
    with model.device:
        errors = [
            (torch.tensor(row.logps) - compute_reference_logps(model, ids, row.ids, temperature)).abs()
            for ids, row in rows
        ]
    worst = max(range(len(rows)), key=lambda index: errors[index].max().item())
    mean, maximum = torch.cat(errors).mean().item(), torch.cat(errors).max().item()
    assert mean < TOLERANCES[dtype][0] and maximum < TOLERANCES[dtype][1], (
        f"log-prob error: mean {mean:.3g}, maximum {maximum:.3g} at token {errors[worst].argmax().item()} of row "
        f"{worst}, whose prompt has {len(rows[worst][0])} tokens; tolerances {TOLERANCES[dtype]}"
    )


def record_input_shapes(model):
    """Return a list of each forward call's input shape: (1, n) for a prefill, (n, 1) for a step. A replay adds none."""
    shapes = []
    model.get_input_embeddings().register_forward_hook(lambda module, args, output: shapes.append(args[0].shape))
    return shapes


@pytest.mark.parametrize("architecture", [*PACKED_ARCHITECTURES, "gemma2_softcap"])
def test_greedy_output_equals_generate(architecture):
    model, prompts = build_model(architecture).to("cuda"), [PROMPTS[0], *PROMPTS[3:]]
    model.generation_config.eos_token_id = None
    groups = sample_groups(model, Sampling(2, 70, (), temperature=0.0), prompts, memory_gb=None)
    for prompt, group in zip(prompts, groups, strict=True):
        inputs = torch.tensor([prompt], device=model.device)
        output = model.generate(inputs, do_sample=False, max_new_tokens=70, disable_compile=True)
        assert [row.ids for row in group] == [output[0, len(prompt) :].tolist()] * 2, f"prompt length {len(prompt)}"


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("head_dim", [8, 64, 96, 128])
def test_logps_match_the_forward_pass_across_pages(head_dim, dtype):
    """One layer has full attention, and the other a window that is longer than a page."""
    model = build_model("qwen2_sliding", head_dim=head_dim, num_attention_heads=6, sliding_window=70).to("cuda")
    groups = sample_groups(model, Sampling(3, 140, (), temperature=1.3), PROMPTS, dtype=dtype, memory_gb=None)
    assert [len(row.ids) for group in groups for row in group] == [140] * 15
    check_logps(model, PROMPTS, groups, dtype, 1.3)


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
def test_logps_match_as_rows_finish_at_either_stop_token(architecture, dtype):
    model = build_model(architecture).to("cuda")
    groups = sample_groups(model, Sampling(16, 20, STOP_IDS, temperature=1.3), PROMPTS, dtype=dtype, memory_gb=None)
    check_logps(model, PROMPTS, groups, dtype, 1.3)
    rows = [row for group in groups for row in group]
    assert not any(set(row.ids[:-1]) & set(STOP_IDS) for row in rows)
    assert {len(row.ids) for row in rows if row.truncated} == {20}
    assert {row.ids[-1] for row in rows if not row.truncated} == set(STOP_IDS)


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_logps_match_when_rows_wait_and_are_preempted(dtype):
    """The cache has 24 pages, and each of the 16 rows grows to 4."""
    model, prompts = build_model().to("cuda"), PROMPTS[:2]
    sampler = LocalSampler(model, dtype, memory_gb=1e-4 * dtype.itemsize)
    with sampler.current_weights():
        sampler.sample(prompts, [0, 1], Sampling(1, 2, ()))  # the self-test's forward passes are not recorded
        shapes = record_input_shapes(model)
        groups = sampler.sample(prompts, [0, 1], Sampling(8, 200, ()))
    prefill_lengths = [length for _, length in shapes if length > 1]
    assert max(prefill_lengths) > sum(map(len, prompts)), f"no completion was prefilled again: {prefill_lengths}"
    assert [len(row.ids) for group in groups for row in group] == [200] * 16
    check_logps(model, prompts, groups, dtype)


def test_completions_follow_the_models_distribution():
    model, prompt, draw_count = build_model(vocab_size=5), [3, 4, 3], 20_000
    non_stop_ids = [0, 3, 4]
    outcomes = [(*head, last) for n in (0, 1) for head in product(non_stop_ids, repeat=n) for last in STOP_IDS]
    outcomes += product(non_stop_ids, non_stop_ids, range(5))
    probabilities = torch.stack(
        [compute_reference_logps(model, prompt, list(ids), 1.5).sum().exp() for ids in outcomes]
    ).double()

    [group] = sample_groups(
        model.to("cuda"), Sampling(draw_count, 3, STOP_IDS, temperature=1.5), [prompt], memory_gb=None
    )
    counts = Counter(tuple(row.ids) for row in group)
    assert set(counts) <= set(outcomes)
    result = chisquare([counts[ids] for ids in outcomes], draw_count * (probabilities / probabilities.sum()).numpy())
    assert result.pvalue > MIN_P_VALUE, result


def test_tokens_follow_the_distribution_over_a_large_vocabulary():
    """The vocabulary spans several of the kernels' blocks, and its size is prime."""
    model, prompt, draw_count = build_model(vocab_size=20_011), [7, 8, 9], 10_000
    logps = model(torch.tensor([prompt])).logits[0, -1].detach().double().log_softmax(dim=0)

    [group] = sample_groups(model.to("cuda"), Sampling(draw_count, 1, STOP_IDS), [prompt], memory_gb=None)
    tokens = torch.tensor([row.ids[0] for row in group])
    torch.testing.assert_close(torch.tensor([row.logps[0] for row in group]), logps[tokens].float(), atol=1e-4, rtol=0)
    counts = tokens.bincount(minlength=len(logps))
    for name, order in (("index", torch.arange(len(logps))), ("probability", logps.argsort())):
        bins = order.tensor_split(32)
        expected = [draw_count * logps[token_ids].exp().sum().item() for token_ids in bins]
        result = chisquare([counts[token_ids].sum().item() for token_ids in bins], expected)
        assert result.pvalue > MIN_P_VALUE, f"binned by {name}: {result}"


@pytest.mark.parametrize(
    "setting", [{"top_k": 3}, {"top_p": 0.6}, {"min_p": 0.4}], ids=lambda setting: next(iter(setting))
)
def test_filters_give_the_distribution_that_generate_samples(setting):
    model, prompt = build_model(), [7, 8, 9]
    options = {"do_sample": True, "max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    expected = model.generate(torch.tensor([prompt]), **options, **{"top_k": 0} | setting).scores[0][0].softmax(-1)

    [group] = sample_groups(model.to("cuda"), Sampling(10_000, 1, STOP_IDS, **setting), [prompt], memory_gb=None)
    frequencies = torch.tensor([row.ids[0] for row in group]).bincount(minlength=len(expected)) / len(group)
    assert frequencies.nonzero().tolist() == expected.nonzero().tolist()
    torch.testing.assert_close(frequencies, expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("has_adapter", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("dtype", "compile_layers"),
    [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True)],
    ids=["fp32", "bf16", "bf16-compiled"],
)
def test_graph_replay_matches_eager_decoding_after_weight_updates(dtype, compile_layers, has_adapter):
    model, prompts, sampling = build_model("qwen2"), PROMPTS[1:], Sampling(2, 40, ())
    if has_adapter:
        get_peft_model(model, LoraConfig(r=4, target_modules="all-linear"))
    shapes = record_input_shapes(model.to("cuda").eval())
    sampler, generator = LocalSampler(model, dtype, compile_layers=compile_layers), torch.Generator().manual_seed(0)
    for update_count in range(3):
        shapes.clear()
        with sampler.current_weights():
            groups = sampler.sample(prompts, range(len(prompts)), sampling)
        eager_step_count = sum(length == 1 for _, length in shapes)
        assert (eager_step_count > 0) == (update_count == 0), f"{eager_step_count=} after {update_count} updates"
        check_logps(model, prompts, groups, dtype)

        # Rounding can change a sampled token, after which the two rows have different contexts.
        errors, eager_groups = [], sample_groups(model, sampling, prompts, dtype=dtype, cuda_graphs=False)
        for group, eager_group in zip(groups, eager_groups, strict=True):
            for row, eager_row in zip(group, eager_group, strict=True):
                is_equal = (torch.tensor(row.ids) == torch.tensor(eager_row.ids)).cumprod(dim=0).bool()
                errors += (torch.tensor(row.logps) - torch.tensor(eager_row.logps))[is_equal].abs().tolist()
        min_token_count = 7 * 40 if dtype == torch.float32 else 16
        assert len(errors) >= min_token_count, f"{len(errors)} of 320 tokens agree after {update_count} updates"
        assert max(errors) < TOLERANCES[dtype][1], f"log-prob error {max(errors):.3g} after {update_count} updates"

        with torch.no_grad():
            for parameter in filter(lambda weight: weight.requires_grad, model.parameters()):
                parameter.add_(0.05 * torch.randn(parameter.shape, generator=generator).to(model.device))
