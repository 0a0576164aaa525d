"""Three rule-based raters. Each ranks completions transitively, but their majority vote has preference cycles."""

import re

from mchf_llm.data.records import Prompt, as_text
from mchf_llm.preference.judges.panel import MajorityJudge

FUNCTION_WORDS = frozenset({
    "about", "briefly", "could", "describe", "does", "explain", "from", "give", "have", "makes", "mean", "name",
    "sentence", "short", "should", "suggest", "tell", "that", "their", "there", "what", "when", "where", "which",
    "with", "write", "your",
})  # fmt: skip
SENTENCE_END_PATTERN = re.compile(r"""[A-Za-z)"'][.!?]["')]?(?=\s|$)""")
STEM_LENGTH = 4
MIN_WORD_COUNT = 3


def _split_words(text: str) -> list[str]:
    return re.findall(r"[a-z]+", text.lower())


def _extract_stems(text: str) -> list[str]:
    words = _split_words(text)
    return [word[:STEM_LENGTH] for word in words if len(word) >= STEM_LENGTH and word not in FUNCTION_WORDS]


def score_relevance(prompt: Prompt, completion: str) -> float:
    """Count the prompt's keywords in the completion. Fewer other keywords break ties."""
    stems = set(_extract_stems(completion))
    overlap = len(stems & set(_extract_stems(as_text(prompt))))
    return overlap + overlap / (len(stems) + 1)


def score_conciseness(prompt: Prompt, completion: str) -> float:
    """Prefer a finished completion to a truncated one, and then a shorter one.

    Of two truncated completions, the one with the shorter first sentence wins.
    """
    ends = [match.end() for match in SENTENCE_END_PATTERN.finditer(completion)]
    if not ends or len(_split_words(completion)) < MIN_WORD_COUNT:
        return 0.0
    is_finished = ends[-1] == len(completion.rstrip())
    return 1 + 1 / ends[-1] if is_finished else 1 / ends[0]


def score_word_simplicity(prompt: Prompt, completion: str) -> float:
    """Return the reciprocal of the mean word length."""
    words = _split_words(completion)
    return len(words) / sum(map(len, words)) if len(words) >= MIN_WORD_COUNT else 0.0


RATERS = (score_relevance, score_conciseness, score_word_simplicity)
MAJORITY = MajorityJudge(RATERS)
