# The defaults follow the paper, and are in grpo_ext/trainers/prime.py.
name: prime
