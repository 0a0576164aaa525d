"""Render model cards. They contain no local path, server URL or prompt."""

from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined

from mchf_llm.integrations.hub_ids import strip_judge_prefix
from mchf_llm.report.console.text import escape_control_characters
from mchf_llm.report.html import REPORTED_OPTIONS
from mchf_llm.report.provenance import build_caveats, is_eval_judge_changed, list_changed_options
from mchf_llm.report.result_warnings import build_length_baseline_warnings

PREFERENCE_OPTIONS = (
    "cyclic_dim", "cross_encoder", "max_length", "learning_rate", "num_train_epochs", "per_device_train_batch_size",
    "lora_r", "bf16", "seed",
)  # fmt: skip
METHOD_NAMES = {
    "mchf": "Markov Chain from Human Feedback (MCHF)",
    "nlhf": "Nash learning from human feedback (NLHF)",
    "rlhf": "distilling the optimum of RLHF",
    "sppo": "self-play preference optimization (SPPO)",
    "dpo": "direct preference optimization (DPO)",
    "rloo": "REINFORCE leave-one-out (RLOO)",
}
PREFERENCE_METRICS = {
    "eval_pairs": "Evaluation pairs",
    "eval_accuracy": "Accuracy",
    "length_baseline_accuracy": "Accuracy of preferring the longer completion",
    "eval_log_loss": "Log loss",
    "eval_calibration_error": "Calibration error",
    "train_loss": "Mean training loss",
}
STEP_METRICS = {"win_rate": "Win rate", "kl": "KL", "length": "Length", "repetition": "Repetition", "ess": "ESS"}


def _format_code_span(text: str) -> str:
    """Markdown interprets nothing in a code span, except a backtick, a line break and, in a table, a pipe."""
    escaped = escape_control_characters(text).replace("`", r"\x60").replace("|", r"\x7c")
    return f"`{escaped}`"


_TEMPLATES = Environment(
    loader=PackageLoader("mchf_llm.report"), undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
)
_TEMPLATES.filters["code"] = _format_code_span


def render_adapter_card(
    repo_id: str,
    record: dict[str, Any],
    rows: list[dict[str, Any]],
    includes_reference_model: bool,
    has_chat_template: bool,
    trained_prompt_count: int = 0,
    step: int | None = None,
) -> str:
    """Render the card of `step`, by default the last. `trained_prompt_count` counts evaluation prompts in its pools."""
    method = record["method"]
    tags = list(dict.fromkeys(["mchf-llm", "lora", method]))
    options = (*REPORTED_OPTIONS, *(() if method in ("dpo", "rloo") else ("loss", "proposal", "kernel_steps")))
    input_keys = ("base_model", "dataset", "preference_model", "eval_preference_model")
    return _TEMPLATES.get_template("adapter_card.md").render(
        metadata=_render_metadata(record, "base_model", library_name="peft", pipeline_tag="text-generation", tags=tags),
        repo_id=repo_id,
        record=record,
        rows=rows,
        step=step or len(rows),
        columns={key: label for key, label in STEP_METRICS.items() if rows[-1].get(key) is not None},
        config={name: value for name in options if (value := record["settings"].get(name)) is not None}
        | {"lora_r": record["peft_config"]["r"]},
        method=METHOD_NAMES.get(method, f"the rule {_format_code_span(method)}"),
        changed_options=list_changed_options(record),
        is_eval_judge_changed=is_eval_judge_changed(record),
        trained_prompt_count=trained_prompt_count,
        caveats=build_caveats(record, trained_prompt_count, len(rows), lambda judge: _format_input(judge, "name")),
        base_id=_get_hub_id(record, "base_model"),
        includes_reference_model=includes_reference_model,
        has_chat_template=has_chat_template,
        **{key: _format_input(record, key) for key in input_keys},
    )


def render_preference_card(repo_id: str, record: dict[str, Any], metrics: dict[str, Any]) -> str:
    return _TEMPLATES.get_template("preference_card.md").render(
        metadata=_render_metadata(record, "backbone", library_name="mchf-llm", tags=["mchf-llm", "preference-model"]),
        repo_id=repo_id,
        record=record,
        metrics={label: metrics[name] for name, label in PREFERENCE_METRICS.items() if metrics.get(name) is not None},
        warnings=build_length_baseline_warnings(metrics),
        changed_options=list_changed_options(record),
        config={name: record["settings"][name] for name in PREFERENCE_OPTIONS},
        base_model=_format_input(record, "backbone"),
        dataset=record.get("dataset") and _format_input(record, "dataset"),
    )


def _get_hub_id(record: dict[str, Any], key: str) -> str | None:
    """Return the input `key` if `record["hub_ids"]` lists it. Any other name is treated as a local path."""
    name = strip_judge_prefix(record.get(key) or "")
    return name if name in record.get("hub_ids", ()) else None


def _format_input(record: dict[str, Any], key: str) -> str:
    if not (name := record[key]):
        return "none"
    if "://" in name:
        return "a remote service"
    if _get_hub_id(record, key):
        return _format_code_span(name)
    return f"{_format_code_span(Path(name).name or name)} (not on the Hub)"


def _render_metadata(record: dict[str, Any], base_model_key: str, **fields: Any) -> str:
    base_id, dataset_id = _get_hub_id(record, base_model_key), _get_hub_id(record, "dataset")
    return str(ModelCardData(base_model=base_id, datasets=[dataset_id] if dataset_id else None, **fields).to_yaml())
