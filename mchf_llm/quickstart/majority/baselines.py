"""The baselines of the majority task."""

from pathlib import Path
from typing import Any, NamedTuple

from mchf_llm.baselines.config import DPOConfig
from mchf_llm.training.config import MCHFConfig

# These define the reference model, the objective, the evaluation and the hardware, which all methods share.
SHARED_FIELDS = (
    "model_revision", "base_model", "template_date", "temperature", "max_completion_length", "beta", "link",
    "num_eval_generations", "seed", "bf16", "use_cpu", "disable_tqdm",
)  # fmt: skip


class Baseline(NamedTuple):
    """`method` is a key of `TRAINERS`. By default a baseline runs one step, so that its optimizer never restarts."""

    label: str
    method: str
    options: dict[str, Any]

    def build_config(self, args: MCHFConfig, output_directory: Path) -> DPOConfig:
        shared = {name: getattr(args, name) for name in SHARED_FIELDS}
        options: dict[str, Any] = {"num_markov_steps": 1} | shared | self.options
        return DPOConfig(str(output_directory), **options)


# Each DPO variant makes 12 updates, on 8 pairs each.
OFFLINE_DPO_OPTIONS = {"dpo_mode": "offline", "learning_rate": 6e-4, "max_steps": 12, "per_device_train_batch_size": 8}
ITERATED_DPO_OPTIONS = {
    "dpo_mode": "iterated", "learning_rate": 6e-4, "num_markov_steps": 3, "prompts_per_step": 8,
    "per_device_train_batch_size": 2,
}  # fmt: skip
BASELINES = {
    "rloo": Baseline("RLOO", "rloo", {"prompts_per_step": 16, "per_device_train_batch_size": 1}),
    "dpo": Baseline("DPO", "dpo", OFFLINE_DPO_OPTIONS),
    "hard_dpo": Baseline("DPO on majority labels", "dpo", OFFLINE_DPO_OPTIONS | {"dpo_labels": "hard"}),
    "iterated_dpo": Baseline("Iterated DPO", "dpo", ITERATED_DPO_OPTIONS),
}
DEFAULT_BASELINES = ("rloo", "dpo")
