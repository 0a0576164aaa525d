"""Determine which of a run's inputs came from the Hub. A relative path such as `acme/tickets` resembles a Hub id."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from mchf_llm.data.sources import TEXT_READERS, get_file_format

HUB_ID_PATTERN = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
LOCAL_FILE_FORMATS = (*TEXT_READERS, ".parquet", ".yaml", ".yml")
BASE_MODEL_KEYS = ("base_model", "backbone")
INPUT_KEYS = (*BASE_MODEL_KEYS, "dataset", "preference_model", "eval_preference_model")


def strip_judge_prefix(name: str) -> str:
    return re.sub(r"^(llm|rlhflow):", "", name)


def list_hub_ids(record: dict[str, Any]) -> list[str]:
    """Return the inputs in `record` that are Hub ids. This is valid only in the run's own working directory."""
    return sorted({name for _, name in _list_candidates(record)})


def resolve_hub_ids(record: dict[str, Any], api: HfApi) -> list[str]:
    """Return the Hub ids among the inputs, from any working directory.

    If the record does not list them, a name counts only if the Hub has a repository of that name.
    """
    if "hub_ids" in record:
        return record["hub_ids"]
    hub_ids = {record["base_model"]} if record.get("base_model_revision") else set()
    for repo_type, name in _list_candidates(record):
        if name not in hub_ids and api.repo_exists(name, repo_type=repo_type):
            hub_ids.add(name)
    return sorted(hub_ids)


def _list_candidates(record: dict[str, Any]) -> set[tuple[str, str]]:
    """Return the repository type and name of each input that has the form of a Hub id, and is not a local path."""
    candidates = set()
    for key in INPUT_KEYS:
        name = strip_judge_prefix(record.get(key) or "")
        # An in-memory dataset or judge is recorded by its class or function name, which has no slash.
        has_id_form = HUB_ID_PATTERN.fullmatch(name) and ("/" in name or key in BASE_MODEL_KEYS)
        if has_id_form and get_file_format(name) not in LOCAL_FILE_FORMATS and not Path(name).exists():
            candidates.add(("dataset" if key == "dataset" else "model", name))
    return candidates
