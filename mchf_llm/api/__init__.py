"""The public entry points, which assemble the other packages."""
