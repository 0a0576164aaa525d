"""The grid of a comparison. All other fields are the same in every run."""

import math
from dataclasses import dataclass, field
from typing import Any

from mchf_llm.api.method_trainers import TRAINERS
from mchf_llm.config.base import declare_option
from mchf_llm.errors import InputError

GROUP = "Comparison"
# These change neither the reference model nor the number of completions.
PER_METHOD_FIELDS = (
    "learning_rate", "num_train_epochs", "per_device_train_batch_size", "gradient_accumulation_steps",
    "lr_scheduler_type", "warmup_steps", "max_grad_norm", "loss", "kernel_steps", "step_size", "dpo_labels",
    "max_fit_rounds", "subsample_pool",
)  # fmt: skip


def _declare_list_option(default: list[Any], description: str) -> Any:
    return field(default_factory=lambda: list(default), metadata=declare_option(None, description, GROUP).metadata)


@dataclass
class CompareConfig:
    """The grid that `compare` runs.

    Args:
        methods: The methods to train.
        seeds: Each method is trained once per seed.
        betas: Each method is trained once per beta. Empty means the training config's `beta`.
        learning_rates: Each method uses the one with the best validation win rate. Empty means `learning_rate`.
        num_validation_prompts: The number of training prompts held out to select the learning rate.
        best_of: The sizes N of best-of-N baselines from the reference model.
        target_win_rate: The win rate at which each method's time and KL are reported.
        method_settings: Overrides of the training config, by method.
    """

    methods: list[str] = _declare_list_option(list(TRAINERS), "The methods to train.")
    seeds: list[int] = _declare_list_option([1, 2, 3], "Each method is trained once per seed.")
    betas: list[float] = _declare_list_option([], "Each method is trained once per beta. Default: beta.")
    learning_rates: list[float] = _declare_list_option(
        [], "Each method uses the one with the best validation win rate."
    )
    num_validation_prompts: int | None = declare_option(
        None, "Training prompts held out to select the learning rate. Default: 10 percent.", GROUP
    )
    best_of: list[int] = _declare_list_option(
        [4], "Also evaluate best-of-N sampling from the reference model. 1 disables it."
    )
    target_win_rate: float = declare_option(
        0.6, "Report the time and the KL at which each method reaches this win rate.", GROUP
    )
    method_settings: dict[str, dict[str, Any]] | None = declare_option(
        None, "Overrides by method, as in {mchf: {loss: resample}}.", GROUP
    )

    def __post_init__(self) -> None:
        for name in ("methods", "seeds", "betas", "learning_rates", "best_of"):
            values = getattr(self, name)
            if len(set(values)) < len(values):
                raise InputError(f"{name} lists a value twice: {values}")
            if name not in ("methods", "seeds") and not all(0 < value < math.inf for value in values):
                raise InputError(f"{name} is {values}; each must be a number above 0")
        if not (self.methods and self.seeds):
            raise InputError(f"methods is {self.methods} and seeds is {self.seeds}; neither may be empty")
        if not 0.5 < self.target_win_rate < 1:
            raise InputError(f"target_win_rate is {self.target_win_rate}; it must be between 0.5 and 1")
        overrides = self.method_settings or {}
        if not (isinstance(overrides, dict) and all(isinstance(options, dict) for options in overrides.values())):
            raise InputError("method_settings must map methods to options, as in {mchf: {loss: resample}}")
        if unknown := [method for method in (*self.methods, *overrides) if method not in TRAINERS]:
            raise InputError(f"{unknown[0]!r} is no method; choose from {', '.join(TRAINERS)}")
        if shared := [name for options in overrides.values() for name in options if name not in PER_METHOD_FIELDS]:
            raise InputError(
                f"{shared[0]} must be the same for all methods; only {', '.join(PER_METHOD_FIELDS)} may differ"
            )

    def get_method_options(self, method: str) -> dict[str, Any]:
        return (self.method_settings or {}).get(method, {})
