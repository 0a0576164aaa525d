"""Loads the tokenizer of a local judge."""

from pathlib import Path

from transformers import PreTrainedTokenizerBase

from mchf_llm.data.template_date import pin_template_date
from mchf_llm.modeling.loading import load_tokenizer

# Judgments are cached and compared across days, so they must not depend on the current date.
JUDGE_TEMPLATE_DATE = "2026-01-01"


def load_judge_tokenizer(name: str | Path, revision: str | None = None) -> PreTrainedTokenizerBase:
    return pin_template_date(load_tokenizer(name, revision), JUDGE_TEMPLATE_DATE)
