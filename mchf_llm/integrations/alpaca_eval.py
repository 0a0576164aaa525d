"""Export completions in the format that AlpacaEval reads with `--model_outputs`."""

import re
from collections.abc import Mapping
from pathlib import Path

from mchf_llm.data.reasoning import remove_reasoning
from mchf_llm.data.records import as_text
from mchf_llm.runs.completions import CompletionSet
from mchf_llm.utils.atomic_io import write_json


def export_for_alpaca_eval(candidates: Mapping[str, CompletionSet], output_directory: Path) -> None:
    """Write one file per model, with its first final answer to each prompt. The index keeps file names unique."""
    for index, (name, completions) in enumerate(candidates.items()):
        rows = [
            {"instruction": as_text(prompt), "output": remove_reasoning(group[0].text), "generator": name}
            for prompt, group in zip(completions.prompts, completions.groups, strict=True)
        ]
        slug = re.sub(r"[^A-Za-z0-9]+", "-", name)[-80:].strip("-")
        write_json(output_directory / f"{index}-{slug}.json", rows)
