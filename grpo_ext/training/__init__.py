"""The update: micro-batches, the policy's and second models' optimizer steps, health checks and the run's records."""
