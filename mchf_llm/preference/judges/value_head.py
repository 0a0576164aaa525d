"""Reward models that apply a linear head to a decoder's last token, in the formats of OpenRLHF and LLaMA-Factory."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)
from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME, find_adapter_config_file

from mchf_llm.data.records import Prompt
from mchf_llm.errors import InputError
from mchf_llm.modeling.loading import find_optional_file, load_config, load_model, load_peft_model
from mchf_llm.preference.forward import pool_hidden_states
from mchf_llm.preference.judges.checkpoint_files import read_weight
from mchf_llm.preference.judges.reward import RewardJudge, load_reward_tokenizer
from mchf_llm.preference.judges.reward_adapter import read_base_name
from mchf_llm.preference.truncation import EncodedText

OPENRLHF_ARCHITECTURES = ("RewardModel", "LLMForSequenceRegression")
LLAMA_FACTORY_FILES = ("value_head.safetensors", "value_head.bin")
LLAMA_FACTORY_KEY = "v_head.summary.weight"


class ValueHeadModel(RewardJudge):
    """A head's bias cancels in a difference of rewards, so only its weight is read."""

    def __init__(
        self, name: str, head: Tensor, device: torch.device, dtype: torch.dtype, max_length: int | None
    ) -> None:
        super().__init__(load_reward_tokenizer(name), _load_backbone(name, dtype).to(device), max_length)
        self.head = head.float().squeeze(0)
        if head.shape != (expected_shape := (1, self.model.config.get_text_config().hidden_size)):
            raise InputError(f"the value head of {name} has shape {tuple(head.shape)}; expected {expected_shape}")

    def _compute_rewards(self, texts: Sequence[EncodedText]) -> Tensor:
        last_tokens = [text._replace(spans=[(len(text.ids) - 1, len(text.ids))]) for text in texts]
        return pool_hidden_states(self.model, last_tokens)[:, 0].cpu() @ self.head


class OpenRLHFRewardModel(ValueHeadModel):
    """The config's `mean` and `std` are not applied: the trained log-odds are differences of raw rewards."""

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype, *, max_length: int | None = None) -> None:
        # Only the final checkpoint of a run records the prefix.
        prefix = getattr(load_config(name), "value_head_prefix", None)
        keys = [f"{prefix}.weight"] if prefix else ["score.weight", "value_head.weight"]
        heads = (read_weight(name, key, (SAFE_WEIGHTS_NAME, WEIGHTS_NAME)) for key in keys)
        if (head := next((head for head in heads if head is not None), None)) is None:
            raise InputError(f"{name} has no {' or '.join(keys)}; set value_head_prefix in its config.json")
        super().__init__(name, head, device, dtype, max_length)

    def _encode_completion(self, prompt: Prompt, completion: str) -> EncodedText:
        """End with the stop token, as OpenRLHF's `RewardDataset` does."""
        text, eos_token = self._render_text(prompt, completion).rstrip("\n"), self.tokenizer.eos_token or ""
        return self._tokenize_text(text if text.endswith(eos_token) else f"{text} {eos_token}")


class LlamaFactoryRewardModel(ValueHeadModel):
    """A language model or a LoRA adapter, with the head in a separate file."""

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype, *, max_length: int | None = None) -> None:
        if (head := read_weight(name, LLAMA_FACTORY_KEY, LLAMA_FACTORY_FILES)) is None:
            raise InputError(f"the value head file of {name} has no {LLAMA_FACTORY_KEY}")
        super().__init__(name, head, device, dtype, max_length)


def has_value_head_file(name: str) -> bool:
    return any(find_optional_file(name, filename) for filename in LLAMA_FACTORY_FILES)


def _load_backbone(name: str, dtype: torch.dtype) -> PreTrainedModel:
    if not find_adapter_config_file(name):
        return load_model(AutoModel, name, dtype)
    # The adapter's keys follow the class that LLaMA-Factory loads.
    base_name = read_base_name(name)
    is_multimodal = type(load_config(base_name)) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    model = load_model(AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM, base_name, dtype)
    return load_peft_model(model, name).merge_and_unload().base_model.eval()
