"""The quickstart's prompts, labelled pairs and recipe, and the rule-based raters that labelled the pairs."""

from pathlib import Path

DIRECTORY = Path(__file__).parent
