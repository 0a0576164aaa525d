"""Reward models as judges. Their U is a difference of rewards, so it has no cycles."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import find_adapter_config_file

from mchf_llm.data.chat import render_chat
from mchf_llm.data.records import Prompt, append_completion, as_text
from mchf_llm.errors import InputError
from mchf_llm.modeling.loading import find_optional_file, is_decoder, load_model
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.preference.forward import collate_inputs, run_micro_batches
from mchf_llm.preference.judges.reward_adapter import load_reward_adapter, read_base_name
from mchf_llm.preference.learned.encoding import encode_text_pair
from mchf_llm.preference.tokenizer import load_judge_tokenizer
from mchf_llm.preference.truncation import EncodedText, Truncator, get_context_length

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")


class RewardJudge(PreferenceModel):
    """The base class of judges that score each completion with one forward pass of `model`."""

    is_reward = True

    def __init__(self, tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel, max_length: int | None) -> None:
        self.tokenizer, self.model = tokenizer, model
        self.truncator = Truncator(tokenizer, get_context_length(model.config, tokenizer, max_length))

    @property
    def networks(self) -> list[torch.nn.Module]:
        return [self.model]

    @torch.no_grad()
    def judge(self, prompts: Sequence[Prompt], responses: Sequence[Sequence[str]]) -> list[Tensor]:
        rewards = self._compute_rewards(self.truncator.encode_groups(self._encode_completion, prompts, responses))
        return [group - group[:, None] for group in rewards.split([len(group) for group in responses])]

    @abstractmethod
    def _compute_rewards(self, texts: Sequence[EncodedText]) -> Tensor:
        """Return one reward for each text."""

    def _encode_completion(self, prompt: Prompt, completion: str) -> EncodedText:
        tokenizer, text = self.tokenizer, self._render_text(prompt, completion)
        if tokenizer.chat_template:
            return self._tokenize_text(text)
        if not is_decoder(self.model.config):
            return encode_text_pair(tokenizer, prompt, completion)
        # The format of TRL's RewardTrainer for non-conversational data.
        return self._tokenize_text(text + (tokenizer.eos_token or ""), add_special_tokens=True)

    def _render_text(self, prompt: Prompt, completion: str) -> str:
        if self.tokenizer.chat_template:
            return render_chat(self.tokenizer, append_completion(prompt, completion), add_generation_prompt=False)
        return (prompt if isinstance(prompt, str) else as_text(prompt) + "\n\nAssistant: ") + completion

    def _tokenize_text(self, text: str, add_special_tokens: bool = False) -> EncodedText:
        return EncodedText(self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])


class RewardModel(RewardJudge):
    """A sequence classifier. A completion's reward equals the model's logit for the unpadded input.

    For a classifier with several labels, the reward is the log-odds of `label`.
    """

    def __init__(
        self, name: str, device: torch.device, dtype: torch.dtype, *, label: str = "", max_length: int | None = None
    ) -> None:
        tokenizer = load_reward_tokenizer(name)
        if find_adapter_config_file(name):
            model = load_reward_adapter(name, dtype, tokenizer.pad_token_id)
        else:
            model = load_model(AutoModelForSequenceClassification, name, dtype)
        super().__init__(tokenizer, model.to(device), max_length)
        labels = [self.model.config.id2label[index] for index in range(self.model.config.num_labels)]
        if len(labels) > 1 and label not in labels:
            listed_labels = ", ".join(labels[:8])
            raise InputError(
                f"{name} has {len(labels)} labels ({listed_labels}); set `label` to the preferred one in a YAML file"
            )
        self.label = labels.index(label) if len(labels) > 1 else None
        self._text_config = self.model.config.get_text_config()
        self._pad_token_id: int | None = self._text_config.pad_token_id

    def _compute_rewards(self, texts: Sequence[EncodedText]) -> Tensor:
        return run_micro_batches(self._score_micro_batch, texts, self.model.device)

    def _score_micro_batch(self, texts: Sequence[EncodedText]) -> Tensor:
        pad_token_id = self._pad_token_id
        if pad_token_id is None:
            # A decoder locates a row's last token by the pad id, so choose one that ends no row in this batch.
            unused_ids = set(range(len(texts) + 1)) - {text.ids[-1] for text in texts}
            pad_token_id = self._text_config.pad_token_id = min(unused_ids)
        logits = self.model(**collate_inputs(texts, self.model.device, pad_token_id)).logits.float()
        if self.label is None:
            return logits[:, 0]
        others = [index for index in range(logits.shape[1]) if index != self.label]
        is_exclusive = self.model.config.problem_type not in ("multi_label_classification", "regression")
        return logits[:, self.label] - (logits[:, others].logsumexp(-1) if is_exclusive else 0)


def load_reward_tokenizer(name: str) -> PreTrainedTokenizerBase:
    """An adapter that was saved without a tokenizer uses its base model's."""
    uses_base = find_adapter_config_file(name) and not any(find_optional_file(name, file) for file in TOKENIZER_FILES)
    return load_judge_tokenizer(read_base_name(name) if uses_base else name)
