"""Sampled completions, and the stored form of one model's completions of the evaluation prompts."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mchf_llm.utils.atomic_io import read_json, write_text


class SampledCompletion(str):
    """A completion's text, with the token ids and the `finished` flag that reward functions and penalties read."""

    ids: Sequence[int]
    finished: bool


def attach_tokens(text: str, ids: Sequence[int], finished: bool) -> SampledCompletion:
    completion = SampledCompletion(text)
    completion.ids, completion.finished = ids, finished
    return completion


class EvaluationCompletion(NamedTuple):
    """The fields are JSON keys. `log_ratio` is `log(policy / reference)`, or None if their vocabularies differ."""

    text: str
    ids: Sequence[int]
    finished: bool
    log_ratio: float | None


class CompletionSet(NamedTuple):
    """One group of equal size per prompt. Sets with the same `stream` were sampled with the same seeds."""

    stream: str
    prompts: list[str | list[dict[str, str]]]
    groups: list[list[EvaluationCompletion]]

    @classmethod
    def read(cls, path: Path) -> "CompletionSet":
        stored = read_json(path)
        return cls(
            stored["stream"],
            stored["prompts"],
            [[EvaluationCompletion(**fields) for fields in group] for group in stored["groups"]],
        )

    def write(self, path: Path) -> None:
        groups = [[completion._asdict() for completion in group] for group in self.groups]
        write_text(path, json.dumps({**self._asdict(), "groups": groups}))
