"""Parsers for a conversation that is written as one text, with speaker labels or headings."""

import re

from mchf_llm.data.records import Message

SPEAKER_PATTERN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
# The markup of the first heading, such as `##` or `**`, must recur in the others.
FIRST_HEADING_PATTERN = re.compile(
    r"\s*(#{1,6}[ \xa0]?|\*\*|)(System|Human|User|Instruction)(?:[:\n]|\*\*)", re.IGNORECASE
)
ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user", "instruction"), "user"),
    **dict.fromkeys(("assistant", "response"), "assistant"),
}


def parse_transcript(text: str) -> list[Message] | None:
    """Split `text` into messages, or return None if it is not a transcript.

    A speaker label inside that speaker's own turn is treated as content.
    """
    labels = _find_speaker_changes(SPEAKER_PATTERN, text)
    if len(labels) < 2 or labels[0].start() > 0 or labels[0][1] != "Human":
        return _parse_headings(text)
    return _split_turns(text, labels)


def _parse_headings(text: str) -> list[Message] | None:
    if not (first := FIRST_HEADING_PATTERN.match(text)):
        return None
    # A `##` heading may follow the previous turn on the same line.
    start = rf"(?<!#){first[1]}" if first[1].startswith("#") else rf"^ *{re.escape(first[1])}"
    end = r"(?::\*\*|\*\*:?)" if first[1] == "**" else "(?::|$)"
    speakers = "instruction|response" if first[2].lower() == "instruction" else "human|user|assistant"
    pattern = re.compile(rf"{start}(system|{speakers}){end} ?", re.IGNORECASE | re.MULTILINE | re.ASCII)
    labels = _find_speaker_changes(pattern, text)
    if len(labels) < 2:
        return None
    return [turn | {"content": turn["content"].lstrip("\n").rstrip()} for turn in _split_turns(text, labels)]


def _find_speaker_changes(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    labels: list[re.Match[str]] = []
    for label in pattern.finditer(text):
        if not labels or ROLES[label[1].casefold()] not in ("system", ROLES[labels[-1][1].casefold()]):
            labels.append(label)
    return labels


def _split_turns(text: str, labels: list[re.Match[str]]) -> list[Message]:
    ends = [*(label.start() for label in labels[1:]), len(text)]
    turns = zip(labels, ends, strict=True)
    return [{"role": ROLES[label[1].casefold()], "content": text[label.end() : end]} for label, end in turns]
