"""Reward functions in TRL's style, which tests also load as FILE.py:FUNCTION."""

from tests.exact import PROMPTS

GOLD = dict(zip(PROMPTS, ["ab", "c"], strict=True))
ROWS = [{"prompt": prompt, "gold": gold} for prompt, gold in GOLD.items()]


def gold_reward(completions, gold, **kwargs):
    return [float(completion.startswith(answer)) for completion, answer in zip(completions, gold, strict=True)]


async def count_tokens(completion_ids, log_metric, log_extra, trainer_state, **kwargs):
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    log_extra("last_id", [ids[-1] for ids in completion_ids])
    return [len(ids) for ids in completion_ids]
