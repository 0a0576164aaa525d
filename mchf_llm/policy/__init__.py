"""Sample and score a language model: token ids in, log-probabilities out."""
