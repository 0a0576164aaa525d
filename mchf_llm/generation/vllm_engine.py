"""The interface between `VLLMBackend` and vLLM, which runs as a server or in the training process."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from peft import PeftModel

from mchf_llm.modeling.sequences import Completion, TokenIds

# The values that vLLM accepts for `max_lora_rank`.
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


class ServedModel(NamedTuple):
    """What vLLM must know about the reference model and its adapters."""

    name_or_path: str
    max_lora_rank: int
    has_fused_experts: bool
    revision: str | None = None

    @classmethod
    def from_model(cls, model: PeftModel) -> "ServedModel":
        """PEFT gives the fused gate and up projections of experts twice the rank, in `rank_pattern`."""
        config = model.active_peft_config
        rank = max([config.r, *config.rank_pattern.values()])
        max_lora_rank = next((supported for supported in LORA_RANKS if supported >= rank), rank)
        return cls(str(model.name_or_path), max_lora_rank, bool(config.target_parameters), config.revision)


class SamplingRequest(NamedTuple):
    """`adapter` is a loaded adapter's directory, or None. `parameters` are fields of `vllm.SamplingParams`."""

    adapter: Path | None
    prompt: TokenIds
    parameters: dict[str, Any]


class Choice(NamedTuple):
    """A completion, with the prompt that vLLM reports for it."""

    prompt: TokenIds
    completion: Completion


class VLLMEngine(Protocol):
    adapter: Path | None

    def start_serving(self, model: ServedModel, sequence_length: int) -> None:
        """Prepare to sample sequences of `sequence_length` tokens, or raise `InputError`. Every rank must call it."""

    def replace_adapter(self, directory: Path) -> None:
        """Make `directory` the loaded `adapter`. Its last component is the adapter's name."""

    def sample_choices(self, requests: Sequence[SamplingRequest]) -> list[list[Choice]]:
        """With tensor parallelism every rank must make this call, if necessary with no requests."""

    def release_memory(self) -> None:
        """Free the engine's memory on the training device until the next `sample_choices` call, if it can."""

    def stop_serving(self) -> None:
        """Unload the adapter. `start_serving` may be called again."""
