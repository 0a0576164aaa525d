"""PairRM (Jiang et al. 2023), in the format of llm-blender/PairRM-hf."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn
from transformers import DebertaV2Config, DebertaV2Model, DebertaV2PreTrainedModel

from mchf_llm.data.records import Prompt, as_text
from mchf_llm.errors import InputError
from mchf_llm.modeling.loading import load_model, load_tokenizer
from mchf_llm.preference.forward import pool_hidden_states
from mchf_llm.preference.pairwise import LocalPairwiseJudge, Question
from mchf_llm.preference.truncation import EncodedText, Truncator

MARKERS = {"source_prefix_id": "<|source|>", "cand1_prefix_id": "<|candidate1|>", "cand2_prefix_id": "<|candidate2|>"}


class PairRMWeights(DebertaV2PreTrainedModel):
    """The checkpoint's layers under their stored names. `nn.Identity` replaces its dropout layers."""

    def __init__(self, config: DebertaV2Config) -> None:
        super().__init__(config)
        hidden_size = config.hidden_size
        self.pretrained_model = DebertaV2Model(config)
        self.head_layer = nn.Sequential(
            nn.Identity(),
            nn.Linear(2 * hidden_size, hidden_size),
            nn.Tanh(),
            nn.Identity(),
            nn.Linear(hidden_size, config.n_tasks),
        )
        self.post_init()


class PairRM(LocalPairwiseJudge):
    """The head scores each candidate's marker with the source's. Relative positions impose no length limit."""

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype, *, max_length: int = 2048) -> None:
        self.tokenizer, self.model = load_tokenizer(name), load_model(PairRMWeights, name, dtype).to(device)
        self.model.head_layer.float()
        self.truncator = Truncator(self.tokenizer, max_length)
        self._marker_ids = [getattr(self.model.config, field) for field in MARKERS]
        if self._marker_ids != self.tokenizer.convert_tokens_to_ids(list(MARKERS.values())):
            raise InputError(f"the tokenizer of {name} does not map PairRM's markers to the ids in its config")

    @property
    def networks(self) -> list[torch.nn.Module]:
        return [self.model]

    def encode_questions(self, questions: Sequence[Question]) -> list[EncodedText]:
        return self.truncator.encode_batch(self._encode_question, questions)

    def score_texts(self, texts: Sequence[EncodedText]) -> Tensor:
        hidden = pool_hidden_states(self.model.pretrained_model, texts)
        scores = self.model.head_layer(torch.cat([hidden[:, [0, 0]], hidden[:, 1:]], dim=-1)).mean(-1)
        return scores[:, 0] - scores[:, 1]

    def _encode_question(self, prompt: Prompt, first: str, second: str) -> EncodedText:
        texts = [marker + text for marker, text in zip(MARKERS.values(), (as_text(prompt), first, second), strict=True)]
        parts = self.tokenizer(texts, verbose=False)["input_ids"]
        starts = accumulate(map(len, parts), initial=0)
        positions = [
            start + part.index(marker) for start, part, marker in zip(starts, parts, self._marker_ids, strict=False)
        ]
        return EncodedText(
            [token for part in parts for token in part], [(position, position + 1) for position in positions]
        )
