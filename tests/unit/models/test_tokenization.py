"""Rendering of prompts and decoding of completions with real chat templates."""

from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
import trl
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from grpo_ext.data.prompts import add_think_prefilled_column
from grpo_ext.models.chat_template import decode_completions, ensure_chat_template
from grpo_ext.models.tokenization import PROMPT_DATE, render_prompts
from grpo_ext.rewards import accuracy_reward, format_reward
from grpo_ext.validation import InputError
from helpers.tiny import build_model, build_tokenizer, make_trainer

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
ARGS = SimpleNamespace(chat_template_kwargs=None)
QUESTION = {"role": "user", "content": "1+1?"}


def build_byte_tokenizer(special_tokens=(), template=None):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    text = template and (TEMPLATES / f"{template}.jinja").read_text(encoding="utf-8")
    tokens = {"bos_token": "<bos>", "eos_token": "<eos>", "extra_special_tokens": list(special_tokens)}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=text, **tokens)


def encode_and_decode(tokenizer, text):
    return decode_completions(tokenizer, [tokenizer(text, add_special_tokens=False)["input_ids"]], None)


@pytest.mark.parametrize(
    ("template", "special_tokens"),
    [
        ("qwen3", "<think> </think> <answer> </answer> <|im_start|> <|im_end|>"),
        ("gemma4_v10", "<|channel> <channel|> <|turn> <turn|>"),
        ("gptoss", "<|start|> <|end|> <|channel|> <|message|> <|return|>"),
        ("mistral_medium_3_5", "[THINK] [/THINK] [INST] [/INST] </s>"),
        ("muse_spark_v3", "<|start|> <|message|> <|eom|> <|eot|>"),
        ("inkling", "<|message_model|> <|content_thinking|> <|content_text|> <|end_message|>"),
    ],
)
def test_every_reasoning_format_is_decoded_to_think_tags(template, special_tokens):
    tokenizer = build_byte_tokenizer(special_tokens.split(), template)
    block_start, block_end, turn_end = {
        "qwen3": ("<think>\n", "\n</think>\n\n", "<|im_end|>"),
        "gemma4_v10": ("<|channel>thought\n", "\n<channel|>", "<turn|>"),
        "gptoss": (
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
            "<|return|>",
        ),
        "mistral_medium_3_5": ("[THINK]", "[/THINK]", "</s>"),
        "muse_spark_v3": (" to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>", "<|eot|>"),
        "inkling": ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>", "<|end_message|>"),
    }[template]
    assert all(token in tokenizer.chat_template for token in special_tokens.split() if token in block_start + block_end)

    correct = encode_and_decode(tokenizer, f"{block_start}one and one{block_end}<answer>2</answer>{turn_end}")
    assert format_reward(correct) == accuracy_reward(correct, ["2"]) == [1.0]
    for wrong in (f"{block_start}\\boxed{{2}}{block_end}It is 3.{turn_end}", f"{block_start}\\boxed{{2}}<eos>"):
        assert accuracy_reward(encode_and_decode(tokenizer, wrong), ["2"]) == [0.0]

    prompts = [f"1+1?{block_start}", f"1+1?{block_start}{block_end}"]
    examples = add_think_prefilled_column(
        [{"prompt": prompt} for prompt in prompts], tokenizer, tokenizer(prompts)["input_ids"]
    )
    assert [example["think_prefilled"] for example in examples] == [True, False]
    continued = encode_and_decode(tokenizer, f"\\boxed{{3}}{block_end}\\boxed{{2}}{turn_end}")
    assert accuracy_reward(continued, ["2"], think_prefilled=[True]) == [1.0]


def test_every_date_dependent_template_renders_the_pinned_date(monkeypatch):
    class FixedClock:
        now = staticmethod(lambda: PROMPT_DATE)

    names = [path.stem for path in TEMPLATES.glob("*.jinja") if "strftime_now" in path.read_text(encoding="utf-8")]
    assert "llama3_2" in names
    for name in names:
        tokenizer = build_byte_tokenizer(template=name)
        with monkeypatch.context() as patch:
            patch.setattr("transformers.utils.chat_template_utils.datetime", FixedClock)
            expected = render_prompts(tokenizer, ARGS, [[QUESTION]], tokenize=False)
        for _ in range(2):
            ensure_chat_template(tokenizer)
            assert render_prompts(tokenizer, ARGS, [[QUESTION]], tokenize=False) == expected, name
        assert str(datetime.now().year) not in expected[0] or str(datetime.now().year) in tokenizer.chat_template


def train_on_prompts(prompts, directory, model, tokenizer):
    calls = []

    def reward(completions, **kwargs):
        calls.append(kwargs)
        return [float(row % 2) for row in range(len(completions))]

    arguments = {"train_dataset": Dataset.from_dict({"prompt": prompts}), "processing_class": tokenizer}
    trainer = make_trainer("dr_grpo", model, directory, reward, arguments, prompts_per_step=len(prompts))
    trainer.train()
    return trainer, calls[0]


def test_a_trainer_continues_a_prefill_and_saves_the_pinned_date(tmp_path):
    tokenizer = build_byte_tokenizer(["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"], "llama3_2")
    prefills = ["<think>Let me add one and one, which", "<think>a</think> It is"]
    prompts = [[QUESTION], *([QUESTION, {"role": "assistant", "content": text}] for text in prefills)]
    trainer, arguments = train_on_prompts(prompts, tmp_path, build_model(vocab_size=len(tokenizer)), tokenizer)
    plain, *continued = tokenizer.batch_decode(trainer.prompt_tokenizer.tokenize_prompts(prompts))
    assert continued == [plain + text for text in prefills]
    assert arguments["think_prefilled"][::4] == [False, True, False]
    saved = PreTrainedTokenizerFast.from_pretrained(tmp_path / "model")
    assert "Today Date: 26 Jul 2024" in saved.apply_chat_template([QUESTION], tokenize=False)


def test_a_token_without_an_embedding_is_rejected(run, tiny_job, tmp_path):
    with pytest.raises(InputError, match=r"'e', with id 23.*only 20 embeddings"):
        train_on_prompts(["1+e"], tmp_path / "run", build_model(vocab_size=20), build_tokenizer())
    tokenizer = build_tokenizer()
    tokenizer.add_tokens(["<turn>"])
    tokenizer.chat_template = "<turn>" + tokenizer.chat_template
    for component in (tokenizer, build_model()):
        component.save_pretrained(tmp_path / "small")
    with pytest.raises(SystemExit, match=r"<turn>.*resize_token_embeddings"):
        run(*tiny_job, "data=arithmetic", "model.name=small")
