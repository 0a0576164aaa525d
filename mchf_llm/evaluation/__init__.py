"""Win rates and completion metrics."""
