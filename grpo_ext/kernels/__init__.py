"""Attention, log-probs and weight casting, with one implementation for each kind of device."""
