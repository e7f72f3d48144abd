name: Qwen/Qwen2.5-3B-Instruct
# For one 48 GB GPU, where weights, gradients and AdamW alone would take more.
to_fit:
  optim: adamw_8bit
  offload: true
