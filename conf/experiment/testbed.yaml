# @package _global_
# A model of 0.4M parameters, fine-tuned on flawed demonstrations, learns modular arithmetic over hundreds of steps.
# Hardware: one CPU core. Run at full size.
defaults:
  - override /model: testbed
  - override /data: testbed
  - override /prompt: none

steps: 200
max_completion_length: 24
learning_rate: 2e-4
eval_every: 50
save_every: 0
data:
  eval_size: 512
for_algo:
  ppo:
    critic_learning_rate: 5e-4 # by default 2e-3, which is near the peak rate of the supervised training
