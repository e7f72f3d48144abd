# The defaults follow the paper, and are in grpo_ext/trainers/grpo.py.
name: grpo
