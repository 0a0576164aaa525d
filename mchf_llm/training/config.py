"""The config of a Markov chain run."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from mchf_llm.chain.jackknife import MIN_JACKKNIFE_SAMPLES
from mchf_llm.config.base import KernelConfig, OptimizationConfig, declare_option
from mchf_llm.config.best_model import GREATER_IS_BETTER_HELP, resolve_best_model_options
from mchf_llm.config.groups import KERNEL, LORA, MEMORY, OPTIMIZATION, SAMPLING
from mchf_llm.config.reward_options import RewardConfig
from mchf_llm.errors import InputError

EVALUATION = "Evaluation"
# The names in a row of metrics.jsonl that evaluation produces. The first need a judge and held-out prompts.
JUDGED_METRICS = re.compile(r".*win_rate.*|judge_score|skipped_eval_prompts|(reference_)?rewards/.+")
EVALUATION_METRICS = re.compile(
    rf"{JUDGED_METRICS.pattern}|(reference_)?(kl|length|cut_off|repetition|diversity)|unfinished_reasoning"
)


@dataclass
class MCHFConfig(KernelConfig, RewardConfig, OptimizationConfig):
    """Configures `MCHFTrainer`, `RLHFTrainer`, `SPPOTrainer` and `RLOOTrainer`. It extends `TrainingArguments`.

    Every field is also a flag of `mchf train`. The optimizer and the learning rate schedule restart in each Markov
    step, while the adapter persists.
    """

    POSITIVE: ClassVar[tuple[str, ...]] = (
        "num_markov_steps", "prompts_per_step", "stop_kl", "num_eval_generations", "tokens_per_pass",
        "max_fit_rounds", "target_kl",
        "vllm_gpu_memory_utilization", "vllm_tensor_parallel_size", "vllm_max_model_length",
    )  # fmt: skip

    num_markov_steps: int = declare_option(3, "Number of Markov steps.", KERNEL)
    kernel_steps: int | str = declare_option(
        "auto",
        "How many times the rule is applied to a pool before distillation, or 'stationary' for the limit. "
        "'auto' is 1, except for NLHF with step_size 'auto', where it is 'stationary'.",
        KERNEL,
    )
    stop_kl: float | None = declare_option(
        None, "Stop after a step whose target is within this KL divergence of the policy.", KERNEL
    )
    target_kl: float | None = declare_option(
        None,
        "End the run at this KL divergence from the reference model, in nats per completion. Each step's beta is "
        "then chosen automatically, and the last adapter is rescaled.",
        KERNEL,
    )
    loss: Literal["listwise", "regression", "resample"] = declare_option(
        "listwise", "The loss that distils a step's target into the adapter.", OPTIMIZATION
    )
    proposal: Literal["mixture", "policy", "reference"] = declare_option(
        "mixture",
        "A step's pool: K new samples of the policy, the reference model's K samples, or both ('mixture'). "
        "DPO and RLOO treat 'mixture' as 'policy'.",
        SAMPLING,
    )
    subsample_pool: bool = declare_option(
        True, "After step 1, train on at most K distinct completions of a mixture pool's 2K.", OPTIMIZATION
    )
    max_fit_rounds: int = declare_option(
        1, "Repeat a step's num_train_epochs up to this many times, while its held-out distance falls.", OPTIMIZATION
    )
    fit_validation_fraction: float = declare_option(
        0.1, "Fraction of the training prompts on which a step's fit is measured and not trained.", OPTIMIZATION
    )
    prompts_per_step: int | None = declare_option(
        None, "Prompts per step; consecutive steps cycle through the dataset. Default: all.", SAMPLING
    )
    comparisons_per_prompt: int | None = declare_option(
        None,
        "Maximum requests to a pairwise judge for one prompt in one step, each for one pair in one order. The other "
        "pairs are imputed. Default: all, which is 240 for a pool of 16.",
        SAMPLING,
    )

    num_eval_prompts: int | None = declare_option(
        None,
        "Prompts to hold out if there is no evaluation dataset. Default: a tenth, at most 200, and none of under 20.",
        EVALUATION,
    )
    num_eval_generations: int = declare_option(
        4, "Completions per held-out prompt, from the policy and from the reference model each.", EVALUATION
    )
    load_best_model_at_end: bool = declare_option(
        False, "Save, export and push the best step instead of the last. Training resumes from the last.", EVALUATION
    )
    metric_for_best_model: str | None = declare_option(
        "win_rate", "The evaluation metric that selects the best step, and that early stopping monitors.", EVALUATION
    )
    greater_is_better: bool | None = declare_option(None, GREATER_IS_BETTER_HELP, EVALUATION)

    learning_rate: float = declare_option(2e-4, "Peak learning rate in each step.", OPTIMIZATION)
    num_train_epochs: float = declare_option(1.0, "Epochs over each step's pool.", OPTIMIZATION)
    per_device_train_batch_size: int = declare_option(
        4, "Prompts per batch and device, each with its K completions.", OPTIMIZATION
    )
    lora_r: int | None = declare_option(16, "Rank of the LoRA adapter.", LORA)
    tokens_per_pass: int | None = declare_option(
        None, "Maximum tokens per micro-batch. Default: 1024 on a CPU, and what fits on a GPU.", MEMORY
    )
    compile_layers: bool | None = declare_option(
        None, "Compile the decoder layers on a GPU. Default: if the run is long enough to repay the time.", MEMORY
    )
    load_in_4bit: bool = declare_option(
        False, "QLoRA: quantize the model with bitsandbytes. The quantized model is then the reference model.", MEMORY
    )
    offload_judge: bool = declare_option(True, "Keep the judge in CPU memory while it is not in use.", MEMORY)
    use_vllm: bool = declare_option(False, "Sample with vLLM.", SAMPLING)
    vllm_mode: Literal["server", "colocate"] = declare_option(
        "server", "Use a vLLM server that serves the reference model, or run vLLM on the training GPUs.", SAMPLING
    )
    vllm_server_base_url: str = declare_option("http://localhost:8000", "URL of the vLLM server.", SAMPLING)
    vllm_gpu_memory_utilization: float = declare_option(
        0.3, "Fraction of each GPU's memory for colocated vLLM's weights and KV cache.", MEMORY
    )
    vllm_tensor_parallel_size: int = declare_option(1, "Processes over which colocated vLLM splits the model.", MEMORY)
    vllm_enable_sleep_mode: bool = declare_option(
        False, "Free colocated vLLM's GPU memory during judging and training. Its weights move to CPU memory.", MEMORY
    )
    vllm_max_model_length: int | None = declare_option(
        None, "Colocated vLLM's context length. Default: the longest prompt plus max_completion_length.", MEMORY
    )
    vllm_model_impl: Literal["auto", "vllm", "transformers"] = declare_option(
        "auto", "The model implementation that colocated vLLM runs.", SAMPLING
    )

    @property
    def colocates_vllm(self) -> bool:
        """Whether vLLM runs in the training processes."""
        return self.use_vllm and self.vllm_mode == "colocate"

    def validate_options(self) -> None:
        super().validate_options()
        if self.vllm_gpu_memory_utilization > 1:
            raise InputError(f"vllm_gpu_memory_utilization is {self.vllm_gpu_memory_utilization}; it must be at most 1")
        if self.load_in_4bit and self.sharding == "fsdp":
            raise InputError("FSDP cannot shard a quantized model; remove load_in_4bit, or launch without FSDP")
        if self.load_in_4bit and self.use_vllm:
            raise InputError("vLLM would not sample from the quantized model; remove load_in_4bit or use_vllm")
        self.kernel_steps = _parse_number(self.kernel_steps, int)
        if self.kernel_steps not in ("auto", "stationary") and (
            not isinstance(self.kernel_steps, int) or self.kernel_steps < 1
        ):
            raise InputError(
                f"kernel_steps is {self.kernel_steps!r}; it must be a positive integer, 'stationary' or 'auto'"
            )
        if self.stop_kl is not None and self.num_generations < MIN_JACKKNIFE_SAMPLES:
            raise InputError(
                f"stop_kl needs num_generations of at least {MIN_JACKKNIFE_SAMPLES} to estimate the sampling noise, "
                f"but num_generations is {self.num_generations}"
            )
        for name in ("stop_kl", "load_best_model_at_end"):
            if self.target_kl is not None and (value := getattr(self, name)):
                raise InputError(
                    f"target_kl={self.target_kl} is reached in the last step, which {name}={value} may skip; "
                    "remove one of them"
                )
        resolve_best_model_options(self, EVALUATION_METRICS, "win_rate, win_rate_low, judge_score or repetition")
        if self.comparisons_per_prompt is not None and self.comparisons_per_prompt < 2 * self.num_generations:
            raise InputError(
                f"comparisons_per_prompt is {self.comparisons_per_prompt}; it must be at least twice "
                f"num_generations={self.num_generations}, so that comparisons can connect all of a pool's completions"
            )
        if not 0 <= self.fit_validation_fraction <= 0.5:
            raise InputError(f"fit_validation_fraction is {self.fit_validation_fraction}; it must be from 0 to 0.5")
        if self.num_eval_prompts is not None and self.num_eval_prompts < 0:
            raise InputError(f"num_eval_prompts is {self.num_eval_prompts}; it must be 0 or more")
        if self.lora_r is None:
            raise InputError("lora_r is None; it must be a positive integer, as each step trains a LoRA adapter")

    def to_dict(self) -> dict[str, Any]:
        """Return the options as they are recorded and logged, without a URL that may contain a credential."""
        options = super().to_dict()
        if {"@", "?"} & set(self.vllm_server_base_url or ""):
            options["vllm_server_base_url"] = "<redacted>"
        return options


@dataclass
class NLHFConfig(MCHFConfig):
    """Configures `NLHFTrainer`: the fields of `MCHFConfig`, and the step size of mirror descent."""

    step_size: float | str = declare_option(
        "auto",
        "NLHF's step size, at most 1. 'auto' is 1 / (1 + L²), where L is the median seminorm of the step's prompts.",
        KERNEL,
    )

    def validate_options(self) -> None:
        super().validate_options()
        self.step_size = _parse_number(self.step_size, float)
        if self.step_size == "auto":
            return
        if isinstance(self.step_size, str) or not 0 < self.step_size <= 1:
            raise InputError(f"step_size is {self.step_size!r}; it must be above 0 and at most 1, or 'auto'")
        if self.kernel_steps == "stationary":
            raise InputError(
                f"step_size has no effect with kernel_steps='stationary'; remove step_size={self.step_size}, "
                "or set kernel_steps to an integer"
            )


def _parse_number(value: Any, number_type: type) -> Any:
    """Convert a numeric string, as the command line passes numbers and keywords alike. Return other values as is."""
    try:
        return number_type(value) if isinstance(value, str) else value
    except ValueError:
        return value
