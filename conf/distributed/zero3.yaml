# DeepSpeed shards weights, gradients and optimizers. trainer.offload=true keeps them in host memory.
name: zero3
