"""Sampling from a model with no adapter. Completions differ in length, so times are per token."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from mchf_llm.data.chat import encode_prompts
from mchf_llm.policy.policy import Policy

from benchmarks.cases import Case, load_inputs
from benchmarks.timing import measure_seconds

TOKENS = 1000
PAGE_SIZE = 32


def _time_sampler(case: Case, sample_lengths: Callable[[int], list[int]]) -> list[dict[str, float]]:
    """Return the seconds per `TOKENS` tokens. `sample_lengths` takes a seed and returns each completion's length."""
    samples = []
    for seed in range(case.repeats):
        torch.manual_seed(seed)
        seconds, lengths = measure_seconds(lambda: sample_lengths(seed))  # noqa: B023
        assert len(lengths) == case.prompts * case.generations, "some completions are missing"
        samples.append({"seconds": seconds * TOKENS / sum(lengths), "mean_length": sum(lengths) / len(lengths)})
    return samples


def _load_transformers_inputs(case: Case) -> tuple[Any, Any, list[list[int]], GenerationConfig]:
    model, tokenizer, prompts = load_inputs(case)
    rows = [list(ids) for ids in encode_prompts(tokenizer, prompts) for _ in range(case.generations)]
    stop_options = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.eos_token_id}
    return (
        model,
        tokenizer,
        rows,
        GenerationConfig(do_sample=True, top_k=0, max_new_tokens=case.new_tokens, **stop_options),
    )


def time_mchf(case: Case) -> list[dict[str, float]]:
    model, tokenizer, prompts = load_inputs(case)
    policy = Policy(model, tokenizer, temperature=1.0, max_completion_length=case.new_tokens)
    ids = encode_prompts(tokenizer, prompts)

    def sample_lengths(seed: int) -> list[int]:
        groups = policy.generate(ids, case.generations, range(seed * len(ids), (seed + 1) * len(ids)))
        return [len(completion.ids) for group in groups for completion in group]

    return _time_sampler(case, sample_lengths)


def time_generate(case: Case) -> list[dict[str, float]]:
    model, tokenizer, rows, config = _load_transformers_inputs(case)
    inputs = tokenizer.pad({"input_ids": rows}, padding_side="left", return_tensors="pt").to(model.device)

    def sample_lengths(seed: int) -> list[int]:
        completions = model.generate(**inputs, generation_config=config)[:, inputs["input_ids"].shape[1] :]
        return ((completions != config.eos_token_id).sum(1) + 1).clamp(max=case.new_tokens).tolist()

    return _time_sampler(case, sample_lengths)


def time_generate_batch(case: Case) -> list[dict[str, float]]:
    model, _, rows, config = _load_transformers_inputs(case)
    blocks = sum((len(row) + case.new_tokens) // PAGE_SIZE + 2 for row in rows)
    batching = ContinuousBatchingConfig(page_size=PAGE_SIZE, num_blocks=2 * blocks, max_batch_tokens=512)

    def sample_lengths(seed: int) -> list[int]:
        outputs = model.generate_batch(rows, config, continuous_batching_config=batching, progress_bar=False)
        return [len(output.generated_tokens) for output in outputs.values()]

    return _time_sampler(case, sample_lengths)
