"""The options that configs share, their validation, and the default device and precision."""

import math
from dataclasses import dataclass, field, fields
from datetime import date
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args, get_origin

import torch
from huggingface_hub import get_token
from huggingface_hub.utils import validate_repo_id
from peft import LoraConfig
from transformers.integrations import get_available_reporting_integrations

from mchf_llm.config import groups
from mchf_llm.config.inherited_options import reject_unsupported_options
from mchf_llm.config.launcher import build_deepspeed_plugin, get_launcher_sharding
from mchf_llm.config.lazy_arguments import LazyTrainingArguments
from mchf_llm.config.template_options import TEMPLATE_KWARGS_HELP, TEMPLATE_PATH_HELP, parse_template_kwargs
from mchf_llm.errors import InputError, summarize_error

BF16_HELP = "Compute in bfloat16. Default: true on a GPU that supports it, false on a CPU."
REVISION_HELP = "The branch, tag or commit of a model on the Hub. Default: main, or the commit of a run that resumes."
# Far above realistic values: they catch a typo before it exhausts the memory.
MAX_VALUES = {
    "num_generations": 1024, "num_eval_generations": 4096, "max_completion_length": 2**17, "max_prompt_length": 2**20,
    "max_length": 2**20, "lora_r": 4096, "cyclic_dim": 4096, "num_markov_steps": 10_000,
}  # fmt: skip


class _OptionMetadata(dict[str, Any]):
    """`HfArgumentParser` passes every item to `add_argument`, which rejects "group", so only `get` returns that key."""

    def __init__(self, description: str, group: str | None) -> None:
        super().__init__(help=description)
        self.group = group

    def get(self, key: str, default: Any = None) -> Any:
        return (self.group or default) if key == "group" else super().get(key, default)


def declare_option(default: Any, description: str, group: str | None = None) -> Any:
    """Return a dataclass field whose `description` appears in `--help`, under the heading `group`."""
    return field(default=default, metadata=_OptionMetadata(description, group))


def check_hub_access(repo_id: str, token: str | None) -> str:
    """Return `repo_id` if it is valid and a Hub token is available."""
    try:
        validate_repo_id(repo_id)
    except ValueError:
        raise InputError(f"{repo_id!r} cannot name a repository; set hub_model_id to NAME or ACCOUNT/NAME") from None
    if not (token or get_token()):
        raise InputError("pushing to the Hub needs a token; run `hf auth login`, or set HF_TOKEN")
    return repo_id


class BaseConfig:
    """Each subclass lists in `POSITIVE` those of its own options that must be above 0."""

    POSITIVE: ClassVar[tuple[str, ...]] = ()

    bf16: bool | None
    use_cpu: bool
    seed: int

    def validate_options(self) -> None:
        """Raise `InputError` for the first invalid option."""
        positive_names = {name for parent in type(self).__mro__ for name in getattr(parent, "POSITIVE", ())}
        for spec in fields(self):  # type: ignore[arg-type]
            name, value = spec.name, getattr(self, spec.name)
            if get_origin(spec.type) is Literal and value not in get_args(spec.type):
                raise InputError(f"{name} is {value!r}; it must be one of {', '.join(get_args(spec.type))}")
            if name in positive_names and value is not None and not 0 < value < math.inf:
                raise InputError(f"{name} is {value!r}; it must be a number above 0")
            if name in MAX_VALUES and value is not None and value > MAX_VALUES[name]:
                raise InputError(f"{name} is {value}; the limit is {MAX_VALUES[name]:,}")
        if not 0 <= self.seed < 2**31:
            raise InputError(f"seed is {self.seed}; it must be from 0 to {2**31 - 1}")

    def resolve_device(self) -> None:
        """Set `use_cpu`, and `bf16` if it is None, from the available hardware."""
        self.use_cpu = self.use_cpu or not torch.accelerator.is_available()
        if self.bf16 is None:
            uses_cuda = not self.use_cpu and torch.cuda.is_available()
            self.bf16 = uses_cuda and torch.cuda.is_bf16_supported(including_emulation=False)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of frozen weights."""
        return torch.bfloat16 if self.bf16 else torch.float32


@dataclass(kw_only=True)
class ChatTemplateConfig(BaseConfig):
    """The options that change the chat template. They are saved with the trained model's tokenizer."""

    chat_template_kwargs: dict[str, Any] | None = declare_option(None, TEMPLATE_KWARGS_HELP, groups.INPUTS)
    chat_template_path: str | None = declare_option(None, TEMPLATE_PATH_HELP, groups.INPUTS)

    def validate_options(self) -> None:
        super().validate_options()
        self.chat_template_kwargs = parse_template_kwargs(self.chat_template_kwargs)
        self.chat_template_path = str(self.chat_template_path) if self.chat_template_path else None


@dataclass
class SamplerConfig(ChatTemplateConfig):
    """The options for sampling completions."""

    POSITIVE: ClassVar[tuple[str, ...]] = ("temperature", "max_completion_length", "max_prompt_length", "cache_tokens")

    if TYPE_CHECKING:
        # Each command declares these with its own defaults.
        temperature: Any = None
        max_completion_length: Any = None

    num_generations: int = declare_option(8, "K, the number of completions sampled for each prompt.", groups.SAMPLING)
    max_prompt_length: int | None = declare_option(
        None, "Prompts with more tokens are skipped. Default: what the context length allows.", groups.SAMPLING
    )
    cache_tokens: int | None = declare_option(
        None, "Capacity of the sampler's KV cache, in tokens. Lower it if sampling runs out of memory.", groups.MEMORY
    )
    model_revision: str | None = declare_option(None, REVISION_HELP, groups.INPUTS)
    base_model: str | None = declare_option(
        None, "The directory or Hub id of an adapter's base model, if it has moved.", groups.INPUTS
    )
    template_date: str | None = declare_option(
        None, "The date that the chat template prints, as YYYY-MM-DD. Default: the run's, or today.", groups.SAMPLING
    )

    def validate_options(self) -> None:
        super().validate_options()
        try:
            self.template_date = self.template_date and date.fromisoformat(str(self.template_date)).isoformat()
        except ValueError:
            raise InputError(f"template_date is {self.template_date!r}; it must be a date such as 2026-12-31") from None
        if self.num_generations < 2:
            raise InputError(f"num_generations is {self.num_generations}; a comparison needs at least 2")


@dataclass
class KernelConfig(SamplerConfig):
    """The options that define the reference distribution and the utility U."""

    POSITIVE: ClassVar[tuple[str, ...]] = ("beta",)

    beta: float = declare_option(
        0.5, "U is divided by beta, so a smaller value moves further from the reference model.", groups.KERNEL
    )
    link: Literal["logit", "linear"] = declare_option(
        "logit", "U is the judge's log-odds (logit), or its probability minus 1/2 (linear).", groups.KERNEL
    )
    temperature: float = declare_option(1.0, "Temperature at which every model is sampled and scored.", groups.SAMPLING)
    max_completion_length: int = declare_option(256, "Tokens after which a completion is truncated.", groups.SAMPLING)


@dataclass
class OptimizationConfig(BaseConfig, LazyTrainingArguments):
    """`transformers.TrainingArguments`, with LoRA and resume options. Unsupported fields raise `InputError`."""

    POSITIVE: ClassVar[tuple[str, ...]] = (
        "learning_rate", "num_train_epochs", "per_device_train_batch_size", "gradient_accumulation_steps", "lora_r",
        "lora_alpha",
    )  # fmt: skip

    bf16: bool | None = declare_option(None, BF16_HELP, groups.MEMORY)
    lora_r: int | None = declare_option(
        None, "Rank of a LoRA adapter to train. Default: train every weight.", groups.LORA
    )
    lora_alpha: int | None = declare_option(None, "LoRA scale. Default: twice lora_r.", groups.LORA)
    lora_target_modules: list[str] | None = declare_option(
        None,
        "Layers to adapt. Default: the text model's linear layers, except the head and expert routers.",
        groups.LORA,
    )
    report_to: list[str] = field(
        default_factory=list, metadata=_OptionMetadata("Loggers that receive metrics, such as wandb.", groups.LOGGING)
    )
    run_group: str | None = declare_option(None, "The run's group in W&B.", groups.LOGGING)
    push_to_hub: bool = declare_option(
        False, "Publish the result, and each step of a run under its own tag.", groups.LOGGING
    )
    hub_model_id: str | None = declare_option(
        None, "The Hub repository. Default: the name of output_dir, under your account.", groups.LOGGING
    )
    hub_private_repo: bool | None = declare_option(True, "Whether the Hub repository is private.", groups.LOGGING)
    hub_include_pools: bool = declare_option(
        False, "Also publish each step's pool, which contains your prompts.", groups.LOGGING
    )
    checkpoint_seconds: float = declare_option(300.0, "Seconds of training between checkpoints.", groups.OUTPUT)
    allow_changes: list[str] | None = declare_option(
        None, "Resume a run although these options have changed.", groups.OUTPUT
    )
    save_strategy: str = "no"
    logging_steps: float = 10
    disable_tqdm: bool | None = False
    remove_unused_columns: bool = False
    # Processes synchronize only once, after all of a step's sampling.
    ddp_timeout: int = 6 * 3600
    ddp_find_unused_parameters: bool | None = False

    def __post_init__(self) -> None:
        self.validate_options()
        self.resolve_device()
        try:
            super().__post_init__()
        except ValueError as error:
            raise InputError(summarize_error(error)) from error
        if missing := [name for name in self.report_to if name not in get_available_reporting_integrations()]:
            raise InputError(f"report_to names {missing[0]!r}, which is unknown or not installed")
        # `bf16` overrides the launcher's config. DeepSpeed must keep the trainable weights in float32.
        self.mixed_precision = "bf16" if self.bf16 and self.sharding != "deepspeed" else "no"

    def validate_options(self) -> None:
        super().validate_options()
        reject_unsupported_options(self)
        if not self.checkpoint_seconds >= 0:
            raise InputError(f"checkpoint_seconds is {self.checkpoint_seconds}; it must be 0 or more")
        if self.max_steps == 0:
            raise InputError("max_steps is 0; it must be above 0, or -1 to train for num_train_epochs")
        if self.sharding == "deepspeed":
            build_deepspeed_plugin()

    @property
    def sharding(self) -> str | None:
        """What `accelerate launch` requests: "deepspeed", "fsdp" or None."""
        return get_launcher_sharding()

    def build_lora_config(self, task_type: str | None = None) -> LoraConfig | None:
        """Build the adapter config that the `lora_*` options describe.

        Args:
            task_type: PEFT's task type, such as "CAUSAL_LM".

        Returns:
            The config, or None if `lora_r` is None.
        """
        if self.lora_r is None:
            return None
        target_modules = self.lora_target_modules or ["all-linear"]
        return LoraConfig(
            task_type=task_type,
            r=self.lora_r,
            lora_alpha=self.lora_alpha or 2 * self.lora_r,
            target_modules="all-linear" if target_modules == ["all-linear"] else target_modules,
        )

    def to_record(self) -> dict[str, Any]:
        """Return the options as they are written to disk, without credentials."""
        record = {name: value for name, value in self.to_dict().items() if name != "hub_token"}
        # Device setup removes this key, and the record must be the same before and after it.
        record["accelerator_config"].pop("use_configured_state", None)
        return record
