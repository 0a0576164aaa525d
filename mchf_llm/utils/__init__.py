"""Wrappers of the operating system and the process group."""
