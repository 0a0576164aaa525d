"""Validation of `chat_template_kwargs`, which a flag gives as JSON or YAML."""

import json
from collections.abc import Mapping
from typing import Any

from mchf_llm.config.yaml import parse_yaml
from mchf_llm.errors import InputError

TEMPLATE_KWARGS_HELP = """Variables of the chat template, as in '{"enable_thinking": false}'."""
TEMPLATE_PATH_HELP = "A Jinja file, or a tokenizer's directory or Hub id, whose chat template replaces the model's."
RESERVED_NAMES = ("messages", "tools", "documents", "add_generation_prompt", "true", "false", "none")


def parse_template_kwargs(value: Any) -> dict[str, Any] | None:
    """Return the variables as JSON values, or None if there are none."""
    if value is None:
        return None
    try:
        kwargs = parse_yaml(value) if isinstance(value, str) else value
        kwargs = json.loads(json.dumps(dict(kwargs), allow_nan=False)) if isinstance(kwargs, Mapping) else None
    except (InputError, TypeError, ValueError):
        kwargs = None
    if kwargs is None:
        raise InputError(
            f"""chat_template_kwargs is {value!r:.80}; it must be a mapping, such as {{"enable_thinking": false}}"""
        )
    for name, item in kwargs.items():
        if not (name.isascii() and name.isidentifier()) or name.lower() in RESERVED_NAMES:
            raise InputError(f"chat_template_kwargs sets {name!r}, which is reserved or is no variable name; remove it")
        # A template treats any non-empty string as true.
        if isinstance(item, str) and item.lower() == "false":
            raise InputError(f"chat_template_kwargs sets {name!r} to the string {item!r}; write false without quotes")
    return kwargs or None
