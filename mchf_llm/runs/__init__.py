"""The state that a run stores on disk."""
