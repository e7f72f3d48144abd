# @package _global_
# The one-GPU GSM8K demo (github.com/HarleyCoops/OneShotGRPO), with Qwen2.5-0.5B-Instruct.
# Hardware: one 24 GB GPU. Not run at full size.
defaults:
  - override /algo: grpo
  - override /model: qwen0.5b
  - override /data: gsm8k
  - override /prompt: think
  - override /reward: gsm8k_demo

steps: 1868 # one epoch
prompts_per_step: 4
num_generations: 16
max_completion_length: 200
learning_rate: 5e-6
eval_every: 100
save_every: 100
trainer:
  lr_scheduler_type: cosine
  warmup_steps: 0.1
  weight_decay: 0.1
  adam_beta2: 0.99
  max_grad_norm: 0.1
