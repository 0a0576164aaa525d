"""Clients of external services: the Hub, W&B and other loggers."""
