# Metrics also go to Weights & Biases. WANDB_MODE=offline keeps it on this machine.
name: wandb
