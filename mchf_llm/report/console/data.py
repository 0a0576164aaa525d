"""Format the result of `mchf data`."""

from typing import Any

from mchf_llm.data.records import format_message
from mchf_llm.report.console.text import format_paragraph, format_table, sanitize_line, truncate_text

COUNT_LABELS = {
    "rows": "rows",
    "prompts": "distinct prompts",
    "pairs": "pairs",
    "ties": "  ties",
    "repeated_pairs": "  repeats of an earlier pair",
    "pairs_with_an_empty_answer": "  with an empty completion",
}
LENGTH_LABELS = {"prompts": "prompts", "answers": "completions"}
MAX_RENDERED_LENGTH = 2000


def format_dataset_summary(result: dict[str, Any]) -> str:
    keys = list(COUNT_LABELS) if result["pairs"] else ["rows", "prompts"]
    counts = [[COUNT_LABELS[key], f"{result[key]:,}"] for key in keys]
    counts.append(["skipped rows", f"{sum(skipped['rows'] for skipped in result['dropped']):,}"])
    reasons = [
        sanitize_line("{rows:,}: {reason} (first at {first})".format(**skipped)) for skipped in result["dropped"]
    ]
    sections = [
        *map(_format_layout, result.get("datasets", [result])),
        "\n  ".join([format_table(counts), *reasons]),
    ]
    if lengths := result.get("tokens"):
        rows = [[LENGTH_LABELS[key], *map(str, percentiles.values())] for key, percentiles in lengths.items()]
        sections.append(format_table([[f"tokens, in {result['sampled']:,} records", *lengths["prompts"]], *rows]))
    return "\n\n".join([*sections, _format_example(result)])


def _format_layout(dataset: dict[str, Any]) -> str:
    columns = [column if name == column else f"{column} (as {name})" for name, column in dataset["columns"].items()]
    lines = [f"Layout: {dataset['layout']}, from the columns {', '.join(columns)}."]
    if "name" in dataset:
        lines.insert(0, "{name}: {records:,} records, with weight {weight:g}.".format(**dataset))
    if dataset["unused_columns"]:
        lines.append(f"Unused columns: {', '.join(dataset['unused_columns'])}.")
    return "\n".join(map(format_paragraph, lines))


def _format_example(result: dict[str, Any]) -> str:
    example = result["example"]
    fields = [(sanitize_line(message["role"]), format_message(message)) for message in example["prompt"]]
    for key, value in example.items():
        if key != "prompt":
            fields.append((key, format_message(value[0]) if key != "tools" and isinstance(value, list) else str(value)))
    lines = ["First record:", *(format_paragraph(truncate_text(text), f"  {label:12}") for label, text in fields)]
    if rendered := result.get("rendered"):
        rendered_lines = truncate_text(rendered, MAX_RENDERED_LENGTH).split("\n")
        lines += ["", "Its prompt, rendered for the model:", *(f"  | {sanitize_line(line)}" for line in rendered_lines)]
    return "\n".join(lines)
