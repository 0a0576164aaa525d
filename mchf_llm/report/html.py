"""Write `report.html`, a self-contained page with no scripts and no network requests."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from mchf_llm.data.records import as_messages, flatten_prompt
from mchf_llm.errors import InputError
from mchf_llm.report.console.evaluation import build_result_notes, build_result_tables, format_results_as_markdown
from mchf_llm.report.console.groups import build_group_table
from mchf_llm.report.console.rewards import get_mean_rewards
from mchf_llm.report.pool_examples import build_pool_examples
from mchf_llm.report.provenance import (
    build_caveats,
    count_trained_eval_prompts,
    is_eval_judge_changed,
    list_changed_options,
)
from mchf_llm.report.result_warnings import build_length_baseline_warnings, build_win_rate_warnings
from mchf_llm.report.step_warnings import build_step_warnings
from mchf_llm.runs.completions import CompletionSet
from mchf_llm.runs.directory import COMPARISON_FILE, EVALUATION_FILE, RunDirectory, read_versioned_json
from mchf_llm.runs.selection import find_best_step
from mchf_llm.utils.atomic_io import write_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_EXAMPLES = 12
MAX_GROUP_TABLE_STEPS = 5
PLOTTED_METRICS = {
    "win_rate": ("Win rate", "against the reference model, with a 95% confidence interval"),
    "worst_group_win_rate": ("Worst group", "the lowest win rate of any voter group"),
    "judge_score": ("Judge score", "the evaluation judge's mean log-odds against the reference model"),
    "loss": ("Training loss", "one line per step; each step has its own pool, so their levels are not comparable"),
    "kl": ("KL", "from the reference model, in nats per completion"),
    "length": ("Length", "in tokens; the dotted line is the reference model"),
    "repetition": ("Repetition", "the fraction of repeated n-grams in a completion"),
    "ess": ("Effective sample size", "near 1, one completion has all the weight"),
    "fit_distance": ("Fit distance", "from the step's target on held-out pool rows, as a squared Hellinger distance"),
    "beta": ("Beta", "as adapted to target_kl"),
    "seminorm": ("Seminorm", "the component of U that no reward explains"),
}
REFERENCE_VALUES = {"win_rate": 0.5, "worst_group_win_rate": 0.5, "judge_score": 0.0, "kl": 0.0}
REPORTED_OPTIONS = (
    "beta", "link", "num_generations", "temperature", "max_completion_length", "num_markov_steps", "prompts_per_step",
    "learning_rate", "num_train_epochs", "per_device_train_batch_size", "bf16", "seed", "target_kl",
    "chat_template_kwargs",
)  # fmt: skip

_TEMPLATES = Environment(
    loader=PackageLoader("mchf_llm.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_TEMPLATES.filters["as_messages"] = as_messages
_TEMPLATES.filters["flatten_prompt"] = flatten_prompt


def write_report(folder: str | Path) -> Path:
    """Write `report.html` for a run, an evaluation or a comparison. A comparison also gets `table.md` and PNG plots.

    Args:
        folder: The output directory of the run, evaluation or comparison. A run may be unfinished.

    Returns:
        The path of `report.html`.

    Raises:
        InputError: If the directory contains no results.
    """
    directory = Path(folder)
    if RunDirectory(directory).record_path.is_file():
        template, context = "run.html", _build_run_context(RunDirectory(directory))
    elif paths := [path for path in (directory / COMPARISON_FILE, directory / EVALUATION_FILE) if path.is_file()]:
        template, context = "evaluation.html", _build_evaluation_context(paths[0])
    else:
        raise InputError(
            f"{directory} contains no run.json, {EVALUATION_FILE} or {COMPARISON_FILE}; "
            "pass the output_dir of a run, an evaluation or a comparison"
        )
    report_path = directory / "report.html"
    write_text(report_path, _TEMPLATES.get_template(template).render(context, name=directory.resolve().name))
    return report_path


def _build_run_context(run: RunDirectory) -> dict[str, Any]:
    from mchf_llm.report.plots import encode_data_url

    record, rows = read_versioned_json(run.record_path), run.read_metrics()
    if not rows:
        raise InputError(f"{run.path} has no finished step; write the report after step 1")
    best_step = find_best_step(record, rows)
    step = best_step or len(rows)
    curves = [
        (title, caption, encode_data_url(_plot_curve(run, rows, key)))
        for key, (title, caption) in (PLOTTED_METRICS | _list_reward_plots(rows[-1])).items()
        if rows[-1].get(key) is not None
    ]
    examples = []
    if run.get_completions_path(0).exists() and run.get_completions_path(step).exists():
        before, after = (
            CompletionSet.read(run.get_completions_path(0)),
            CompletionSet.read(run.get_completions_path(step)),
        )
        examples = list(zip(before.prompts, before.groups, after.groups, strict=True))[:MAX_EXAMPLES]
    trained_prompt_count = count_trained_eval_prompts(run, record, step)
    return {
        "record": record,
        "changed_options": list_changed_options(record),
        "is_eval_judge_changed": is_eval_judge_changed(record),
        "trained_prompt_count": trained_prompt_count,
        "caveats": build_caveats(record, trained_prompt_count, len(rows)),
        "step_warnings": [warning for row in rows for warning in build_step_warnings(row, record["settings"])],
        "rows": rows,
        "result": rows[step - 1],
        "is_best_step": best_step is not None,
        "result_warnings": [
            *build_length_baseline_warnings(record.get("preference_metrics") or {}),
            *build_win_rate_warnings(rows[step - 1]),
        ],
        "curves": curves,
        "group_table": build_group_table(
            "group", {f"step {row['step']}": row for row in rows[-MAX_GROUP_TABLE_STEPS:]}
        ),
        "examples": examples,
        "pools": build_pool_examples(run.get_step_path(step)),
        "config": {name: record["settings"].get(name) for name in REPORTED_OPTIONS},
    }


def _list_reward_plots(row: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """Prefer the held-out mean. That of the training samples precedes the step's update."""
    held_out = get_mean_rewards(row)
    return {f"rewards/{name}/mean": (name, "its mean on held-out completions") for name in held_out} | {
        f"train_rewards/{name}/mean": (name, "its mean on the training samples, before the step's update")
        for name in get_mean_rewards(row, "train_")
        if name not in held_out
    }


def _plot_curve(run: RunDirectory, rows: list[dict[str, Any]], key: str) -> "Figure":
    from mchf_llm.report.plots import plot_loss_by_update, plot_metric_by_step

    if key == "loss" and any(histories := [run.read_history(row["step"]) for row in rows]):
        return plot_loss_by_update(histories)
    return plot_metric_by_step(rows, key, REFERENCE_VALUES.get(key, rows[-1].get(f"reference_{key}")))


def _build_evaluation_context(path: Path) -> dict[str, Any]:
    from mchf_llm.report.plots import encode_data_url, plot_results

    result = read_versioned_json(path)
    figures = plot_results(result)
    if path.name == COMPARISON_FILE:
        write_text(path.with_name("table.md"), format_results_as_markdown(result))
        for name, figure in figures.items():
            figure.savefig(path.with_name(f"{name}.png"), dpi=150)
    return {
        "is_comparison": path.name == COMPARISON_FILE,
        "result": result,
        "tables": build_result_tables(result),
        "notes": build_result_notes(result),
        "plots": {name.replace("_", " "): encode_data_url(figure) for name, figure in figures.items()},
    }
