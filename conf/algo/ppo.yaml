# The defaults follow the paper, and are in grpo_ext/trainers/ppo.py.
name: ppo
