"""Benchmarks, held-out splits and per-problem scores. Import this package as `grpo_ext.evals`."""
