"""General Preference Models (Zhang et al. 2024), scored as in either version of the authors' code."""

import logging
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModel

from mchf_llm.data.chat import render_chat
from mchf_llm.data.records import Message, Prompt, append_completion, as_messages
from mchf_llm.errors import InputError
from mchf_llm.modeling.loading import load_model
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.preference.forward import pool_hidden_states
from mchf_llm.preference.judges.checkpoint_files import read_weight
from mchf_llm.preference.tokenizer import load_judge_tokenizer
from mchf_llm.preference.truncation import EncodedText, Truncator, get_context_length

logger = logging.getLogger(__name__)

VALUE_HEAD, PROMPT_HEAD = "value_head.weight", "prompt_head.weight"
PUBLISHED_PREFIX = "general-preference/GPM-"


class GeneralPreferenceModel(PreferenceModel):
    """Embeds a completion as a vector. U is the signed area between two, in planes weighted by the prompt.

    `normalize` selects unit vectors, as in the published models, or else the authors' later training code. Both
    versions save the same files.
    """

    def __init__(
        self,
        name: str,
        device: torch.device,
        dtype: torch.dtype,
        *,
        tau: float = 0.1,
        normalize: bool | None = None,
        max_length: int = 4096,
    ) -> None:
        value_head, prompt_head = read_weight(name, VALUE_HEAD), read_weight(name, PROMPT_HEAD)
        if value_head is None or len(value_head) % 2:
            raise InputError(f"{name} is not a GPM: it has no {VALUE_HEAD} with an even number of rows")
        if normalize is None and not name.startswith(PUBLISHED_PREFIX):
            logger.warning(
                "The GPM %s does not record how it was trained; assuming `normalize: true`, as for the published "
                "models. Set `normalize: false` in the judge's YAML file if it comes from the authors' current code.",
                name,
            )
        self.value_head, self.tau, self.normalize = value_head.float(), tau, normalize is not False
        self.prompt_head = None if prompt_head is None else prompt_head.float()
        self.tokenizer, self.backbone = load_judge_tokenizer(name), load_model(AutoModel, name, dtype).to(device)
        self.truncator = Truncator(self.tokenizer, get_context_length(self.backbone.config, self.tokenizer, max_length))

    @property
    def networks(self) -> list[torch.nn.Module]:
        return [self.backbone]

    @torch.no_grad()
    def judge(self, prompts: Sequence[Prompt], responses: Sequence[Sequence[str]]) -> list[Tensor]:
        texts = self.truncator.encode_groups(self._encode_completion, prompts, responses)
        hidden = pool_hidden_states(self.backbone, texts).cpu()
        return [self._compute_log_odds(*group.unbind(1)) for group in hidden.split([len(group) for group in responses])]

    def _compute_log_odds(self, prompt_hidden: Tensor, completion_hidden: Tensor) -> Tensor:
        vectors, weights = completion_hidden @ self.value_head.T, self._compute_plane_weights(prompt_hidden)
        if self.normalize:
            vectors = functional.normalize(vectors, dim=-1)
        # Truncation can give completions different prompt weights; the mean keeps U antisymmetric.
        x, y = vectors[:, 0::2], vectors[:, 1::2]
        area = y @ (weights * x).T - x @ (weights * y).T
        return (area - area.T) / (2 * self.tau)

    def _compute_plane_weights(self, prompt_hidden: Tensor) -> Tensor | int:
        if self.prompt_head is None:
            return 1
        logits, (plane_count, hidden_size) = prompt_hidden @ self.prompt_head.T, self.prompt_head.shape
        return logits.softmax(-1) if self.normalize else plane_count * (logits / math.sqrt(hidden_size)).softmax(-1)

    def _encode_completion(self, prompt: Prompt, completion: str) -> EncodedText:
        prompt_length = len(self._encode_messages(as_messages(prompt)))
        ids = self._encode_messages(append_completion(prompt, completion))
        spans = [(prompt_length - 1, prompt_length), (len(ids) - 1, len(ids))]
        return EncodedText([*ids[:-1], self.tokenizer.eos_token_id], spans)

    def _encode_messages(self, messages: list[Message]) -> list[int]:
        """Add a BOS token even if the chat template has one, as in these models' training."""
        chat = render_chat(self.tokenizer, messages, add_generation_prompt=False)
        return list(self.tokenizer(chat, verbose=False)["input_ids"])
