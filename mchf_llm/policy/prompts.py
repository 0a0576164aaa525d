"""Tokenized prompts that fit in a policy's context."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from mchf_llm.data.chat import encode_prompts
from mchf_llm.data.records import Prompt
from mchf_llm.errors import InputError
from mchf_llm.modeling.sequences import TokenIds
from mchf_llm.policy.policy import Policy

logger = logging.getLogger(__name__)


class EncodedPrompt(NamedTuple):
    """`source` is the prompt as the dataset holds it, which is what a judge receives."""

    source: Prompt
    ids: TokenIds


def encode_and_filter_prompts(
    policy: Policy, prompts: Sequence[Prompt], max_length: int | None, split_name: str
) -> list[EncodedPrompt]:
    """Skip and count the prompts that are too long. Truncating one would change its meaning."""
    if not prompts:
        return []
    context, completion = policy.network.context_length, policy.max_completion_length
    limit, cause = max_length, "max_prompt_length"
    if context is not None and (limit is None or context - completion < limit):
        limit, cause = context - completion, f"the model's context of {context} less max_completion_length {completion}"
    encoded = map(EncodedPrompt, prompts, encode_prompts(policy.tokenizer, prompts))
    accepted = [prompt for prompt in encoded if limit is None or len(prompt.ids) <= limit]
    if not accepted:
        raise InputError(f"every {split_name} prompt is over {limit} tokens, which is {cause}")
    if skipped_count := len(prompts) - len(accepted):
        logger.warning(
            "Skipped %d of %d %s prompts: over %d tokens (%s).", skipped_count, len(prompts), split_name, limit, cause
        )
    return accepted
