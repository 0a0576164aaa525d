"""Comparisons of training methods at an equal number of sampled completions."""
