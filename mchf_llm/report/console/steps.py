"""Format a Markov step's metrics as one line."""

from typing import Any

from mchf_llm.report.console.groups import find_worst_group
from mchf_llm.report.console.rewards import format_step_rewards
from mchf_llm.report.console.text import sanitize_line

METRIC_FORMATS = {
    "win_rate": "win rate {win_rate:.3f} [{win_rate_low:.3f}, {win_rate_high:.3f}]",
    "worst_group_win_rate": "worst group {worst_group_win_rate:.3f} ({worst_group})",
    "kl": "KL {kl:.2f}",
    "ess": "ESS {ess:.1f} of {pool_size}",
    "length": "length {length:.1f} (reference {reference_length:.1f})",
    "cut_off": "truncated {cut_off:.0%}",
    "repetition": "repetition {repetition:.1%}",
    "seminorm": "seminorm {seminorm:.2f}",
    "pool_bias": "pool bias {pool_bias:.2f}",
    "fit_distance": "fit distance {fit_distance:.3f} (from {initial_fit_distance:.3f})",
    "beta": "beta {beta:.3g}",
    "adapter_scale": "adapter scaled by {adapter_scale:.2f}",
    "skipped_prompts": "declined training prompts {skipped_prompts}",
    "skipped_eval_prompts": "declined held-out prompts {skipped_eval_prompts}",
}


def format_step_metrics(metrics: dict[str, Any], pool_size: int) -> str:
    templates = [template for name, template in METRIC_FORMATS.items() if metrics.get(name) is not None]
    worst_group = sanitize_line(find_worst_group(metrics))
    line = " | ".join(["Step {step}", *templates]).format(pool_size=pool_size, worst_group=worst_group, **metrics)
    return " | ".join([line, *format_step_rewards(metrics)])
