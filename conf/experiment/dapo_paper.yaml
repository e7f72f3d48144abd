# @package _global_
# DAPO's run (arXiv 2503.14476): Qwen2.5-32B on DAPO-Math-17k.
# Hardware: 128 GPUs of 80 GB, and 300 GB of host memory on the first machine. Not run at full size.
defaults:
  - override /algo: dapo
  - override /model: qwen32b_base
  - override /data: dapo_math
  - override /distributed: fsdp

prompts_per_step: 512
num_generations: 16
max_completion_length: 20480
learning_rate: 1e-6
eval_every: 5
save_every: 5
data:
  max_prompt_length: 2048
  drop_unusable: true
for_algo:
  dapo:
    updates_per_step: 16
    max_rounds: 30 # the paper's ten rounds each draw three batches
