"""The tokens that end a completion."""

from pathlib import Path

from transformers import GenerationConfig, PreTrainedTokenizerBase
from transformers.utils import GENERATION_CONFIG_NAME

from mchf_llm.data.chat_markers import find_end_of_turn_id
from mchf_llm.policy.checkpoint import Checkpoint
from mchf_llm.utils.atomic_io import read_json
from mchf_llm.utils.input_version import uses_legacy_inputs


def get_stop_ids(generation_config: GenerationConfig, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """Return the EOS tokens of the tokenizer and of the checkpoint, and the chat template's end-of-turn token."""
    end_of_turn_id = None if uses_legacy_inputs() else find_end_of_turn_id(tokenizer)
    return _collect_ids(tokenizer.eos_token_id, generation_config.eos_token_id, end_of_turn_id)


def merge_adapter_stop_ids(generation_config: GenerationConfig, checkpoint: Checkpoint) -> None:
    """Add the EOS tokens of an adapter's generation config, which PEFT ignores, to that of its base model."""
    path = checkpoint.base and not uses_legacy_inputs() and checkpoint.find_file(GENERATION_CONFIG_NAME)
    if path and isinstance(values := read_json(Path(path)), dict):
        stop_ids = _collect_ids(generation_config.eos_token_id)
        if added_ids := _collect_ids(values.get("eos_token_id")) - stop_ids:
            generation_config.eos_token_id = sorted(stop_ids | added_ids)


def _collect_ids(*values: int | list[int] | None) -> set[int]:
    return {token for value in values for token in (value if isinstance(value, list) else [value]) if token is not None}
