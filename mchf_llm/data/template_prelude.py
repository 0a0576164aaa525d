"""Lines of Jinja that are prepended to a chat template, to define names before the template reads them."""

import copy
import re

from transformers import PreTrainedTokenizerBase

PRELUDE_COMMENT = "{# mchf-llm #}"
PRELUDE_PATTERN = re.compile(rf"\A(?:{re.escape(PRELUDE_COMMENT)}.*\n)*")


def add_prelude(tokenizer: PreTrainedTokenizerBase, statements: str) -> PreTrainedTokenizerBase:
    """Return a copy of `tokenizer` whose templates start with `statements`, which must be one line."""
    # `trim_blocks` removes this line break, instead of one that starts the template.
    prelude, templates, extended = f"{PRELUDE_COMMENT}{statements}\n", tokenizer.chat_template, copy.copy(tokenizer)
    if isinstance(templates, dict):
        extended.chat_template = {name: prelude + template for name, template in templates.items()}
    else:
        extended.chat_template = prelude + templates
    return extended


def remove_preludes(template: str) -> str:
    return PRELUDE_PATTERN.sub("", template)
