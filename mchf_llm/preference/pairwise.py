"""Judges that read two completions in one input, and are therefore queried in both orders."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from mchf_llm.data.records import Prompt, as_messages, get_prompt_key
from mchf_llm.data.row_columns import get_columns
from mchf_llm.preference.base import Pair, PreferenceModel, build_output_error
from mchf_llm.preference.cache import JudgmentCache
from mchf_llm.preference.skipping import DEFAULT_MAX_SKIPPED_FRACTION, SkipCounter
from mchf_llm.preference.truncation import EncodedText
from mchf_llm.runs.fingerprints import compute_key

QUESTIONS_PER_BATCH = 256


class Question(NamedTuple):
    """One query to a `PairwiseJudge`.

    Attributes:
        prompt: A string or a list of chat messages.
        first: The completion that is shown first.
        second: The completion that is shown second.
    """

    prompt: Prompt
    first: str
    second: str


class PairwiseJudge(PreferenceModel):
    """The base class of judges that read two completions in one input. Subclass it and implement `read`.

    Each pair is judged in both orders. Half the difference of the two results is antisymmetric and cancels position
    bias.

    Attributes:
        max_skipped_fraction: The fraction of prompts that `read` may decline, out of at least 100. Above it, judging
            raises `InputError`.
    """

    has_pairwise_cost = True
    cache: JudgmentCache | None = None
    max_skipped_fraction: float = DEFAULT_MAX_SKIPPED_FRACTION

    @abstractmethod
    def read(self, questions: Sequence[Question]) -> Iterator[Mapping[int, float | None]]:
        """Judge each question in the order that it shows.

        Args:
            questions: Distinct questions, each with two different completions.

        Yields:
            Batches of results as they become available. Each maps a question's index to the log-odds that its first
            completion wins, or to None if the judge declines it, as a content filter does. That question's prompt is
            then skipped: it is counted and logged, and all of its log-odds in this call are 0.
        """

    def judge(self, prompts: Sequence[Prompt], responses: Sequence[Sequence[str]]) -> list[Tensor]:
        matrices = []
        pair_log_odds = self.pair_utilities(prompts, [list(combinations(group, 2)) for group in responses])
        for group, log_odds in zip(responses, pair_log_odds, strict=True):
            upper = torch.zeros(len(group), len(group))
            upper[tuple(torch.triu_indices(len(group), len(group), offset=1))] = log_odds
            matrices.append(upper - upper.T)
        return matrices

    def pair_utilities(self, prompts: Sequence[Prompt], pairs: Sequence[Sequence[Pair]]) -> list[Tensor]:
        return [combine_orders(orders) for orders in self.judge_both_orders(prompts, pairs)]

    def judge_both_orders(self, prompts: Sequence[Prompt], pairs: Sequence[Sequence[Pair]]) -> list[Tensor]:
        """Judge each pair in both orders, without combining the results.

        Args:
            prompts: Each is a string or a list of chat messages.
            pairs: For each prompt, its completion pairs `(x, y)`.

        Returns:
            For each prompt, a (pairs, 2) tensor: the log-odds of `x` when it is shown first, and of `y` when it is.
        """
        orders = [[order for pair in group for order in (pair, pair[::-1])] for group in pairs]
        return [log_odds.view(-1, 2) for log_odds in self._read_pairs(prompts, orders)]

    def _judge_ordered_pairs(self, prompts: Sequence[Prompt], pairs: Sequence[Sequence[Pair]]) -> list[Tensor]:
        return [-log_odds for log_odds in self._read_pairs(prompts, pairs)]

    def _read_pairs(self, prompts: Sequence[Prompt], pairs: Sequence[Sequence[Pair]]) -> list[Tensor]:
        """Return the log-odds that the first completion of each pair wins, when it is shown first."""
        prepare_completion = cache(self.prepare_completion)
        questions = [
            Question(prompt, *map(prepare_completion, pair))
            for prompt, group in zip(prompts, pairs, strict=True)
            for pair in group
        ]
        judgments = self._read_with_cache(questions)
        declined = [question.prompt for question, value in zip(questions, judgments, strict=True) if value is None]
        self._skip_counter.record_batch(prompts, declined)
        log_odds = torch.tensor([0.0 if value is None else value for value in judgments], dtype=torch.float32)
        groups = log_odds.split([len(group) for group in pairs])
        declined_keys = set(map(get_prompt_key, declined))
        # Keeping a skipped prompt's other pairs would let the filtered completion tie with all the rest.
        return [
            torch.zeros_like(group) if get_prompt_key(prompt) in declined_keys else group
            for prompt, group in zip(prompts, groups, strict=True)
        ]

    @cached_property
    def _skip_counter(self) -> SkipCounter:
        return SkipCounter(self.max_skipped_fraction)

    def _compute_cache_key(self, question: Question) -> bytes:
        """A question without columns keeps the key that existing caches have."""
        prompt, first, second = question
        columns = get_columns(prompt) and self.column_request.filter_columns(get_columns(prompt))
        return compute_key([as_messages(prompt), first, second, *([columns] if columns else [])])

    def _read_with_cache(self, questions: Sequence[Question]) -> list[float | None]:
        """Deduplicate `questions`, and cache each batch as it arrives so that an error loses no judgment."""
        keys = list(map(self._compute_cache_key, questions))
        distinct = dict(zip(keys, questions, strict=True))
        cached = self.cache.load_judgments(distinct) if self.cache else {}
        self._repeat_warnings([distinct[key] for key in cached], list(cached.values()))
        ties = {key: 0.0 for key, question in distinct.items() if question.first == question.second}
        judgments: dict[bytes, float | None] = {**ties, **cached}
        if missing := [key for key in distinct if key not in judgments]:
            for batch in self.read([distinct[key] for key in missing]):
                results = {missing[index]: log_odds for index, log_odds in batch.items()}
                # A declined question is not cached, since the filter's config may change.
                new_judgments = {key: log_odds for key, log_odds in results.items() if log_odds is not None}
                for key, log_odds in new_judgments.items():
                    if not abs(log_odds) < torch.inf:
                        raise build_output_error(f"the log-odds {log_odds}", distinct[key].prompt)
                if self.cache and new_judgments:
                    self.cache.store_judgments(new_judgments)
                judgments |= results
        return [judgments[key] for key in keys]

    def _repeat_warnings(self, questions: Sequence[Question], log_odds: Sequence[float]) -> None:
        """Log, for cached judgments, the warnings that `read` would have logged."""


def combine_orders(orders: Tensor) -> Tensor:
    """Convert a result of `judge_both_orders` to the log-odds that `y` beats `x`."""
    return (orders[:, 1] - orders[:, 0]) / 2


class LocalPairwiseJudge(PairwiseJudge):
    """A pairwise judge that runs in this process, one batch of questions at a time."""

    _has_truncated = False

    @abstractmethod
    def encode_questions(self, questions: Sequence[Question]) -> list[EncodedText]:
        """Tokenize and truncate `questions`, with a `Truncator` that logs the first truncation."""

    @abstractmethod
    def score_texts(self, texts: Sequence[EncodedText]) -> Tensor:
        """Return, for each encoded question, the log-odds that the first completion wins."""

    def read(self, questions: Sequence[Question]) -> Iterator[dict[int, float]]:
        for start in range(0, len(questions), QUESTIONS_PER_BATCH):
            with torch.no_grad():
                log_odds = self.score_texts(self.encode_questions(questions[start : start + QUESTIONS_PER_BATCH]))
            yield dict(enumerate(log_odds.tolist(), start))

    def _repeat_warnings(self, questions: Sequence[Question], log_odds: Sequence[float]) -> None:
        for start in range(0, len(questions), QUESTIONS_PER_BATCH):
            if self._has_truncated:
                return
            texts = self.encode_questions(questions[start : start + QUESTIONS_PER_BATCH])
            self._has_truncated = any(text.is_truncated for text in texts)
