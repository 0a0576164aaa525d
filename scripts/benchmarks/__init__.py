"""The work that `benchmark.py` times."""
