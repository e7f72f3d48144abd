"""The checks that `python -m grpo_ext.check` performs before a run starts."""
