# DeepSpeed shards gradients and optimizers.
name: zero2
