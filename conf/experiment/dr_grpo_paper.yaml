# @package _global_
# Dr.GRPO's main run (arXiv 2503.20783): Qwen2.5-Math-7B on levels 3 to 5 of MATH.
# Hardware: eight 80 GB GPUs. Not run at full size.
defaults:
  - override /algo: dr_grpo
  - override /model: qwen_math7b
  - override /data: math_hard
  - override /distributed: fsdp

steps: 1330 # the authors' twenty epochs over 8,523 problems
prompts_per_step: 128
num_generations: 8
max_completion_length: 3000
learning_rate: 1e-6
eval_every: 16
data:
  max_prompt_length: 1024
  drop_unusable: true
for_algo:
  dr_grpo:
    updates_per_step: 8
