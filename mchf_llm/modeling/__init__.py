"""Model loading and log-probabilities."""
