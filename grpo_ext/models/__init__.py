"""Model loading, the identity of weights, and conversion between text and tokens."""
