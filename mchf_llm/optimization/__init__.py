"""Gradient updates, checkpoints and sharding."""
