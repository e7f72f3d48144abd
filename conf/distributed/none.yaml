# One process, or DDP under torchrun.
name: none
