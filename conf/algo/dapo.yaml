# The defaults follow the paper, and are in grpo_ext/trainers/dapo.py.
name: dapo
