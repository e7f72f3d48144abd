# The defaults follow the paper, and are in grpo_ext/trainers/gpg.py.
name: gpg
