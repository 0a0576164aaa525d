"""How the config fields have changed since the first release, so that stored runs keep resuming.

Changing a default needs no entry here. Adding, renaming or removing a field that affects results needs one line.
"""

from types import MappingProxyType
from typing import Any

# An `IMPLIED_VALUES` entry for a value that older runs give no way to check, such as a new digest.
UNCHECKED: Any = object()

# The value in effect where a config lacks the field: in runs stored before it was added, after its removal, or in a
# config class that does not declare it.
IMPLIED_VALUES: dict[str, Any] = {
    "annotator_column": "annotator",
    "best_model": None,
    "chat_template": None,
    "chat_template_kwargs": None,
    "comparisons_per_prompt": None,
    "dpo_labels": "soft",
    "dpo_mode": "auto",
    "embedding_penalty": 0.0,
    "fit_validation_fraction": 0.0,
    "group_column": None,
    "group_weights": None,
    "include_reasoning": False,
    "judge_columns": UNCHECKED,
    "length_penalty": None,
    "max_fit_rounds": 1,
    "missing_eos_penalty": None,
    "num_groups": None,
    "reward_weights": None,
    "step_size": "auto",
    "subsample_pool": True,
    "target_kl": None,
}

# Stored name -> current name.
RENAMED_FIELDS: dict[str, str] = {}

# The defaults of release 0.1.0, whose records have no "defaults" key. Never edit them.
_INITIAL_OPTIMIZATION_DEFAULTS = {
    "adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-8, "bf16": None, "data_seed": None,
    "gradient_accumulation_steps": 1, "lora_alpha": None, "lora_target_modules": None, "lr_scheduler_kwargs": None,
    "lr_scheduler_type": "linear", "max_grad_norm": 1.0, "max_steps": -1, "optim": "adamw_torch_fused",
    "optim_args": None, "seed": 42, "weight_decay": 0.0,
}  # fmt: skip
INITIAL_TRAINING_DEFAULTS = MappingProxyType({
    **_INITIAL_OPTIMIZATION_DEFAULTS,
    "beta": 0.5, "dpo_labels": "soft", "dpo_mode": "auto", "kernel_steps": "auto", "learning_rate": 2e-4,
    "link": "logit", "load_in_4bit": False, "lora_r": 16, "loss": "listwise", "max_completion_length": 256,
    "max_prompt_length": None, "num_eval_generations": 4, "num_eval_prompts": None, "num_generations": 8,
    "num_markov_steps": 3, "num_train_epochs": 1.0, "per_device_train_batch_size": 4, "prompts_per_step": None,
    "proposal": "policy", "step_size": "auto", "stop_kl": None, "temperature": 1.0, "use_vllm": False,
    "warmup_steps": 0,
})  # fmt: skip
INITIAL_PREFERENCE_DEFAULTS = MappingProxyType({
    **_INITIAL_OPTIMIZATION_DEFAULTS,
    "cross_encoder": False, "cyclic_dim": 8, "learning_rate": 1e-4, "lora_r": None, "max_length": 1024,
    "num_train_epochs": 3.0, "per_device_train_batch_size": 32, "validation_fraction": 0.1, "warmup_steps": 0.1,
})  # fmt: skip
