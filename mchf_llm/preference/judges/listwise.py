"""A language model behind an OpenAI-compatible URL that ranks a prompt's completions in a few shuffled requests."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mchf_llm.data.column_selection import ColumnRequest
from mchf_llm.data.records import Prompt, get_prompt_key
from mchf_llm.errors import InputError
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.preference.cache import JudgmentCache
from mchf_llm.preference.judges.rankings import (
    RANKING_PARSER_VERSION,
    UNRANKED,
    compute_ranking_log_odds,
    parse_ranks,
    shuffle_into_lists,
)
from mchf_llm.preference.judges.served_model import Request, ServedModel
from mchf_llm.preference.judges.server import JudgeClient
from mchf_llm.preference.judges.template import DEFAULT_LISTWISE_TEMPLATE, ListwiseTemplate
from mchf_llm.preference.skipping import DEFAULT_MAX_SKIPPED_FRACTION, SkipCounter
from mchf_llm.preference.subset import derive_group_seed
from mchf_llm.runs.fingerprints import compute_key

logger = logging.getLogger(__name__)

UNUSABLE_REPLY = "a reply without a ranking such as [2] > [1] of more than half of the completions"
# The default `max_tokens` per listed completion. A label and its separator take about 4.
TOKENS_PER_LABEL = 16


class ListQuestion(NamedTuple):
    prompt: Prompt
    completions: Sequence[str]


class ListwiseJudge(PreferenceModel):
    """Each of `num_rankings` rankings is one vote on every pair. The other options are those of `RemoteJudge`."""

    cache: JudgmentCache | None = None

    def __init__(
        self,
        url: str,
        *,
        num_rankings: int = 4,
        max_list_size: int = 16,
        model: str = "",
        template: str = DEFAULT_LISTWISE_TEMPLATE,
        request: dict | None = None,
        concurrency: int = 8,
        timeout: float = 120.0,
        tries: int = 7,
        api_key_env: str | None = None,
        max_skipped_fraction: float = DEFAULT_MAX_SKIPPED_FRACTION,
    ) -> None:
        if num_rankings % 2:
            raise InputError(f"the judge's num_rankings is {num_rankings}; it must be even, as each order is reversed")
        if max_list_size < 2:
            raise InputError(f"the judge's max_list_size is {max_list_size}; it must be at least 2")
        self.num_rankings, self.max_list_size, self.concurrency = num_rankings, max_list_size, concurrency
        self.template = ListwiseTemplate(template)
        self.client = JudgeClient(url, api_key_env, timeout, concurrency, tries)
        default_fields = {"temperature": 0, "max_tokens": TOKENS_PER_LABEL * max_list_size}
        self.model = ServedModel(self.client, url, model, default_fields, request or {}, UNUSABLE_REPLY)
        self.identity = ["listwise", *self.model.identity, RANKING_PARSER_VERSION]
        self._skip_counter, self._has_warned = SkipCounter(max_skipped_fraction), False

    @property
    def column_request(self) -> ColumnRequest:
        return self.template.column_request

    def win_probability(self, log_odds: Tensor) -> Tensor:
        """The majority of the rankings decides a pair."""
        return (log_odds.sign() + 1) / 2

    def build_lists(self, completion_count: int, seed: int = 0) -> list[list[int]]:
        """Return the completion indices that each request shows."""
        return shuffle_into_lists(completion_count, self.num_rankings, self.max_list_size, seed)

    def judge(self, prompts: Sequence[Prompt], responses: Sequence[Sequence[str]]) -> list[Tensor]:
        lists = list(map(self._shuffle_group, prompts, responses))
        questions = [
            ListQuestion(prompt, [group[index] for index in indices])
            for prompt, group, group_lists in zip(prompts, responses, lists, strict=True)
            for indices in group_lists
        ]
        rankings = self._rank_with_cache(questions)
        declined = [question.prompt for question, ranks in zip(questions, rankings, strict=True) if not ranks]
        self._skip_counter.record_batch(prompts, declined)
        self._warn_about_omissions(rankings)
        declined_keys, remaining, matrices = set(map(get_prompt_key, declined)), iter(rankings), []
        for prompt, group, group_lists in zip(prompts, responses, lists, strict=True):
            ranks = [next(remaining) for _ in group_lists]
            matrices.append(
                torch.zeros(len(group), len(group))
                if get_prompt_key(prompt) in declined_keys
                else compute_ranking_log_odds(len(group), group_lists, ranks, self.num_rankings)
            )
        return matrices

    def _shuffle_group(self, prompt: Prompt, completions: Sequence[str]) -> list[list[int]]:
        order = sorted(range(len(completions)), key=completions.__getitem__)
        seed = derive_group_seed(prompt, completions)
        return [[order[index] for index in indices] for indices in self.build_lists(len(order), seed)]

    def _build_request(self, question: ListQuestion) -> Request[list[int]]:
        parse_reply = partial(parse_ranks, list_size=len(question.completions))
        return Request(question.prompt, self.template.fill_list(*question), parse_reply)

    def _rank_with_cache(self, questions: Sequence[ListQuestion]) -> list[Sequence[float]]:
        """Return each question's ranks, or none if it is declined. Each reply is cached as it arrives."""
        keys = [compute_key(self.template.fill_list(*question)) for question in questions]
        distinct = dict(zip(keys, questions, strict=True))
        rankings = self._load_rankings(distinct)
        missing = [key for key in distinct if key not in rankings]
        replies = self.model.send_requests([distinct[key] for key in missing], self._build_request, self.concurrency)
        for index, ranks in replies:
            rankings[missing[index]] = ranks or []
            if self.cache and ranks:
                self.cache.store_judgments(dict(zip(_derive_rank_keys(missing[index], len(ranks)), ranks, strict=True)))
        return [rankings[key] for key in keys]

    def _load_rankings(self, questions: Mapping[bytes, ListQuestion]) -> dict[bytes, Sequence[float]]:
        if not self.cache:
            return {}
        rank_keys = {key: _derive_rank_keys(key, len(question.completions)) for key, question in questions.items()}
        ranks = self.cache.load_judgments(rank_key for keys in rank_keys.values() for rank_key in keys)
        return {key: [ranks[name] for name in keys] for key, keys in rank_keys.items() if ranks.keys() >= set(keys)}

    def _warn_about_omissions(self, rankings: Sequence[Sequence[float]]) -> None:
        if not self._has_warned and (count := sum(UNRANKED in ranks for ranks in rankings)):
            self._has_warned = True
            logger.warning(
                "%d of %d rankings from %s omit a completion, and give no vote on its pairs. If that is frequent, "
                "lower max_list_size (now %d).",
                *(count, len(rankings), self.client.description, self.max_list_size),
            )


def _derive_rank_keys(key: bytes, list_size: int) -> list[bytes]:
    """The cache stores one number for each key."""
    return [key + position.to_bytes(4) for position in range(list_size)]
