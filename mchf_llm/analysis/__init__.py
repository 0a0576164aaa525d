"""Applications of the chain that need no training."""
