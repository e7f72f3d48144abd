# The defaults follow the paper, and are in grpo_ext/trainers/rloo.py.
name: rloo
