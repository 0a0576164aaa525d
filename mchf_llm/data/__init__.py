"""Dataset readers that produce prompts, comparisons and votes."""
