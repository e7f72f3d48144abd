"""Sampling groups of completions."""

from grpo_ext.rollout.interface import Completion, Sampler, Sampling, generate_prompt_seeds
from grpo_ext.rollout.local.sampler import LocalSampler

__all__ = ["Completion", "LocalSampler", "Sampler", "Sampling", "generate_prompt_seeds"]
