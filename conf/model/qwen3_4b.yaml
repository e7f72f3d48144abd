name: Qwen/Qwen3-4B
# Settings that fit one 48 GB GPU, which the weights, gradients and AdamW state would otherwise exceed.
to_fit:
  optim: adamw_8bit
  offload: true
