# The defaults follow the paper, and are in grpo_ext/trainers/distill.py.
name: distill
