"""The mean of each reward function over a model's evaluation completions."""

from collections.abc import Sequence

import torch

from mchf_llm.evaluation.judging import PROMPTS_PER_CALL
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.preference.rewards.judge import RewardedJudge
from mchf_llm.runs.completions import CompletionSet
from mchf_llm.utils.distributed import Process, all_gather_objects, iterate_rank_shards


def compute_mean_rewards(
    judge: PreferenceModel, completion_sets: Sequence[CompletionSet], args: Process, prefix: str = ""
) -> dict[str, float | None]:
    """Return `{prefix}rewards/NAME/mean` for each reward function of `judge`, over the completions that it scores."""
    if not isinstance(judge, RewardedJudge):
        return {}
    rows = []
    for completions in completion_sets:
        # These are the shards of `judge_pairs`, so each rank finds its scores in the judge's cache.
        for shard in iterate_rank_shards(args, "Averaging rewards", len(completions.prompts), PROMPTS_PER_CALL):
            texts = [[completion.text for completion in completions.groups[index]] for index in shard]
            rows += torch.cat(judge.score_groups(completions.prompts[shard.start : shard.stop], texts)).tolist()
    means = torch.tensor(all_gather_objects(args, rows), dtype=torch.float64).nanmean(0)
    return {
        f"{prefix}rewards/{name}/mean": None if mean.isnan() else float(mean)
        for name, mean in zip(judge.scorer.names, means, strict=True)
    }
