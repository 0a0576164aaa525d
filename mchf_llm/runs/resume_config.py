"""The resume config: the values that determine a run's result, and how stored ones compare with current ones."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import MISSING, Field, dataclass, fields, replace
from typing import Any, ClassVar, Protocol

from transformers import TrainingArguments

from mchf_llm.runs.config_history import (
    IMPLIED_VALUES,
    INITIAL_PREFERENCE_DEFAULTS,
    INITIAL_TRAINING_DEFAULTS,
    RENAMED_FIELDS,
    UNCHECKED,
)
from mchf_llm.runs.fingerprints import is_digest
from mchf_llm.utils.atomic_io import encode_json_value
from mchf_llm.utils.distributed import Process

# Fields that affect location, speed, memory or logging, but not the result.
UNCHECKED_FIELD_PATTERN = re.compile(
    r"output_dir|run_name|run_group|project|report_to|disable_tqdm|allow_changes|push_to_hub|use_cpu|local_rank"
    r"|tokens_per_pass|cache_tokens|compile_layers|checkpoint_seconds|save_steps|offload_judge|torch_empty_cache_steps"
    r"|skip_memory_metrics|(activation|gradient)_checkpointing.*"
    r"|(log|logging|hub|vllm|trackio|ddp)_.*|dataloader_(?!drop_last).*"
    # Digests of the weights, the template and the rendered prompts check the effect of these.
    r"|model_revision|base_model|template_date|chat_template_path"
    # These select among a run's stored steps. A preference model checks them as "best_model".
    r"|load_best_model_at_end|metric_for_best_model|greater_is_better"
    # Fields that never had an effect. Some are now rejected, and a run that stored one must resume without it.
    r"|eval_(steps|delay|on_start|accumulation_steps|do_concat_batches|use_gather_object)|per_device_eval_batch_size"
    r"|do_(train|eval|predict)|(bf|fp)16_full_eval|prediction_loss_only|include_(for_metrics|num_input_tokens_seen)"
    r"|batch_eval_metrics|label_names|length_column_name|debug|use_cache"
    r"|save_on_each_node|restore_callback_states_from_checkpoint"
)
TRANSFORMERS_FIELDS = frozenset(spec.name for spec in fields(TrainingArguments))

ResumeConfig = dict[str, Any]


class RunConfig(Process, Protocol):
    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]
    allow_changes: list[str] | None

    def to_record(self) -> dict[str, Any]: ...


def build_resume_config(values: Mapping[str, Any], excluded: Collection[str] = ()) -> ResumeConfig:
    """Return the `values` that must match on resume, in the form that they have after a JSON round trip."""
    checked = {
        name: value
        for name, value in values.items()
        if not (UNCHECKED_FIELD_PATTERN.fullmatch(name) or name in excluded)
    }
    return json.loads(json.dumps(checked, default=encode_json_value))


def get_defaults(args: RunConfig) -> ResumeConfig:
    """Return the current default of each field of `args` that affects the result."""
    defaults = {
        spec.name: spec.default if spec.default_factory is MISSING else spec.default_factory()
        for spec in fields(args)
        if spec.init
    }
    return build_resume_config({name: value for name, value in defaults.items() if value is not MISSING})


@dataclass(frozen=True)
class StoredConfig:
    """A resume config read from disk, with the defaults that applied to it. Both use current field names."""

    values: ResumeConfig
    defaults: ResumeConfig

    @classmethod
    def parse(cls, values: Mapping[str, Any], defaults: Mapping[str, Any] | None) -> "StoredConfig":
        if defaults is None:
            defaults = INITIAL_PREFERENCE_DEFAULTS if "cyclic_dim" in values else INITIAL_TRAINING_DEFAULTS
        return cls(build_resume_config(_rename_fields(values)), _rename_fields(defaults))

    def get_defaulted_values(self) -> ResumeConfig:
        """Return the values that the run took from a default, including those of fields added since."""
        implied = {name: value for name, value in IMPLIED_VALUES.items() if name not in self.values}
        defaulted = {name: value for name, value in self.values.items() if self.defaults.get(name, MISSING) == value}
        return {name: value for name, value in (implied | defaulted).items() if value is not UNCHECKED}

    def find_outdated_defaults(self, args: RunConfig) -> ResumeConfig:
        """Return the stored value of each field that both the run and `args` leave at a default that has changed."""
        current, defaults = build_resume_config(args.to_record()), get_defaults(args)
        return {
            name: value
            for name, value in self.get_defaulted_values().items()
            if name in defaults and current[name] == defaults[name] != value and name not in (args.allow_changes or [])
        }

    def get_value(self, name: str, args: RunConfig) -> Any:
        """Return the value that `name` had in the stored run, or `MISSING` if that is unknown."""
        if name in self.values:
            return self.values[name]
        if name in IMPLIED_VALUES:
            return IMPLIED_VALUES[name]
        if name in TRANSFORMERS_FIELDS:
            # A newer transformers added the field. `replace` normalizes its default as `__post_init__` does.
            default_args = replace(args, **{name: get_defaults(args)[name]})
            return build_resume_config(default_args.to_record())[name]
        return MISSING

    def describe_changes(self, current: ResumeConfig, args: RunConfig) -> dict[str, str]:
        """Return a description of each difference, by field name. `current` may lack digests not yet computed."""
        changes = {}
        for name, value in current.items():
            stored = self.get_value(name, args)
            if stored is MISSING:
                changes[name] = f"that does not record {name}"
            elif stored is not UNCHECKED and stored != value:
                is_opaque = is_digest(value)
                changes[name] = f"with another {name}" if is_opaque else f"whose {name} is {stored!r}, not {value!r}"
        for name, stored in self.values.items():
            implied = IMPLIED_VALUES.get(name, self.defaults.get(name, UNCHECKED))
            if name not in current and implied is not UNCHECKED and stored != implied:
                changes[name] = f"whose {name} is {stored!r}, which {type(args).__name__} cannot set"
        return changes


def _rename_fields(values: Mapping[str, Any]) -> ResumeConfig:
    return {RENAMED_FIELDS.get(name, name): value for name, value in values.items()}
