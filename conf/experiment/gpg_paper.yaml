# @package _global_
# GPG's run (arXiv 2504.02546): Qwen2.5-Math-7B on levels 3 to 5 of MATH.
# Hardware: eight 80 GB GPUs. Not run at full size.
defaults:
  - override /algo: gpg
  - override /model: qwen_math7b
  - override /data: math_hard
  - override /distributed: fsdp

steps: 1330 # the authors' five epochs over 8,523 problems
prompts_per_step: 32 # the authors' 32 rows per GPU, on eight GPUs
num_generations: 8
max_completion_length: 2048
learning_rate: 1e-6
eval_every: 266
data:
  max_prompt_length: 768
  drop_unusable: true
