"""A TRL script with chat prompts, several reward functions and LoRA: python gsm8k_lora.py MODEL DATA.jsonl"""

import re
import sys

import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

INSTRUCTION = "Think inside <reasoning> tags, and then put a number inside <answer> tags."
TAGS = ("<reasoning>", "</reasoning>", "<answer>", "</answer>")


def convert_row(row):
    messages = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": row["question"]}]
    return {"prompt": messages, "answer": row["answer"].rpartition("####")[2].strip()}


def extract_number(completion):
    numbers = re.findall(r"\d+", completion[0]["content"].rpartition("<answer>")[2])
    return numbers[0] if numbers else None


def correctness_reward(prompts, completions, answer, **kwargs) -> list[float]:
    return [2.0 * (extract_number(each) == expected) for each, expected in zip(completions, answer, strict=True)]


def number_reward(completions, **kwargs) -> list[float]:
    return [0.5 * (extract_number(completion) is not None) for completion in completions]


def tag_reward(completions, **kwargs) -> list[float]:
    texts = [completion[0]["content"] for completion in completions]
    return [sum(text.count(tag) == 1 for tag in TAGS) / 8 - len(text) / 1000 for text in texts]


training_args = GRPOConfig(
    output_dir="outputs/gsm8k",
    run_name="gsm8k-lora",
    learning_rate=5e-6,
    adam_beta1=0.9,
    adam_beta2=0.99,
    weight_decay=0.1,
    warmup_steps=0.1,
    lr_scheduler_type="cosine",
    logging_steps=1,
    bf16=torch.cuda.is_available(),
    per_device_train_batch_size=4,
    gradient_accumulation_steps=4,
    num_generations=4,
    max_completion_length=24,
    num_train_epochs=1,
    save_steps=100,
    max_grad_norm=0.1,
    report_to="none",
    log_on_each_node=False,
    remove_unused_columns=False,
)
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
tokenizer.pad_token = tokenizer.eos_token
trainer = GRPOTrainer(
    model=AutoModelForCausalLM.from_pretrained(sys.argv[1]),
    processing_class=tokenizer,
    reward_funcs=[tag_reward, number_reward, correctness_reward],
    args=training_args,
    train_dataset=load_dataset("json", data_files=sys.argv[2], split="train").map(convert_row),
    peft_config=LoraConfig(r=4, lora_alpha=16, target_modules=["q_proj", "v_proj", "up_proj"], task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model("outputs/adapter")
