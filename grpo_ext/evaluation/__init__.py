"""The `evaluate` command: it loads tasks, samples completions from each model, and scores them."""
