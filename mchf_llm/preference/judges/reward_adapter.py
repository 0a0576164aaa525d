"""Loads a LoRA adapter that was trained on a sequence classifier, of a decoder or an encoder."""

import re

import torch
from peft import PeftConfig
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from mchf_llm.errors import InputError
from mchf_llm.modeling.loading import load_config, load_peft_model, read_adapter_shapes, wrap_load_errors

OUTPUT_LAYER = re.compile(r"(score|classifier|(classifier|classification_head)\.out_proj)\.weight")


def read_base_name(adapter_name: str) -> str:
    with wrap_load_errors("reward adapter", adapter_name):
        if not (base_name := PeftConfig.from_pretrained(adapter_name).base_model_name_or_path):
            raise InputError(
                f"the adapter {adapter_name} has no base_model_name_or_path; set it in adapter_config.json"
            )
    return base_name


def load_reward_adapter(name: str, dtype: torch.dtype, pad_token_id: int | None) -> PreTrainedModel:
    """Return the merged classifier. Each of its weights comes from the base model or from the adapter."""
    shapes = {key.removeprefix("base_model.model."): shape for key, shape in read_adapter_shapes(name).items()}
    label_count = next((shape[0] for key, shape in shapes.items() if OUTPUT_LAYER.fullmatch(key)), None)
    if label_count is None:
        raise InputError(
            f"the adapter {name} is not a reward model: it has no `score` or `classifier` weights and no value head "
            "file; a reward adapter must be trained with task_type='SEQ_CLS', which OpenRLHF's LoRA mode does not set"
        )
    base_name = read_base_name(name)
    # An adapter stores no label names, so those of the base model are kept if their number matches.
    labels = {} if load_config(base_name).num_labels == label_count else {"num_labels": label_count}
    with wrap_load_errors("model", base_name):
        model, report = AutoModelForSequenceClassification.from_pretrained(
            base_name,
            dtype=dtype,
            output_loading_info=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            **labels,
        )
    if missing := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])} - shapes.keys()):
        raise InputError(
            f"neither the adapter {name} nor its base model {base_name} has the weight {missing[0]}; "
            "retrain the adapter with that module in modules_to_save"
        )
    # The trainer set this on the base model, and an adapter does not store it.
    model.config.get_text_config().pad_token_id = pad_token_id
    return load_peft_model(model, name).merge_and_unload().eval()
