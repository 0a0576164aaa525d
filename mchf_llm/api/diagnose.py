"""Measures, before training, how far a judge's preferences are from a reward."""

import random
from typing import Any

from transformers import PreTrainedTokenizerBase

from mchf_llm.analysis.diagnosis import compute_diagnosis, sample_and_judge
from mchf_llm.api.loading import ModelSource, load_inference_inputs
from mchf_llm.data.reading import read_prompts
from mchf_llm.data.records import deduplicate_prompts
from mchf_llm.data.sources import Source
from mchf_llm.evaluation.config import DiagnoseConfig
from mchf_llm.preference.registry import JudgeSource


def diagnose(
    model: ModelSource,
    preference_model: JudgeSource,
    prompts: Source,
    args: DiagnoseConfig | None = None,
    processing_class: PreTrainedTokenizerBase | None = None,
) -> dict[str, Any]:
    """Measure how far a judge's preferences over a model's completions are from a reward.

    Prompts that the judge declines are excluded.

    Args:
        model: The reference model, as an object, a directory or a Hub id.
        preference_model: The judge.
        prompts: A list of prompts, a dataset, or a dataset's path or Hub id. `args.num_prompts` of them are sampled.
        args: The diagnosis config. By default `DiagnoseConfig()`.
        processing_class: The tokenizer. By default that of `model`.

    Returns:
        The object that `mchf diagnose --json` prints.
    """
    args = args or DiagnoseConfig()
    unique_prompts = deduplicate_prompts(read_prompts(prompts))
    policy, judge, encoded = load_inference_inputs(model, preference_model, unique_prompts, args, processing_class)
    selected = random.Random(args.seed).sample(encoded, min(args.num_prompts, len(encoded)))
    return compute_diagnosis(sample_and_judge(policy, judge, selected, args), args)
