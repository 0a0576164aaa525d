"""The options of reward functions and penalties."""

import math
from dataclasses import dataclass

from mchf_llm.config.base import BaseConfig, declare_option
from mchf_llm.errors import InputError

GROUP = "Rewards"
REWARD_WEIGHTS_HELP = "One weight for each of reward_funcs. Default: 1 for each."
PENALTY_FIELDS = ("length_penalty", "missing_eos_penalty")


@dataclass(kw_only=True)
class RewardConfig(BaseConfig):
    """The weights of the reward functions, and the penalties that training subtracts from the reward."""

    reward_weights: list[float] | None = declare_option(None, REWARD_WEIGHTS_HELP, GROUP)
    length_penalty: float | None = declare_option(
        None, "Subtracted from a completion's reward for each of its tokens, in the judge's log-odds.", GROUP
    )
    missing_eos_penalty: float | None = declare_option(
        None, "Subtracted from the reward of a truncated completion, in the judge's log-odds.", GROUP
    )

    def validate_options(self) -> None:
        super().validate_options()
        for name in PENALTY_FIELDS:
            if (penalty := getattr(self, name)) is not None and not 0 <= penalty < math.inf:
                raise InputError(f"{name} is {penalty}; it is subtracted from the reward, so it must be 0 or more")
