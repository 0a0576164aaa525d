"""A local language model as a judge, scored by its next-token probabilities of the labels A and B."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from mchf_llm.data.chat import render_chat
from mchf_llm.data.column_selection import ColumnRequest
from mchf_llm.data.records import Prompt, as_messages, flatten_prompt
from mchf_llm.errors import InputError
from mchf_llm.modeling.architecture import get_auto_class
from mchf_llm.modeling.loading import load_config, load_model
from mchf_llm.modeling.network import Network
from mchf_llm.modeling.scorer import Scorer
from mchf_llm.modeling.sequences import PromptCompletion
from mchf_llm.preference.judges.template import DEFAULT_TEMPLATE, LABELS, MIN_LABEL_PROBABILITY, Template
from mchf_llm.preference.pairwise import LocalPairwiseJudge, Question
from mchf_llm.preference.tokenizer import load_judge_tokenizer
from mchf_llm.preference.truncation import EncodedText, Truncator, get_context_length

logger = logging.getLogger(__name__)

# The cache entry that records a low label probability, so that a cached rerun warns too.
LABEL_PROBABILITY_KEY = b"label_probability"
RLHFLOW_TEMPLATE = "[CONTEXT] {prompt} [RESPONSE A] {response_a} [RESPONSE B] {response_b} \n"


class LanguageModelJudge(LocalPairwiseJudge):
    """The scorer computes a shared prefix (instructions, prompt and first completion) only once."""

    label_formats: tuple[str, ...] = ("{}", " {}")

    def __init__(
        self,
        name: str,
        device: torch.device,
        dtype: torch.dtype,
        *,
        template: str = DEFAULT_TEMPLATE,
        max_length: int | None = None,
    ) -> None:
        self.name, self.template, self.tokenizer = name, Template(template), load_judge_tokenizer(name)
        self._label_token_ids = [self._find_label_token_ids(label) for label in LABELS]
        network = Network(load_model(get_auto_class(load_config(name)), name, dtype).to(device), temperature=1.0)
        self.scorer = Scorer(network)
        max_length = min(filter(None, (max_length, network.context_length)), default=None)
        self.truncator = Truncator(self.tokenizer, get_context_length(network.config, self.tokenizer, max_length))
        self._has_warned = False

    @property
    def networks(self) -> list[torch.nn.Module]:
        return [self.scorer.network.model]

    @property
    def column_request(self) -> ColumnRequest:
        return self.template.column_request

    def _find_label_token_ids(self, label: str) -> list[int]:
        variants = [label_format.format(label) for label_format in self.label_formats]
        encodings = self.tokenizer(variants, add_special_tokens=False)["input_ids"]
        tokens = sorted({ids[0] for ids in encodings if len(ids) == 1 and self.tokenizer.decode(ids).strip() == label})
        if not tokens:
            raise InputError(f"{self.name} has no token for the label {label!r}, so it cannot be a judge")
        return tokens

    def encode_questions(self, questions: Sequence[Question]) -> list[EncodedText]:
        return self.truncator.encode_batch(self._encode_question, questions)

    def score_texts(self, texts: Sequence[EncodedText]) -> Tensor:
        tokens = [token for label in self._label_token_ids for token in label]
        sequences = [PromptCompletion(ids, (token,)) for ids in (tuple(text.ids) for text in texts) for token in tokens]
        scores = self.scorer.score_completions(sequences).view(-1, len(tokens))
        first, second = scores.split([len(label) for label in self._label_token_ids], dim=1)
        if (probability := float(scores.exp().sum(-1).mean())) < MIN_LABEL_PROBABILITY:
            self._warn_about_label_probability(probability)
            if self.cache:
                self.cache.store_judgments({LABEL_PROBABILITY_KEY: probability})
        return first.logsumexp(-1) - second.logsumexp(-1)

    def _repeat_warnings(self, questions: Sequence[Question], log_odds: Sequence[float]) -> None:
        super()._repeat_warnings(questions, log_odds)
        if questions and self.cache:
            for probability in self.cache.load_judgments([LABEL_PROBABILITY_KEY]).values():
                self._warn_about_label_probability(probability)

    def _warn_about_label_probability(self, probability: float) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = "%s starts its reply with A or B with probability %.2g, so it may be unreliable; see `template`."
            logger.warning(message, self.name, probability)

    def _encode_question(self, prompt: Prompt, first: str, second: str) -> EncodedText:
        question = self.template.fill_fields(prompt, first, second)
        if not self.tokenizer.chat_template:
            return EncodedText(self.tokenizer(question + "\nAnswer:", verbose=False)["input_ids"])
        chat = render_chat(self.tokenizer, as_messages(question), add_generation_prompt=True, enable_thinking=False)
        return EncodedText(self.tokenizer(chat, add_special_tokens=False, verbose=False)["input_ids"])


class RLHFlowPairModel(LanguageModelJudge):
    """RLHFlow's pair preference model (Dong et al. 2024): a fixed template, and no BOS token."""

    label_formats = ("{}",)

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype, *, max_length: int | None = None) -> None:
        super().__init__(name, device, dtype, template=RLHFLOW_TEMPLATE, max_length=max_length)

    def _encode_question(self, prompt: Prompt, first: str, second: str) -> EncodedText:
        messages = as_messages(flatten_prompt(prompt))
        turns = [("assistant" if turn["role"] == "assistant" else "user", turn) for turn in messages]
        context = "".join(f"\n<turn> {role}\n {turn['content']}" for role, turn in turns)
        ids = super()._encode_question(f"\n{context}\n", first, second).ids
        return EncodedText(ids[ids[0] == self.tokenizer.bos_token_id :])
