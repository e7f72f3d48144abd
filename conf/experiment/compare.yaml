# @package _global_
# The six main algorithms, three seeds each, at equal generated tokens.
# Hardware: a CPU. It takes a few hours on two cores.
defaults:
  - quickstart
  - override /prompt: brief # with it, a quarter of the first groups have a correct, untruncated completion

steps: 100
max_generated_tokens: 20000
learning_rate: [1e-5, 3e-5, 1e-4]
eval_every: 5

hydra:
  sweeper:
    params:
      # The seed varies slowest, so that adding seeds does not renumber the existing jobs.
      ++seed: 0,1,2
      algo: grpo,dr_grpo,dapo,gpg,ppo,prime
