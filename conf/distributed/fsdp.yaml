# PyTorch's FSDP2 shards weights, gradients and optimizers.
name: fsdp
