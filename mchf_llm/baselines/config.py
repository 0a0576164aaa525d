"""The configs of the baselines."""

import logging
from dataclasses import dataclass, fields
from typing import Literal

from mchf_llm.config.base import declare_option
from mchf_llm.errors import InputError
from mchf_llm.training.config import MCHFConfig, NLHFConfig

logger = logging.getLogger(__name__)

DPO = "DPO"


@dataclass
class DPOConfig(MCHFConfig):
    """Configures `DPOTrainer`: the fields of `MCHFConfig`, and the source and type of the preference labels."""

    dpo_mode: Literal["auto", "offline", "iterated"] = declare_option(
        "auto",
        "Train on the dataset's labelled pairs ('offline') or on the policy's samples ('iterated'). "
        "'auto' is 'offline' if the dataset has pairs.",
        DPO,
    )
    dpo_labels: Literal["soft", "hard"] = declare_option(
        "soft",
        "Label a pair with its win probability ('soft'), or with its more probable winner ('hard'), "
        "which moves the policy further than beta implies.",
        DPO,
    )


@dataclass
class TrainConfig(NLHFConfig, DPOConfig):
    """Configures any trainer: the union of the fields of `MCHFConfig`, `NLHFConfig` and `DPOConfig`."""


def validate_baseline_config(method: str, args: MCHFConfig) -> None:
    """Raise on options that the baseline `method` cannot honor, and warn about those that it ignores."""
    if args.stop_kl is not None:
        raise InputError(
            f"stop_kl is for methods with a target in each step, but method is {method!r}; "
            f"remove stop_kl={args.stop_kl}"
        )
    if (step_size := getattr(args, "step_size", "auto")) != "auto":
        raise InputError(f"step_size is for nlhf, but method is {method!r}; remove step_size={step_size!r}")
    if args.sharding:
        raise InputError(f"method {method!r} needs unsharded weights; launch without {args.sharding}")
    if method == "rloo" and args.use_vllm:
        raise InputError("method 'rloo' samples through TRL after every update; remove use_vllm")
    if method == "rloo" and args.num_train_epochs % 1:
        raise InputError(f"num_train_epochs is {args.num_train_epochs}; it must be an integer for method 'rloo'")
    ignored = ["loss", "kernel_steps", "max_fit_rounds"]
    if method == "rloo" and args.proposal == "reference":
        ignored.append("proposal")
    for field in fields(args):
        if field.name in ignored and getattr(args, field.name) != field.default:
            logger.warning("%s has no effect on %s.", field.name, method)
