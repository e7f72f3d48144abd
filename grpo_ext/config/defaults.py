"""Defaults and choices that the config shares with the components that it configures."""

import secrets
from datetime import datetime

DISTRIBUTED_MODES = ("none", "zero2", "zero3", "fsdp")
WEIGHT_SHARDING_MODES = ("zero3", "fsdp")  # in these modes a forward pass is a collective operation
TRACKER_NAMES = ("tensorboard", "wandb", "trackio")
BACKENDS_WITH_GROUPS = ("wandb", "trackio")  # these have projects and groups; TensorBoard uses directories

DEFAULT_CHECKPOINT_LIMIT = 2
DEFAULT_COMPLETION_LENGTH = 512  # as in TRL
DEFAULT_ENVIRONMENT_TOKENS, DEFAULT_ENVIRONMENT_TIMEOUT = 4096, 60.0
DEFAULT_REWARD_TIMEOUT = 600.0  # seconds
DEFAULT_REWARD_RETRIES = 5
GPU_TOKEN_BUDGET = 8192  # larger micro-batches are barely faster


def make_default_output_directory() -> str:
    """Return a new path under outputs/. Its random suffix separates commands that start at the same time."""
    return f"outputs/{datetime.now():%Y-%m-%d/%H-%M-%S}-{secrets.token_hex(4)}"
