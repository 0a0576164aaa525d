"""Judges that score completion pairs, and the training of preference models."""
