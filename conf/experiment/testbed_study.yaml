# @package _global_
# The six main algorithms on the testbed, five seeds each, at equal generated tokens.
# Hardware: a CPU. Add hydra/launcher=parallel to use all of its cores.
defaults:
  - testbed

steps: 400
max_generated_tokens: 120000
learning_rate: [1e-4, 2e-4, 4e-4]
max_learning_rate_trials: 5
eval_every: 25

hydra:
  sweeper:
    params:
      # The seed varies slowest, so that adding seeds does not renumber the existing jobs.
      ++seed: 0,1,2,3,4
      algo: grpo,dr_grpo,dapo,gpg,ppo,prime
