"""Resolves the name of a model or an adapter to the exact files to load, without loading weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download
from peft import PeftConfig
from transformers import PreTrainedTokenizerBase
from transformers.utils import ADAPTER_CONFIG_NAME, GENERATION_CONFIG_NAME, find_adapter_config_file

from mchf_llm.errors import InputError
from mchf_llm.generation.config import parse_provenance
from mchf_llm.modeling.loading import (
    fingerprint_model,
    get_revision,
    load_config,
    load_tokenizer,
    wrap_load_errors,
)
from mchf_llm.modeling.transformers_internals import find_optional_file
from mchf_llm.policy.chat_template import TemplateOptions
from mchf_llm.runs.directory import RunDirectory, read_versioned_json
from mchf_llm.runs.provenance import Provenance, get_recorded_revisions
from mchf_llm.utils.atomic_io import read_json

REFERENCE_MODEL_DIRECTORY = "starting-model"
PROCESSOR_TEMPLATE_NAME = "chat_template.json"
TOKENIZER_CONFIG_NAME = "tokenizer_config.json"


class Checkpoint(NamedTuple):
    """A model or an adapter. `revision` is its commit on the Hub, and `provenance` is set if mchf-llm trained it.

    An adapter has a `base`, whose `adapter` points back to it, and may belong to a `run`.
    """

    name: str
    revision: str | None = None
    provenance: Provenance | None = None
    run: RunDirectory | None = None
    base: "Checkpoint | None" = None
    adapter: "Checkpoint | None" = None

    @property
    def revisions(self) -> dict[str, str]:
        """The commits of this checkpoint and of its base model, by Hub id."""
        return {part.name: part.revision for part in (self, self.base) if part and part.revision}

    @property
    def has_tokenizer(self) -> bool:
        return bool(self.find_file(TOKENIZER_CONFIG_NAME))

    def compute_fingerprint(self) -> list[Any]:
        """Return a value that changes whenever the weights do."""
        own = [self.name, self.revision] if self.revision else fingerprint_model(self.name)
        return [own, self.base.compute_fingerprint()] if self.base else own

    def find_file(self, filename: str) -> str | None:
        return find_optional_file(self.name, filename, self.revision)

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        """Training may have changed the chat template, so an adapter's or a run's tokenizer precedes its base model's.

        A run's reference model was sampled with the run's tokenizer, and uses it too.
        """
        trained = self.adapter if self.adapter and self.adapter.provenance else self
        candidates = [trained, *([Checkpoint(str(trained.run.path))] if trained.run else [])]
        source = next((part for part in candidates if part.has_tokenizer), self.base or self)
        tokenizer = load_tokenizer(source.name, source.revision)
        # Some multimodal checkpoints store their template for the processor only.
        if not (tokenizer.chat_template or trained.provenance) and (path := source.find_file(PROCESSOR_TEMPLATE_NAME)):
            tokenizer.chat_template = read_json(Path(path)).get("chat_template")
        if (provenance := trained.provenance) and source not in candidates:
            # A step that was copied out of its run has no tokenizer, which would carry these options.
            return TemplateOptions(provenance.chat_template, provenance.chat_template_kwargs).apply_to(tokenizer)
        return tokenizer


def resolve_checkpoint(
    source: str | Path,
    revision: str | None = None,
    base_model: str | Path | None = None,
    recorded_revisions: Mapping[str, str] | None = None,
) -> Checkpoint:
    """`base_model` locates an adapter's base model. `recorded_revisions` has the commits of a job that resumes."""
    name, recorded_revisions = _normalize_name(source), recorded_revisions or {}
    with wrap_load_errors("model", name):
        revision = recorded_revisions.get(name, revision)
        if find_adapter_config_file(name, revision=revision) is None:
            load_config(name, revision=revision)
            checkpoint = Checkpoint(name, get_revision(name, revision=revision))
            return checkpoint._replace(provenance=_read_provenance(checkpoint))
        adapter = Checkpoint(name, get_revision(name, ADAPTER_CONFIG_NAME, revision), run=_find_run(name))
        adapter = adapter._replace(provenance=_read_provenance(adapter))
        base_name, base_revision = _locate_base_model(adapter, base_model)
    base_revision = recorded_revisions.get(base_name, base_revision)
    try:
        load_config(base_name, "base model", base_revision)
    except InputError as error:
        raise InputError(f"{error}. If the base model of {source} has moved, set base_model to its location") from error
    base = Checkpoint(base_name, get_revision(base_name, revision=base_revision), adapter=adapter)
    return adapter._replace(base=base)


def reject_unused_options(checkpoints: list[Checkpoint], revision: str | None, base_model: str | Path | None) -> None:
    """Raise if `revision` or `base_model` applies to none of `checkpoints`."""
    if revision not in (None, "main") and not any(checkpoint.revision for checkpoint in checkpoints):
        raise InputError(f"model_revision is {revision!r}, but the model is not on the Hub; remove model_revision")
    if base_model and not any(checkpoint.base for checkpoint in checkpoints):
        raise InputError(f"base_model is {str(base_model)!r}, but the model is not an adapter; remove base_model")


def _normalize_name(source: str | Path) -> str:
    # An adapter names its base as it was loaded, and a relative path would be valid in one working directory only.
    return str(Path(source).resolve() if Path(source).exists() else source)


def _find_run(name: str) -> RunDirectory | None:
    """Return the run that `name` is, or is a step of."""
    path = Path(name)
    run = RunDirectory(path.parent if path.match("step-[0-9]*") else path)
    return run if path.is_dir() and run.record_path.exists() and run.list_finished_steps() else None


def _read_provenance(checkpoint: Checkpoint) -> Provenance | None:
    if checkpoint.run:
        return Provenance.from_record(read_versioned_json(checkpoint.run.record_path))
    values = read_json(Path(path)) if (path := checkpoint.find_file(GENERATION_CONFIG_NAME)) else None
    return parse_provenance(values) if isinstance(values, dict) else None


def _locate_base_model(adapter: Checkpoint, base_model: str | Path | None) -> tuple[str, str | None]:
    """Return the name and the revision of the adapter's base model."""
    config = PeftConfig.from_pretrained(adapter.name, revision=adapter.revision)
    name = str(config.base_model_name_or_path)
    is_copy = Path(name).name == REFERENCE_MODEL_DIRECTORY
    if is_copy and (copy_directory := _find_reference_copy(adapter)):
        return str(copy_directory), None
    if base_model:
        return _normalize_name(base_model), None
    record = read_versioned_json(adapter.run.record_path) if adapter.run and not is_copy else {}
    if Path(name).is_absolute() and not Path(name).exists():
        # A run that resumed after its base model moved has recorded the new location.
        name = record.get("base_model", name)
    return name, config.revision or get_recorded_revisions(record).get(name)


def _find_reference_copy(adapter: Checkpoint) -> Path | None:
    """Return the copy of the reference model in the adapter's run or repository, which may have moved."""
    if adapter.revision:
        pattern = f"{REFERENCE_MODEL_DIRECTORY}/*"
        parents = [Path(snapshot_download(adapter.name, revision=adapter.revision, allow_patterns=pattern))]
    else:
        parents = [Path(adapter.name), Path(adapter.name).parent]
    return next((path for parent in parents if (path := parent / REFERENCE_MODEL_DIRECTORY).is_dir()), None)
