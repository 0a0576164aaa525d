"""The generation config with which `generate` samples the distribution that was trained."""

from collections.abc import Collection, Mapping
from typing import Any

from transformers import GenerationConfig

from mchf_llm.runs.provenance import PROVENANCE_KEY, Provenance

# `generate` fills what is unset from the base model's config or its own defaults, so each value is explicit.
NO_TRUNCATION = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


def build_generation_config(
    provenance: Provenance, stop_ids: Collection[int], context_length: int | None
) -> GenerationConfig:
    """The length limit is the context: `max_completion_length` would truncate, and so would the default of 20."""
    return GenerationConfig(
        do_sample=True,
        temperature=float(provenance.temperature),
        max_length=context_length,
        eos_token_id=sorted(stop_ids) or None,
        pad_token_id=min(stop_ids, default=None),
        **NO_TRUNCATION,
        **{PROVENANCE_KEY: provenance._asdict()},
    )


def restore_generation_config(record: Mapping[str, Any]) -> GenerationConfig:
    """Rebuild the config from a run's `run.json`."""
    provenance = Provenance.from_record(record)
    return build_generation_config(provenance, record["stop_token_ids"], record.get("context_length"))


def parse_provenance(values: Mapping[str, Any]) -> Provenance | None:
    """Return the provenance in the content of `generation_config.json`, or None if another library wrote the file."""
    stored = values.get(PROVENANCE_KEY)
    if isinstance(stored, dict) and {"temperature", "max_completion_length"} <= stored.keys():
        return Provenance(**{name: stored[name] for name in Provenance._fields if name in stored})
    # Earlier releases stored `max_completion_length` as `max_new_tokens`.
    if NO_TRUNCATION.items() <= values.items() and values.get("temperature") and values.get("max_new_tokens"):
        return Provenance(values["temperature"], values["max_new_tokens"])
    return None
