"""Hydra config groups. Import it as `grpo_ext.conf`."""
