"""The preference models that mchf-llm trains."""
