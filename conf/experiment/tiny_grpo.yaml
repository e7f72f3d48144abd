# @package _global_
# tiny-grpo's settings (github.com/lamng3/tiny-grpo), with Llama-3.2-3B on GSM8K.
# Hardware: one 48 GB GPU. Not run at full size.
defaults:
  - override /algo: grpo
  - override /model: llama3b
  - override /data: gsm8k
  - override /prompt: think

steps: 234 # one epoch
prompts_per_step: 32
num_generations: 12
max_completion_length: 768
learning_rate: 5e-6
eval_every: 20
save_every: 20
for_algo:
  grpo:
    updates_per_step: 24
    beta: 0.01
