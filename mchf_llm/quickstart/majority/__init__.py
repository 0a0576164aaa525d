"""The quickstart task in which a majority of voters prefers one option, and a scalar reward selects another."""
