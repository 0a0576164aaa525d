"""The config for training a preference model."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mchf_llm.config import groups
from mchf_llm.config.base import REVISION_HELP, ChatTemplateConfig, OptimizationConfig, declare_option
from mchf_llm.config.best_model import GREATER_IS_BETTER_HELP, resolve_best_model_options
from mchf_llm.config.yaml import parse_yaml_as_text
from mchf_llm.errors import InputError

DEFAULT_LEARNING_RATE = 1e-4
MIN_MAX_LENGTH = 8
MAX_GROUP_COUNT = 64
DEFAULT_ANNOTATOR_COLUMN = "annotator"
MODEL_GROUP = "Preference model"
VALIDATION_METRICS = re.compile(r"loss|worst_group_accuracy|(log_loss|accuracy|calibration_error)(/.+)?")
VOTERS_GROUP = "Voter groups"


def parse_group_weights(value: Any) -> dict[str, float]:
    """Validate a mapping from group names to weights, which a flag gives as JSON or YAML."""
    try:
        mapping = parse_yaml_as_text(value) if isinstance(value, str) else value
        weights = {str(name): float(mapping[name]) for name in mapping} if isinstance(mapping, Mapping) else {}
    except (InputError, TypeError, ValueError):
        weights = {}
    if not weights or not all(0 < weight < math.inf for weight in weights.values()):
        raise InputError(f"group_weights is {value!r:.80}; it must map each group to a number above 0: {{a: 7, b: 3}}")
    return weights


@dataclass
class PreferenceConfig(ChatTemplateConfig, OptimizationConfig):
    """The config of `PreferenceTrainer`. It also accepts the shared optimization, LoRA, logging and Hub options.

    Args:
        cyclic_dim: Dimension of the embedding that represents preference cycles. 0 gives a Bradley-Terry reward model.
        embedding_penalty: Weight of the squared batch mean of the embedding, which keeps it from saturating.
        cross_encoder: Encode both completions in one input. n completions then cost n (n - 1) forward passes.
        max_length: Maximum tokens of prompt and completion together, capped at the backbone's context length.
        validation_fraction: Fraction of the prompts held out for calibration. 0 disables calibration.
        per_device_train_batch_size: Distinct completions per batch. A batch includes all labelled pairs among them.
        learning_rate: Peak learning rate of the backbone. By default 1e-4, or 2e-5 for a continued model.
        warmup_steps: Number of warmup updates, or their fraction of all updates if below 1.
        include_reasoning: Whether the model reads a completion's reasoning, and not only its final answer.
        model_revision: The branch, tag or commit of a backbone on the Hub.
        group_column: The column that names each vote's group. Each group gets a head, and U is their weighted vote.
        group_weights: The population size of each group of `group_column`. By default, its number of training pairs.
        num_groups: Learn this many groups from the annotator ids, instead of reading them from `group_column`.
        annotator_column: The column of annotator ids, which is read only with `num_groups`.
    """

    cyclic_dim: int = declare_option(
        8,
        "Dimension of the embedding that represents preference cycles. 0 gives a Bradley-Terry reward model.",
        group=MODEL_GROUP,
    )
    embedding_penalty: float = declare_option(
        0.03, "Weight of the squared batch mean of the embedding, which keeps it from saturating.", group=MODEL_GROUP
    )
    cross_encoder: bool = declare_option(
        False,
        "Encode both completions in one input. n completions then cost n (n - 1) forward passes.",
        group=MODEL_GROUP,
    )
    max_length: int = declare_option(
        1024,
        "Maximum tokens of prompt and completion together, capped at the backbone's context length.",
        group=MODEL_GROUP,
    )
    validation_fraction: float = declare_option(
        0.1, "Fraction of the prompts held out for calibration. 0 disables calibration.", group=MODEL_GROUP
    )
    per_device_train_batch_size: int = declare_option(
        32, "Distinct completions per batch. A batch includes all labelled pairs among them.", group=groups.OPTIMIZATION
    )
    learning_rate: float | None = declare_option(
        None, "Peak learning rate of the backbone. Default: 1e-4, or 2e-5 for a continued model.", groups.OPTIMIZATION
    )
    warmup_steps: float = declare_option(
        0.1, "Number of warmup updates, or their fraction of all updates if below 1.", group=groups.OPTIMIZATION
    )
    load_best_model_at_end: bool = declare_option(
        False, "Evaluate each epoch on the validation split, and save the best instead of the last.", groups.OUTPUT
    )
    metric_for_best_model: str | None = declare_option(
        "loss", "The validation metric that selects the best epoch, and that early stopping monitors.", groups.OUTPUT
    )
    greater_is_better: bool | None = declare_option(None, GREATER_IS_BETTER_HELP, groups.OUTPUT)
    model_revision: str | None = declare_option(None, REVISION_HELP, group=groups.INPUTS)
    include_reasoning: bool = declare_option(
        False, "Train and judge on a completion's reasoning too, and not only on its final answer.", group=MODEL_GROUP
    )
    group_column: str | None = declare_option(
        None, "Column that names each vote's group. Each group gets a head, and U is their weighted vote.", VOTERS_GROUP
    )
    group_weights: dict[str, float] | None = declare_option(
        None,
        "Population size of each group, as in '{north: 70, south: 30}'. Default: its number of training pairs.",
        VOTERS_GROUP,
    )
    num_groups: int | None = declare_option(
        None, "Learn this many groups from the annotator ids, instead of reading them from group_column.", VOTERS_GROUP
    )
    annotator_column: str = declare_option(
        DEFAULT_ANNOTATOR_COLUMN, "Column of annotator ids, which is read only with num_groups.", VOTERS_GROUP
    )

    @property
    def voter_column(self) -> str | None:
        """The column that identifies each vote's group or annotator, or None for a model without groups."""
        return self.group_column if self.num_groups is None else self.annotator_column

    def _validate_group_options(self) -> None:
        if self.num_groups is not None and self.group_column is not None:
            raise InputError(
                f"group_column={self.group_column!r} gives the groups, and num_groups={self.num_groups} learns them "
                "from annotator_column; set only one"
            )
        if self.num_groups not in (None, *range(2, MAX_GROUP_COUNT + 1)):
            raise InputError(f"num_groups is {self.num_groups}; it must be from 2 to {MAX_GROUP_COUNT}")
        if self.num_groups is None and self.annotator_column != DEFAULT_ANNOTATOR_COLUMN:
            raise InputError(f"annotator_column={self.annotator_column!r} is used to learn groups; set num_groups too")
        if self.voter_column == "":
            raise InputError("group_column or annotator_column is ''; it must name a column")
        if self.voter_column and self.cross_encoder:
            raise InputError("cross_encoder has a single head; remove it, or group_column and num_groups")
        if self.group_weights is not None:
            if self.group_column is None:
                raise InputError(f"group_weights={self.group_weights!r:.80} needs group_column; set that too")
            self.group_weights = parse_group_weights(self.group_weights)

    def validate_options(self) -> None:
        super().validate_options()
        self._validate_group_options()
        resolve_best_model_options(self, VALIDATION_METRICS, "loss, accuracy or calibration_error")
        if not self.embedding_penalty >= 0:
            raise InputError(f"embedding_penalty is {self.embedding_penalty}; it must be 0 or more")
        if self.sharding == "fsdp":
            raise InputError("a preference model is trained on unsharded weights; use DDP or DeepSpeed, not FSDP")
        if self.cyclic_dim < 0 or self.cyclic_dim == 1:
            raise InputError(f"cyclic_dim is {self.cyclic_dim}; it must be 0, or at least 2 to represent a cycle")
        if self.max_length < MIN_MAX_LENGTH:
            raise InputError(f"max_length is {self.max_length}; it must be at least {MIN_MAX_LENGTH}")
        if not 0 <= self.validation_fraction < 1:
            raise InputError(f"validation_fraction is {self.validation_fraction}; it must be at least 0 and below 1")
