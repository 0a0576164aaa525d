"""Reward functions with the signature of TRL, alone or added to a judge."""
