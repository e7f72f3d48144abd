# Sample in the training process.
name: local
