"""Compares the completion that a majority prefers to every other with the one that has the highest reward."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# A smaller majority counts as a tie. Otherwise a learned judge's noise between similar completions would decide.
MIN_MAJORITY = 0.51
MIN_MARGIN = math.log(MIN_MAJORITY / (1 - MIN_MAJORITY))


class Choices(NamedTuple):
    """One value for each prompt. `margin` is the log-odds of the majority's choice over the reward's."""

    majority_index: Tensor
    reward_index: Tensor
    margin: Tensor
    has_majority_choice: Tensor

    @property
    def differs(self) -> Tensor:
        return self.has_majority_choice & (self.margin > MIN_MARGIN)


def find_choices(log_odds: Tensor, rewards: Tensor) -> Choices:
    """The majority's choice is a weak Condorcet winner: of several, the one that beats the reward's choice by most.

    `log_odds` is prompts × K × K, and `rewards` is prompts × K.
    """
    is_unbeaten, reward_index = (log_odds <= MIN_MARGIN).all(-1), rewards.argmax(-1)
    margins = log_odds[torch.arange(len(log_odds)), reward_index]
    margin, majority_index = margins.masked_fill(~is_unbeaten, -torch.inf).max(-1)
    return Choices(majority_index, reward_index, margin, is_unbeaten.any(-1))
