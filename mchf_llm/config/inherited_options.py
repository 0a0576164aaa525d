"""Which fields of `TrainingArguments` take effect. Setting any other is an error, so that none is ignored."""

import re
from dataclasses import MISSING, Field, fields
from typing import Any

from transformers import TrainingArguments
from transformers.trainer_pt_utils import AcceleratorConfig

from mchf_llm.errors import InputError

# An allowlist, so that a field that a later transformers release adds is rejected until it is supported.
SUPPORTED_FIELDS = re.compile(
    r"output_dir|per_device_train_batch_size|gradient_accumulation_steps|num_train_epochs|max_steps|seed|data_seed"
    r"|learning_rate|lr_scheduler_(type|kwargs)|warmup_steps|optim|optim_args|weight_decay|adam_.*|max_grad_norm"
    r"|bf16|tf32|use_cpu|full_determinism|(activation|gradient)_checkpointing|torch_empty_cache_steps|ddp_.*|local_rank"
    r"|logging_(strategy|steps|first_step)|log_.*|disable_tqdm|report_to|run_name|project|trackio_.*|save_steps"
    r"|push_to_hub|hub_(token|private_repo|model_id)|load_best_model_at_end|metric_for_best_model|greater_is_better"
    # Common in configs copied from TRL, and harmless: training keeps one checkpoint, hides no non-finite loss,
    # batches evaluation by tokens, and holds token ids in memory.
    r"|do_(train|eval)|save_total_limit|logging_nan_inf_filter|dataloader_(?!drop_last).*|remove_unused_columns"
    r"|per_device_eval_batch_size|eval_(steps|accumulation_steps)|bf16_full_eval|gradient_checkpointing_kwargs"
)
# These need the model's modules, a fused backward pass, or separate weights for evaluation.
UNSUPPORTED_OPTIMIZERS = re.compile(r"galore_.*|apollo_.*|(ada)?lomo|schedule_free_.*")
ALTERNATIVES = {
    "deepspeed": "pass a DeepSpeed config to `accelerate launch`",
    "fsdp": "pass an FSDP config to `accelerate launch`",
    "fsdp_config": "pass an FSDP config to `accelerate launch`",
    "fp16": "use bf16",
    "torch_compile": "set compile_layers",
    "resume_from_checkpoint": "remove it: the same command resumes automatically",
    "eval_strategy": "remove it: load_best_model_at_end and early stopping work without it",
    "save_strategy": "set checkpoint_seconds or save_steps",
    "save_only_model": "remove it: checkpoints are deleted when their step finishes",
}
INHERITED_FIELDS = frozenset(spec.name for spec in fields(TrainingArguments))


def reject_unsupported_options(args: TrainingArguments) -> None:
    """Raise `InputError` if `args` sets an inherited field that training would ignore."""
    for spec in fields(args):
        value = getattr(args, spec.name)
        if spec.name in INHERITED_FIELDS and not SUPPORTED_FIELDS.fullmatch(spec.name) and _is_changed(spec, value):
            fix = ALTERNATIVES.get(spec.name, "remove the option")
            raise InputError(f"{spec.name} is not supported (got {getattr(value, 'value', value)!r}); {fix}")
    if UNSUPPORTED_OPTIMIZERS.fullmatch(optimizer_name := getattr(args.optim, "value", args.optim)):
        raise InputError(f"optim={optimizer_name!r} is not supported; choose another, such as 'adamw_torch'")


def _is_changed(spec: Field, value: Any) -> bool:
    """Compare with the default. A copy of a constructed config holds normalized defaults, such as [] for ""."""
    if spec.name == "accelerator_config" and isinstance(value, dict | AcceleratorConfig):
        options, defaults = value if isinstance(value, dict) else value.to_dict(), AcceleratorConfig().to_dict()
        changed_names = {name for name, option in options.items() if option != defaults.get(name, MISSING)}
        return bool(changed_names - {"use_configured_state"})
    return bool(value or spec.default is True) and value != spec.default
