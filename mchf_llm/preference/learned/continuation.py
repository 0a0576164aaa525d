"""Continued training: the head and the options that a preference model takes from an earlier one."""

import logging
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from mchf_llm.modeling.loading import find_optional_file, wrap_load_errors
from mchf_llm.preference.config import DEFAULT_LEARNING_RATE, PreferenceConfig
from mchf_llm.preference.learned.model import CONFIG_FILE, build_head_error, read_head_files
from mchf_llm.preference.learned.network import GroupedHead, PreferenceHead

logger = logging.getLogger(__name__)

HEAD_OPTIONS = ("cyclic_dim", "cross_encoder")
INHERITED_OPTIONS = (*HEAD_OPTIONS, "max_length", "include_reasoning")
# At the rates for a new head, a few hundred votes overwrite what the earlier model has learned.
LEARNING_RATE_FACTOR = 0.2
# A model at chance level is calibrated to a scale near 0, at which new votes could not change its predictions.
MIN_INITIAL_SCALE = 0.25
# The standard deviation of the prior on log(new scale / earlier scale). A few validation pairs then cannot erase it.
CALIBRATION_PRIOR_STD = 0.5


@dataclass(frozen=True)
class InitialModel:
    """The config and the head weights of the preference model that training continues from."""

    name: str
    config: dict[str, Any]
    weights: dict[str, Tensor]

    @classmethod
    def find_model(cls, name: str, revision: str | None, args: PreferenceConfig) -> Self | None:
        """Return None if `name` is only a backbone, or if `args` needs a head of another shape."""
        with wrap_load_errors("model", name):
            if not find_optional_file(name, CONFIG_FILE, revision):
                return None
        model = cls(name, *read_head_files(name, revision))
        for option in HEAD_OPTIONS:
            if (value := getattr(args, option)) not in (getattr(PreferenceConfig, option), model.config[option]):
                message = "%s=%s, but %s has %s, so only its backbone is used. To continue from its head, remove %s."
                logger.warning(message, option, value, name, model.config[option], option)
                return None
        return model

    @property
    def group_weights(self) -> dict[str, float] | None:
        return self.config["group_weights"]

    def inherit_options(self, args: PreferenceConfig) -> PreferenceConfig:
        """Return `args` with this model's value of each of `INHERITED_OPTIONS` that is at its default."""
        options = {
            option: self.config[option]
            for option in INHERITED_OPTIONS
            if getattr(args, option) == getattr(PreferenceConfig, option) != self.config[option]
        }
        return replace(args, **options) if options else args

    def initialize_head(self, head: PreferenceHead) -> None:
        """A group keeps its head. A new group starts from the largest group's head, or from the only head."""
        weights, earlier_groups = dict(self.weights), self.group_weights or {"": 1.0}
        try:
            if isinstance(head, GroupedHead):
                names, largest = list(earlier_groups), max(earlier_groups, key=earlier_groups.__getitem__)
                indices = torch.tensor([names.index(name if name in names else largest) for name in head.group_weights])
                for key, parameter in head.named_parameters():
                    weights[key] = weights[key].reshape(len(names), -1)[indices].reshape(parameter.shape)
            head.load_state_dict(weights)
        except (KeyError, RuntimeError) as error:
            raise build_head_error(self.name) from error


def resolve_config(args: PreferenceConfig, initial_model: InitialModel | None) -> PreferenceConfig:
    """Return `args` with the defaults that depend on whether training continues from `initial_model`."""
    if args.learning_rate is None:
        args = replace(args, learning_rate=DEFAULT_LEARNING_RATE * (LEARNING_RATE_FACTOR if initial_model else 1))
    return initial_model.inherit_options(args) if initial_model else args
