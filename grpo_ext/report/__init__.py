"""Comparisons of runs, with their tables, HTML page and model card. This package never imports PyTorch."""
