"""Locating and loading saved weights with the settings of their run, for `evaluate`, `chat` and `export`."""
