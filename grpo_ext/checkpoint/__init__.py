"""Saving and resuming: checkpoints, their retention, and their remote copy."""
