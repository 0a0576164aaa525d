"""Validation of `metric_for_best_model`, and the default of `greater_is_better`."""

import re

from transformers import TrainingArguments

from mchf_llm.errors import InputError

GREATER_IS_BETTER_HELP = "Whether a higher metric_for_best_model is better. Default: false for a loss, error or cost."
LOWER_IS_BETTER = re.compile(r".*(loss|error)|kl|cut_off|repetition")


def resolve_best_model_options(args: TrainingArguments, metric_pattern: re.Pattern[str], examples: str) -> None:
    """Raise unless `metric_pattern` matches the metric. transformers would maximize every metric but a loss."""
    args.metric_for_best_model = args.metric_for_best_model or type(args).metric_for_best_model
    metric = str(args.metric_for_best_model).removeprefix("eval_")
    if not metric_pattern.fullmatch(metric):
        raise InputError(
            f"metric_for_best_model is {args.metric_for_best_model!r}; it must be an evaluation metric, such as "
            + examples
        )
    if args.greater_is_better is None:
        args.greater_is_better = not LOWER_IS_BETTER.fullmatch(metric)
