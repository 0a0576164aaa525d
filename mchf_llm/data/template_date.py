"""Fixes the date that a chat template prints, so that a prompt's tokens do not depend on the clock."""

import json
import re
from datetime import date

from transformers import PreTrainedTokenizerBase

from mchf_llm.data.template_prelude import add_prelude

DATE_FUNCTION = "strftime_now"
DIRECTIVE_PATTERN = re.compile(r"%[-_0^]?[aAbBcCdDeFfgGhHIjklmMpPrRsSTuUVwWxXyYzZ]")


def pin_template_date(tokenizer: PreTrainedTokenizerBase, iso_date: str | None) -> PreTrainedTokenizerBase:
    """Return a tokenizer whose chat templates print `iso_date`, by default today. `tokenizer` is not modified."""
    templates = str(tokenizer.chat_template)
    if DATE_FUNCTION not in templates:
        return tokenizer
    day = date.fromisoformat(iso_date) if iso_date else date.today()
    directives = sorted(set(DIRECTIVE_PATTERN.findall(templates)))
    filters = "".join(f" | replace({name!r}, {json.dumps(day.strftime(name))})" for name in directives)
    # A macro shadows the function, because transformers passes no callable to a template.
    return add_prelude(tokenizer, f"{{% macro {DATE_FUNCTION}(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}")
