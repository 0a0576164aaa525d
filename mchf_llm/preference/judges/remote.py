"""A language model behind an OpenAI-compatible URL, as a pairwise judge."""

import logging
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from mchf_llm.data.column_selection import ColumnRequest
from mchf_llm.preference.judges.replies import PARSER_VERSION, VOTE_LOG_ODDS, parse_log_odds
from mchf_llm.preference.judges.served_model import Request, ServedModel
from mchf_llm.preference.judges.server import JudgeClient
from mchf_llm.preference.judges.template import DEFAULT_TEMPLATE, Template
from mchf_llm.preference.pairwise import PairwiseJudge, Question
from mchf_llm.preference.skipping import DEFAULT_MAX_SKIPPED_FRACTION

logger = logging.getLogger(__name__)

DEFAULT_FIELDS = {"temperature": 0, "max_tokens": 16, "logprobs": True, "top_logprobs": 20}
UNUSABLE_REPLY = "a reply that names neither A nor B"


class RemoteJudge(PairwiseJudge):
    """The model name may follow the URL as `#MODEL`. `request` adds fields to each request; None removes a field."""

    def __init__(
        self,
        url: str,
        *,
        model: str = "",
        template: str = DEFAULT_TEMPLATE,
        request: dict | None = None,
        concurrency: int = 8,
        timeout: float = 120.0,
        tries: int = 7,
        api_key_env: str | None = None,
        max_skipped_fraction: float = DEFAULT_MAX_SKIPPED_FRACTION,
    ) -> None:
        self.template, self.concurrency = Template(template), concurrency
        self.max_skipped_fraction, self._has_warned = max_skipped_fraction, False
        self.client = JudgeClient(url, api_key_env, timeout, concurrency, tries)
        self.model = ServedModel(self.client, url, model, DEFAULT_FIELDS, request or {}, UNUSABLE_REPLY)
        self._expects_logprobs = "logprobs" in self.model.fields.configured
        self.identity = [*self.model.identity, template, PARSER_VERSION]

    @property
    def column_request(self) -> ColumnRequest:
        return self.template.column_request

    def win_probability(self, log_odds: Tensor) -> Tensor:
        """Two votes that agree count as a win or a loss."""
        # Utilities are float32, so a float64 copy of a vote does not equal the float64 constant.
        is_unanimous = log_odds.abs().float() == VOTE_LOG_ODDS
        return torch.where(is_unanimous, (log_odds.sign() + 1) / 2, log_odds.sigmoid())

    def read(self, questions: Sequence[Question]) -> Iterator[Mapping[int, float | None]]:
        for index, log_odds in self.model.send_requests(questions, self._build_request, self.concurrency):
            self._warn_about_vote(log_odds)
            yield {index: log_odds}

    def _repeat_warnings(self, questions: Sequence[Question], log_odds: Sequence[float]) -> None:
        for value in log_odds:
            self._warn_about_vote(value)

    def _warn_about_vote(self, log_odds: float | None) -> None:
        if self._expects_logprobs and not self._has_warned and log_odds in (VOTE_LOG_ODDS, -VOTE_LOG_ODDS):
            self._has_warned = True
            logger.warning(
                "A reply from %s has no log-probabilities for its label. Such replies count as votes, with log-odds of "
                "+/-log 5. To use votes without this warning, set `request: {logprobs: null}`.",
                self.client.description,
            )

    def _build_request(self, question: Question) -> Request[float]:
        return Request(question.prompt, self.template.fill_fields(*question), parse_log_odds)
