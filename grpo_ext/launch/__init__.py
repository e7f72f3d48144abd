"""The command line: Hydra, building a job from its settings, preflight checks, sweeps and learning-rate search."""
