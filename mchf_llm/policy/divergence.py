"""A low-variance estimate of the policy's KL divergence from the reference model."""

from collections.abc import Sequence

import torch

from mchf_llm.modeling.sequences import PromptCompletion
from mchf_llm.policy.policy import Policy

MAX_LOGIT_ROWS = 128


@torch.no_grad()
def sum_token_kls(policy: Policy, samples: Sequence[PromptCompletion]) -> float:
    """Return the sum of the exact next-token `KL(policy ‖ ref)` over all tokens of the policy's `samples`.

    A sample's sum has the mean of its log-ratio, without the variance of the token choices.
    """
    total = 0.0
    for indices in policy.scorer.split_micro_batches(samples):
        batch = [samples[index] for index in indices]
        hidden = torch.cat(policy.scorer.collect_hidden_states(batch))
        with policy.as_reference():
            reference_hidden = torch.cat(policy.scorer.collect_hidden_states(batch))
        for chunks in zip(hidden.split(MAX_LOGIT_ROWS), reference_hidden.split(MAX_LOGIT_ROWS), strict=True):
            with policy.network.autocast():
                log_policy, log_reference = map(policy.network.head.compute_log_probs, chunks)
            total += float((log_policy.exp() * (log_policy - log_reference)).nansum())
    return total
