"""Runs the Markov chain at inference time."""

from transformers import PreTrainedTokenizerBase

from mchf_llm.analysis.chain_sampling import Chain, sample_chains
from mchf_llm.api.loading import ModelSource, load_inference_inputs
from mchf_llm.data.reading import read_prompts
from mchf_llm.data.sources import Source
from mchf_llm.evaluation.config import SampleConfig
from mchf_llm.preference.registry import JudgeSource


def sample(
    model: ModelSource,
    preference_model: JudgeSource,
    prompts: Source,
    args: SampleConfig | None = None,
    processing_class: PreTrainedTokenizerBase | None = None,
) -> list[Chain]:
    """Run the Markov chain on each prompt, without training.

    Args:
        model: The reference model, as an object, a directory or a Hub id.
        preference_model: The judge.
        prompts: A list of prompts, a dataset, or a dataset's path or Hub id.
        args: The sampling config. By default `SampleConfig()`.
        processing_class: The tokenizer. By default that of `model`.

    Returns:
        `args.num_chains` chains for each prompt that is within `args.max_prompt_length`, and that the judge does not
        decline.
    """
    args = args or SampleConfig()
    inputs = load_inference_inputs(model, preference_model, read_prompts(prompts), args, processing_class)
    return list(sample_chains(*inputs, args))
