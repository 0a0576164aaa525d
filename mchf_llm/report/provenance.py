"""What qualifies a run's results: options that changed on resume, and evaluation prompts that were trained on."""

from collections.abc import Callable
from typing import Any

from mchf_llm.evaluation.candidates import count_trained_prompts
from mchf_llm.runs.completions import CompletionSet
from mchf_llm.runs.directory import RunDirectory
from mchf_llm.runs.selection import Criterion

# Formats an entry of `replaced_judges`, from its "name" and "hub_ids".
FormatJudge = Callable[[dict[str, Any]], str]


def list_changed_options(record: dict[str, Any]) -> list[str]:
    """Return the options that `allow_changes` replaced. The record has their latest values."""
    return sorted({name for previous_values in record.get("changed_from", []) for name in previous_values})


def is_eval_judge_changed(record: dict[str, Any]) -> bool:
    """Return whether a win rate may come from another judge than the one in the record."""
    if any(judge["option"] == "eval_preference_model" for judge in record.get("replaced_judges", [])):
        return True
    changed_options = list_changed_options(record)
    uses_training_judge = record["eval_preference_model"] == record["preference_model"]
    return "eval_preference_model" in changed_options or (uses_training_judge and "preference_model" in changed_options)


def count_trained_eval_prompts(run: RunDirectory, record: dict[str, Any], step: int) -> int:
    """Return how many evaluation prompts are in the pools up to `step`, of those that are still on disk."""
    if not (record["prompts"]["held_out"] and run.get_completions_path(0).exists()):
        return 0
    return count_trained_prompts(run, step, CompletionSet.read(run.get_completions_path(0)).prompts)


def describe_judges_by_step(record: dict[str, Any], option: str, step_count: int, format_judge: FormatJudge) -> str:
    """Return which judge had the role `option` in which steps, or "" if the record does not have every change."""
    replaced = [judge for judge in record.get("replaced_judges", []) if judge["option"] == option]
    if len(replaced) < max(1, sum(option in previous_values for previous_values in record["changed_from"])):
        return ""
    latest = {"name": record[option], "hub_ids": record.get("hub_ids", []), "last_step": step_count}
    first_step, spans = 1, []
    for judge in [*replaced, latest]:
        if first_step <= (last_step := min(judge["last_step"], step_count)):
            steps = f"step {last_step}" if first_step == last_step else f"steps {first_step} to {last_step}"
            is_edited = judge is not latest and judge["name"] == latest["name"]
            spans.append(f"{steps}, {'an earlier version of ' * is_edited}{format_judge(judge)}")
        first_step = judge["last_step"] + (not judge.get("is_partial"))
    return f" By step: {'; '.join(spans)}."


def build_caveats(
    record: dict[str, Any],
    trained_prompt_count: int,
    step_count: int,
    format_judge: FormatJudge = lambda judge: judge["name"] or "none",
) -> list[str]:
    """Return the sentences that the HTML report and the model card print next to the metrics."""
    caveats = []
    if "preference_model" in list_changed_options(record):
        judges = describe_judges_by_step(record, "preference_model", step_count, format_judge)
        caveats.append(
            f"The training judge was changed during this run.{judges or ' Earlier steps were trained against another.'}"
        )
    if record["prompts"]["held_out"] and is_eval_judge_changed(record):
        caveats.append(
            "The evaluation judge was changed during this run. Win rates from before the change come from another "
            "judge, and are not comparable with later ones."
            + describe_judges_by_step(record, "eval_preference_model", step_count, format_judge)
        )
    if (criterion := Criterion.from_record(record)) and step_count > 1:
        caveats.append(
            f"The run's result is the step with the {criterion} on the evaluation prompts, so that value is optimistic."
        )
    if trained_prompt_count:
        caveats.append(
            f"{trained_prompt_count:,} of the {record['prompts']['held_out']:,} evaluation prompts were also trained "
            "on, so the win rate is not held out."
        )
    return caveats
