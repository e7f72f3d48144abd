# The defaults follow the paper, and are in grpo_ext/trainers/dr_grpo.py.
name: dr_grpo
