"""GRPO, Dr.GRPO, DAPO, GPG, PPO and PRIME on one fast training step, built on TRL."""

from grpo_ext.logs import configure_package_logger

__version__ = "0.1.0"

configure_package_logger()
