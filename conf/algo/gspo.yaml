# The defaults follow the paper, and are in grpo_ext/trainers/gspo.py.
name: gspo
