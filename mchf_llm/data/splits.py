"""Train/evaluation splits by prompt, so that no prompt is in both."""

import logging
import random
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from mchf_llm.data.records import Prompt, deduplicate_prompts, get_prompt_key
from mchf_llm.errors import InputError
from mchf_llm.utils.input_version import uses_legacy_inputs

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

MIN_PROMPTS_TO_SPLIT = 20
MAX_HELD_OUT_PROMPTS = 200


def split_by_prompt(
    items: Sequence[Item], get_prompt: Callable[[Item], Prompt], count: int, seed: int
) -> tuple[list[Item], list[Item]]:
    """Return the remaining items, and the items of `count` randomly chosen distinct prompts."""
    keys = [get_prompt_key(get_prompt(item)) for item in items]
    held_out_keys = set(random.Random(seed).sample(list(dict.fromkeys(keys)), count))
    return (
        [item for item, key in zip(items, keys, strict=True) if key not in held_out_keys],
        [item for item, key in zip(items, keys, strict=True) if key in held_out_keys],
    )


def exclude_training_prompts(
    eval_items: Sequence[Item], get_prompt: Callable[[Item], Prompt], training_prompts: Iterable[Prompt]
) -> list[Item]:
    """Return the items of `eval_dataset` whose prompt is not trained on, and log how many were excluded."""
    training_keys = set(map(get_prompt_key, training_prompts))
    held_out = [item for item in eval_items if get_prompt_key(get_prompt(item)) not in training_keys]
    excluded_count = len(eval_items) - len(held_out)
    if excluded_count and uses_legacy_inputs():
        logger.warning(
            "%d records of eval_dataset are trained on too, so the metrics are not held out.", excluded_count
        )
        return list(eval_items)
    if eval_items and not held_out:
        raise InputError(
            "every prompt of eval_dataset is also in train_dataset, so none is held out; omit eval_dataset, or select "
            "disjoint splits such as train[:80%] and train[80%:]"
        )
    if excluded_count:
        message = "Excluded %d of %d records of eval_dataset, because their prompts are also in train_dataset."
        logger.warning(message, excluded_count, len(eval_items))
    return held_out


def split_prompts(
    prompts: list[Prompt], eval_prompts: list[Prompt] | None, count: int | None, seed: int
) -> tuple[list[Prompt], list[Prompt]]:
    """Return the training prompts, and distinct other prompts: those of `eval_prompts`, or else `count` held out."""
    if eval_prompts is not None:
        return prompts, exclude_training_prompts(deduplicate_prompts(eval_prompts), lambda prompt: prompt, prompts)
    total = len(deduplicate_prompts(prompts))
    if count is None:
        count = min(total // 10, MAX_HELD_OUT_PROMPTS) if total >= MIN_PROMPTS_TO_SPLIT else 0
    if count >= total:
        raise InputError(f"num_eval_prompts is {count}, which leaves none of the {total} distinct prompts to train on")
    training, held_out = split_by_prompt(prompts, lambda prompt: prompt, count, seed)
    return training, deduplicate_prompts(held_out)
