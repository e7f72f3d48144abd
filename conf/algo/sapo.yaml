# The defaults follow the paper, and are in grpo_ext/trainers/sapo.py.
name: sapo
