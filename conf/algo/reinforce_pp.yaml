# The defaults follow the paper, and are in grpo_ext/trainers/reinforce_pp.py.
name: reinforce_pp
