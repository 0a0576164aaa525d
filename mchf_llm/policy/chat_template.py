"""Applies `chat_template_path` and `chat_template_kwargs` to a tokenizer, which then carries both when it is saved."""

import copy
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from mchf_llm.config.base import ChatTemplateConfig
from mchf_llm.data.chat import render_chat
from mchf_llm.data.chat_markers import USER_TEXT
from mchf_llm.data.records import as_messages
from mchf_llm.data.template_prelude import add_prelude
from mchf_llm.errors import InputError, summarize_error
from mchf_llm.modeling.loading import load_tokenizer
from mchf_llm.runs.fingerprints import compute_digest

TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2")


class TemplateOptions(NamedTuple):
    """`template` replaces the tokenizer's own. `kwargs` become the defaults of the template's variables."""

    template: str | dict[str, str] | None = None
    kwargs: dict[str, Any] | None = None

    @classmethod
    def from_config(cls, args: ChatTemplateConfig) -> "TemplateOptions":
        return cls(read_template(args.chat_template_path), args.chat_template_kwargs)

    @property
    def template_digest(self) -> str | None:
        return compute_digest(self.template) if self.template else None

    def validate_for(self, tokenizers: Sequence[PreTrainedTokenizerBase]) -> None:
        """Raise for a variable that no template reads, and for a template that cannot render a user's message."""
        templates = " ".join(str(self.template or tokenizer.chat_template or "") for tokenizer in tokenizers)
        if unused := [name for name in self.kwargs or () if not re.search(rf"\b{name}\b", templates)]:
            reason = "the chat template has no such variable" if templates.strip() else "the model has no chat template"
            raise InputError(f"chat_template_kwargs sets {unused[0]!r}, but {reason}; correct or remove it")
        if self.template:
            try:
                rendering = render_chat(
                    self.apply_to(tokenizers[0]), as_messages(USER_TEXT), add_generation_prompt=True
                )
            except InputError as error:
                cause = summarize_error(error.__cause__ or error)
                raise InputError(f"the template in chat_template_path cannot be rendered: {cause}") from error
            if USER_TEXT not in rendering:
                raise InputError("the template in chat_template_path omits the user's message; pass a chat template")

    def apply_to(self, tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
        """`tokenizer` is not modified. A caller of `apply_chat_template` can still override each variable."""
        if self.template:
            tokenizer = copy.copy(tokenizer)
            tokenizer.chat_template = self.template
        if not (self.kwargs and tokenizer.chat_template):
            return tokenizer
        defaults = (
            f"{{% if {name} is undefined %}}{{% set {name} = {value!r} %}}{{% endif %}}"
            for name, value in self.kwargs.items()
        )
        return add_prelude(tokenizer, "".join(defaults))

    def configure_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
        """Validate the options for `tokenizer`, and apply them."""
        self.validate_for([tokenizer])
        return self.apply_to(tokenizer)


def read_template(path: str | Path | None) -> str | dict[str, str] | None:
    """`path` is a Jinja file, or a tokenizer's directory or Hub id."""
    if not path:
        return None
    file = Path(path).expanduser()
    try:
        is_file = file.suffix in TEMPLATE_SUFFIXES or file.is_file()
        template = file.read_text(encoding="utf-8") if is_file else load_tokenizer(path).chat_template
    except (OSError, UnicodeDecodeError, InputError) as error:
        raise InputError(f"cannot read chat_template_path={str(path)!r}: {summarize_error(error)}") from error
    if not template:
        raise InputError(f"chat_template_path={str(path)!r} has no chat template; pass a Jinja file")
    return template
