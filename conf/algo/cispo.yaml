# The defaults follow the paper, and are in grpo_ext/trainers/cispo.py.
name: cispo
