"""External judges: functions, published models, language models, servers and panels."""
