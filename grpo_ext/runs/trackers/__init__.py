"""Logging of a run's metrics and completions to Weights & Biases, TensorBoard or Trackio."""
