"""What an adapter was trained with. It is stored in `generation_config.json`, which travels with the weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple

PROVENANCE_KEY = "mchf_llm"


class Provenance(NamedTuple):
    """The fields are JSON keys. `base_model_digest` covers the base model's weights, rounded to `digest_dtype`."""

    temperature: float
    max_completion_length: int
    template_date: str | None = None
    base_model_digest: str | None = None
    digest_dtype: str = "bfloat16"
    chat_template_kwargs: dict[str, Any] | None = None
    # The content of `chat_template_path`.
    chat_template: str | dict[str, str] | None = None

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Provenance":
        """Extract it from the content of `run.json`."""
        config = record["settings"]
        provenance = cls(
            config["temperature"],
            config["max_completion_length"],
            record.get("template_date"),
            chat_template_kwargs=config.get("chat_template_kwargs"),
            chat_template=record.get("chat_template"),
        )
        if "base_model_digest" in record:
            return provenance._replace(base_model_digest=record["base_model_digest"])
        # Earlier releases have only the resume digest, which is of the base model unless the run stores a copy.
        if "plan" not in record or record.get("starting_adapter") or config.get("load_in_4bit"):
            return provenance
        return provenance._replace(
            base_model_digest=record["plan"]["model_name_or_path"],
            digest_dtype="bfloat16" if config["bf16"] else "float32",
        )


def get_recorded_revisions(record: Mapping[str, Any], model_revision: str | None = None) -> dict[str, str]:
    """Return the commit of each Hub model that the job with this record loaded, by Hub id.

    A `model_revision` other than the job's own overrides them.
    """
    if model_revision not in (None, record.get("settings", record).get("model_revision")):
        return {}
    if "revisions" in record:
        return record["revisions"]
    keys = ("base_model", "starting_adapter", "backbone")
    return {record[key]: record[f"{key}_revision"] for key in keys if record.get(f"{key}_revision")}
