from dataclasses import replace

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from grpo_ext.rollout.stop_strings import StopStringMatcher
from helpers.episodes import build_chat_tokenizer
from helpers.sampling import SAMPLING, sample_groups
from helpers.tiny import build_model, build_tokenizer


@pytest.mark.parametrize("share_prompts", [True, False])
def test_a_completion_is_the_unstopped_one_up_to_its_first_stop_string(share_prompts):
    model, tokenizer, sampling = build_model(), build_tokenizer(), replace(SAMPLING, num_generations=8)
    full_rows = [row for group in sample_groups(model, sampling, share_prompts=share_prompts) for row in group]
    longest_ids = max((row.ids for row in full_rows), key=len)
    strings = [tokenizer.decode(longest_ids[3:6]), tokenizer.decode(longest_ids[-2:]), "a"]
    sampling = replace(sampling, stop_matcher=StopStringMatcher(strings, tokenizer))
    rows = [row for group in sample_groups(model, sampling, share_prompts=share_prompts) for row in group]

    shortened_count = 0
    for row, full_row in zip(rows, full_rows, strict=True):
        texts = [tokenizer.decode(full_row.ids[:end]) for end in range(len(full_row.ids) + 1)]
        end = next((end for end, text in enumerate(texts) if any(string in text for string in strings)), None)
        assert (row.ids, row.truncated) == (full_row.ids[:end], full_row.truncated and end is None)
        assert row.logps == pytest.approx(full_row.logps[:end], abs=1e-4)
        shortened_count += row.ids != full_row.ids
    assert 0 < shortened_count < len(rows)


@pytest.mark.parametrize(
    ("string", "expected_suffix"), [("é🙂", "é🙂"), ("<|im_start|>", "<|im_start|>"), ("\n<tool_c", "</tool_call>")]
)
def test_a_string_matches_across_bytes_as_a_special_token_and_inside_a_token(string, expected_suffix):
    tokenizer = build_chat_tokenizer("qwen2_5")
    ids = [*tokenizer("é é🙂 <|im_start|> \n")["input_ids"], len(tokenizer) - 1, 5, 6]
    matcher = StopStringMatcher([string], tokenizer)
    end = matcher.find_end(ids)
    assert tokenizer.decode(ids[:end]).endswith(expected_suffix)
    assert (matcher.find_end(ids[: end - 1]), matcher.find_end(ids, checked_count=end - 1)) == (None, end)


def test_a_leading_space_matches_with_a_sentencepiece_decoder():
    backend = Tokenizer(models.BPE({"<unk>": 0, "▁a": 1}, []))
    backend.decoder = decoders.Metaspace()
    assert StopStringMatcher([" a"], PreTrainedTokenizerFast(tokenizer_object=backend)).find_end([1, 1]) == 1
