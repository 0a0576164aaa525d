"""Format results for a terminal."""
