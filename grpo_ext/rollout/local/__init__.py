"""The local sampler. `sampler.py` drives a scheduler on the host and a model runner on the device."""
