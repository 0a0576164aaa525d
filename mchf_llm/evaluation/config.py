"""The configs of the commands that do not train. These commands run in one process."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from mchf_llm.config.base import BF16_HELP, BaseConfig, KernelConfig, SamplerConfig, declare_option
from mchf_llm.config.groups import KERNEL, MEMORY, SAMPLING
from mchf_llm.config.reward_options import REWARD_WEIGHTS_HELP
from mchf_llm.errors import InputError

EVALUATION = "Evaluation"


@dataclass
class MachineConfig(BaseConfig):
    """The seed, precision and device of a command that does not train.

    Args:
        seed: The random seed.
        bf16: Whether to compute in bfloat16. By default, true on a GPU that supports it.
        use_cpu: Whether to use the CPU even if a GPU is available.
        disable_tqdm: Whether to hide progress bars.
    """

    process_index: ClassVar[int] = 0
    world_size: ClassVar[int] = 1

    seed: int = declare_option(42, "Random seed.", group=SAMPLING)
    bf16: bool | None = declare_option(None, BF16_HELP, group=MEMORY)
    use_cpu: bool = declare_option(False, "Use the CPU even if a GPU is available.", group=MEMORY)
    disable_tqdm: bool = declare_option(False, "Hide progress bars.")

    def __post_init__(self) -> None:
        self.validate_options()
        self.resolve_device()

    @property
    def device(self) -> torch.device:
        return (not self.use_cpu and torch.accelerator.current_accelerator()) or torch.device("cpu")


@dataclass
class InferenceConfig(MachineConfig, KernelConfig):
    """The options that `SampleConfig` and `DiagnoseConfig` share."""


@dataclass
class SampleConfig(InferenceConfig):
    """The config of `sample`. It also has the fields of `MachineConfig` and those of the kernel, such as `beta`.

    Args:
        num_generations: Candidates sampled per step. Every step selects among those of all steps.
        num_markov_steps: The number of steps of the chain.
        num_chains: The number of chains per prompt.
        start: The initial completion. By default it is sampled from the model.
    """

    POSITIVE: ClassVar[tuple[str, ...]] = ("num_markov_steps", "num_chains")

    num_generations: int = declare_option(
        16, "Candidates sampled per step. Every step selects among those of all steps.", group=SAMPLING
    )
    num_markov_steps: int = declare_option(3, "Number of steps of the chain.", group=KERNEL)
    num_chains: int = declare_option(1, "Number of chains per prompt.", group=KERNEL)
    start: str | None = declare_option(None, "Initial completion. Default: sampled from the model.", group=KERNEL)


@dataclass
class DiagnoseConfig(InferenceConfig):
    """The config of `diagnose`. It also has the fields of `MachineConfig` and those of the kernel, such as `beta`.

    Args:
        num_generations: The number of completions per prompt, at least 3.
        num_prompts: The number of prompts to sample from the dataset.
    """

    POSITIVE: ClassVar[tuple[str, ...]] = ("num_prompts",)

    num_generations: int = declare_option(
        32, "Completions per prompt, which approximate the model's distribution.", group=SAMPLING
    )
    num_prompts: int = declare_option(32, "Number of prompts to sample from the dataset.", group=SAMPLING)

    def validate_options(self) -> None:
        super().validate_options()
        if self.num_generations < 3:
            raise InputError(f"num_generations is {self.num_generations}; a cycle needs at least 3")


@dataclass
class EvaluateConfig(MachineConfig, SamplerConfig):
    """The config of `evaluate`. It also has the fields of `MachineConfig` and the shared model and sampling options.

    Args:
        output_dir: The directory for the results. By default only completions are saved, in `runs/generations`.
        all_steps: Whether to evaluate every step of a run, instead of its last.
        best_of: The sizes N of best-of-N baselines from the reference model.
        alpaca_eval: Whether to export each model's first completion of each prompt in AlpacaEval's format.
        num_generations: The number of completions per prompt and model.
        temperature: The sampling temperature. By default that of the runs, or else 1.
        max_completion_length: The token limit of a completion. By default that of the runs, or else 256.
        reward_weights: One weight for each of `reward_funcs`. By default each is 1.
    """

    output_dir: str | None = declare_option(
        None, "Directory for the results. Default: save only the completions, in runs/generations.", group=EVALUATION
    )
    all_steps: bool = declare_option(False, "Evaluate every step of a run, instead of its last.", group=EVALUATION)
    best_of: list[int] | None = declare_option(
        None, "Also evaluate best-of-N sampling from the reference model.", group=EVALUATION
    )
    alpaca_eval: bool = declare_option(
        False, "Export each model's first completion of each prompt in AlpacaEval's format.", group=EVALUATION
    )
    num_generations: int = declare_option(4, "Completions per prompt and model.", group=SAMPLING)
    temperature: float | None = declare_option(
        None, "Sampling temperature. Default: that of the runs, or else 1.", group=SAMPLING
    )
    max_completion_length: int | None = declare_option(
        None, "Token limit of a completion. Default: that of the runs, or else 256.", group=SAMPLING
    )
    reward_weights: list[float] | None = declare_option(None, REWARD_WEIGHTS_HELP, group=EVALUATION)

    def validate_options(self) -> None:
        super().validate_options()
        if min(self.best_of or [2]) < 2:
            raise InputError(f"best_of is {self.best_of}; each size must be at least 2")
        if self.alpaca_eval and not self.output_dir:
            raise InputError("alpaca_eval needs an output_dir to export to")
