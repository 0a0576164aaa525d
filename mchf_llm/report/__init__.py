"""Render results as console text, plots and HTML."""
