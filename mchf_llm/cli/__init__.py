"""The `mchf` command."""
