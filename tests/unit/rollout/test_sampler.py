from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
import torch

from grpo_ext.kernels.attention import PACKED_MODEL_TYPES
from grpo_ext.rollout import Sampling
from helpers.sampling import PROMPTS, SAMPLING, compute_reference_logps, sample_groups
from helpers.tiny import PACKED_ARCHITECTURES, PADDED_ARCHITECTURES, STOP_IDS, build_model, list_architectures


def test_every_packed_model_type_is_tested():
    assert {model_type for model_type, _ in PACKED_ARCHITECTURES.values()} == set(PACKED_MODEL_TYPES)


@pytest.mark.parametrize("architecture", PACKED_ARCHITECTURES | PADDED_ARCHITECTURES)
def test_greedy_output_equals_generate(architecture):
    model = build_model(architecture)
    groups = sample_groups(model, replace(SAMPLING, num_generations=2, temperature=0.0, max_tokens=24))
    for prompt, group in zip(PROMPTS, groups, strict=True):
        expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=24)[0, len(prompt) :]
        assert [completion.ids for completion in group] == [expected.tolist()] * 2


@pytest.mark.parametrize("architecture", list_architectures(PACKED_ARCHITECTURES | PADDED_ARCHITECTURES))
def test_logps_match_the_forward_pass_as_rows_finish_at_either_stop_token(architecture):
    model = build_model(architecture)
    model.generation_config.repetition_penalty = 1.5  # as some checkpoints ship; it must not leak into training
    groups = sample_groups(model, replace(SAMPLING, temperature=1.3, num_generations=12))
    for prompt, group in zip(PROMPTS, groups, strict=True):
        for completion in group:
            expected = compute_reference_logps(model, prompt, completion.ids, 1.3)
            torch.testing.assert_close(torch.tensor(completion.logps), expected, atol=1e-4, rtol=0)
            assert not set(completion.ids[:-1]) & set(STOP_IDS)
            assert completion.truncated == (completion.ids[-1] not in STOP_IDS)
            assert not completion.truncated or len(completion.ids) == 14
    last_tokens = {None if row.truncated else row.ids[-1] for group in groups for row in group}
    assert last_tokens == {None, *STOP_IDS}


@pytest.mark.parametrize("share_prompts", [True, False])
def test_completions_follow_the_models_distribution(share_prompts):
    model, prompt, draw_count = build_model(vocab_size=5), [3, 4, 3], 20_000
    sampling = Sampling(draw_count, max_tokens=3, stop_ids=STOP_IDS, temperature=1.5)
    [group] = sample_groups(model, sampling, [prompt], share_prompts=share_prompts)
    counts = Counter(tuple(completion.ids) for completion in group)

    non_stop_ids = [0, 3, 4]
    outcomes = [(*head, last) for n in (0, 1) for head in product(non_stop_ids, repeat=n) for last in STOP_IDS]
    outcomes += product(non_stop_ids, non_stop_ids, range(5))
    expected = {
        ids: draw_count * compute_reference_logps(model, prompt, list(ids), 1.5).sum().exp().item() for ids in outcomes
    }
    assert sum(expected.values()) == pytest.approx(draw_count, rel=1e-4)
    assert set(counts) <= set(expected)
    # 93.2 is the 99.96th percentile of chi-squared with these 52 degrees of freedom.
    assert sum((counts[ids] - mean) ** 2 / mean for ids, mean in expected.items()) < 93.2


@pytest.mark.parametrize("setting", [{"top_k": 3}, {"top_p": 0.6}, {"min_p": 0.4}], ids=str)
def test_filters_give_the_distribution_that_generate_samples(setting):
    model, prompt = build_model(), PROMPTS[1]
    [group] = sample_groups(model, Sampling(10_000, 1, STOP_IDS, **setting), [prompt])
    options = {"do_sample": True, "max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    expected = model.generate(torch.tensor([prompt]), **options, **{"top_k": 0} | setting).scores[0][0].softmax(-1)
    frequencies = torch.tensor([completion.ids[0] for completion in group]).bincount(minlength=len(expected)) / len(
        group
    )
    assert torch.equal(frequencies > 0, expected > 0)
    torch.testing.assert_close(frequencies, expected, atol=0.02, rtol=0)


def test_a_group_depends_on_its_seed_and_not_on_its_batch():
    def get_ids(groups):
        return [[completion.ids for completion in group] for group in groups]

    model = build_model()
    batched_ids = get_ids(sample_groups(model))
    assert get_ids(sample_groups(model, memory_gb=2e-5)) == batched_ids  # a few rows at a time
    assert get_ids(sample_groups(model, prompts=PROMPTS[2:3], seeds=[2])) == batched_ids[2:3]
    assert batched_ids[1] != batched_ids[3]  # one prompt, two seeds
    assert sample_groups(model, prompts=[]) == []


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_each_prompt_is_prefilled_once_and_finished_rows_are_not_decoded(architecture):
    model, token_counts = build_model(architecture), []
    model.get_input_embeddings().register_forward_hook(
        lambda module, args, output: token_counts.append(args[0].numel())
    )
    prompts = PROMPTS[:3]
    generated_count = sum(
        len(completion.ids) for group in sample_groups(model, prompts=prompts) for completion in group
    )
    assert sum(token_counts) == sum(len(prompt) - 1 for prompt in prompts) + generated_count


@pytest.mark.parametrize("architecture", ["gemma2_softcap", "mamba_recurrent"])
def test_the_padded_sampler_also_prefills_once_and_drops_finished_rows(architecture):
    model, token_counts = build_model(architecture), []
    model.get_input_embeddings().register_forward_hook(lambda _, args, output: token_counts.append(args[0].numel()))
    lengths = [len(row.ids) for group in sample_groups(model, prompts=PROMPTS[:3]) for row in group]
    assert len(set(lengths)) > 1
    assert sum(token_counts) == 3 * len(PROMPTS[2]) + sum(length - 1 for length in lengths)


def test_rows_that_cross_the_length_limit_of_long_rope_equal_generate():
    model = build_model("phi3", original_max_position_embeddings=16)
    groups = sample_groups(model, Sampling(2, 12, (), temperature=0.0))
    for prompt, group in zip(PROMPTS, groups, strict=True):
        expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12, eos_token_id=None)
        assert [completion.ids for completion in group] == [expected[0, len(prompt) :].tolist()] * 2


def test_bf16_sampling_is_close_and_does_not_modify_the_model():
    model = build_model("qwen2").train()
    batch = {
        "input_ids": torch.tensor([[0, 0, 7], [4, 20, 11]]),
        "attention_mask": torch.tensor([[0, 0, 1], [1, 1, 1]]),
    }
    initial_logits = model(**batch).logits
    [group] = sample_groups(model, prompts=PROMPTS[2:3], dtype=torch.bfloat16)
    gaps = torch.cat([torch.tensor(row.logps) - compute_reference_logps(model, PROMPTS[2], row.ids) for row in group])
    assert 1e-5 < gaps.abs().mean() < 0.05
    assert model.training
    assert torch.equal(model(**batch).logits, initial_logits)


def test_a_diverged_model_is_reported():
    model = build_model()
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(FloatingPointError, match="learning_rate"):
        sample_groups(model)
