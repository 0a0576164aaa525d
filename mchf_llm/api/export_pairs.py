"""Writes pairs of a run's completions for annotation, as a CSV file and as Label Studio tasks."""

import csv
import json
import logging
import random
from pathlib import Path
from typing import Literal

from mchf_llm.analysis.pair_selection import PairSelector, get_pair_key, locate_latest_rows
from mchf_llm.data.exported_pairs import ID_COLUMN, JSON_COLUMN, TEXT_COLUMNS, encode_pair
from mchf_llm.data.label_studio import LABELING_CONFIG
from mchf_llm.data.reading import read_comparisons
from mchf_llm.data.records import extract_answer
from mchf_llm.data.sources import Source
from mchf_llm.errors import InputError
from mchf_llm.runs.directory import RunDirectory, require_empty_directory
from mchf_llm.utils.atomic_io import write_into_directory

logger = logging.getLogger(__name__)

CSV_FILE, TASKS_FILE, LABELING_CONFIG_FILE = "pairs.csv", "label-studio-tasks.json", "label-studio-config.xml"
CSV_DELIMITERS = (",", ";")
# Excel's limit, in UTF-16 code units.
MAX_CELL_LENGTH = 32_767


def export_pairs(
    run: str | Path,
    output_dir: str | Path,
    num_pairs: int = 200,
    exclude: Source | None = None,
    include_reasoning: bool = False,
    csv_delimiter: Literal[",", ";"] = ",",
    seed: int = 42,
) -> Path:
    """Write the pairs of a run's completions whose votes would be most informative, in random order and sides.

    The files are `pairs.csv`, `label-studio-tasks.json` and `label-studio-config.xml`. The CSV file with votes in its
    `winner` column is a dataset, and so is an export from Label Studio.

    Args:
        run: The output directory of a run with at least one finished step.
        output_dir: A new or empty directory.
        num_pairs: The number of pairs. Fewer are written if the run has fewer.
        exclude: A dataset of labelled pairs, such as earlier votes, that are not exported again.
        include_reasoning: Whether to show a completion's reasoning, and not only its final answer.
        csv_delimiter: A comma, or the semicolon that Excel expects in a locale with a decimal comma.
        seed: The seed of the order and the sides. It does not affect which pairs are selected.

    Returns:
        The output directory.

    Raises:
        InputError: An option is invalid, `output_dir` is not empty, or the run has no pair to export.
    """
    run_directory, output_directory = RunDirectory(run), Path(output_dir)
    if not isinstance(num_pairs, int) or num_pairs < 1:
        raise InputError(f"num_pairs is {num_pairs!r}; it must be an integer above 0")
    if csv_delimiter not in CSV_DELIMITERS:
        raise InputError(f"csv_delimiter is {csv_delimiter!r}; it must be ',' or ';'")
    if not run_directory.record_path.is_file():
        raise InputError(f"run {run} has no {run_directory.record_path.name}; pass the output_dir of `mchf train`")
    require_empty_directory(output_directory)
    if not (locations := locate_latest_rows(run_directory)):
        raise InputError(f"run {run} has no finished step with a pool; export its pairs after step 1")
    prepare_text = str if include_reasoning else extract_answer
    excluded_keys = {
        get_pair_key(pair.prompt, prepare_text(pair.response_a), prepare_text(pair.response_b))
        for pair in ([] if exclude is None else read_comparisons(exclude))
    }
    pairs = PairSelector(prepare_text, excluded_keys).select_pairs(locations, num_pairs)
    if not pairs:
        hint = "remove exclude" if excluded_keys else "use a run that samples and judges, which offline DPO does not"
        raise InputError(f"run {run} has no pair of distinct, judged completions to export; {hint}")
    if len(pairs) < num_pairs:
        logger.warning("num_pairs is %d, but the run has only %d pairs to export.", num_pairs, len(pairs))
    generator = random.Random(seed)
    generator.shuffle(pairs)
    rows = [encode_pair(prompt, *generator.sample(completions, 2)) for prompt, *completions in pairs]
    with write_into_directory(output_directory) as temporary_directory:
        _write_csv(temporary_directory / CSV_FILE, rows, csv_delimiter)
        tasks = json.dumps([{"data": row} for row in rows], indent=2)
        (temporary_directory / TASKS_FILE).write_text(tasks + "\n", encoding="utf-8")
        (temporary_directory / LABELING_CONFIG_FILE).write_text(LABELING_CONFIG, encoding="utf-8")
        # Another export may have finished during the selection.
        require_empty_directory(output_directory)
    logger.info("Exported %d pairs of %d prompts.", len(rows), len({row["prompt"] for row in rows}))
    return output_directory


def _write_csv(path: Path, rows: list[dict[str, str]], delimiter: str) -> None:
    kept_rows = [row for row in rows if all(map(_fits_in_cell, row.values()))]
    if skipped_count := len(rows) - len(kept_rows):
        message = "%d of %d pairs are only in %s, since a text exceeds the %d characters of a spreadsheet's cell."
        logger.warning(message, skipped_count, len(rows), TASKS_FILE, MAX_CELL_LENGTH)
    json_columns = [JSON_COLUMN] if any(JSON_COLUMN in row for row in kept_rows) else []
    # The last column is never empty, because Excel can omit a row's trailing empty cells.
    columns = [*TEXT_COLUMNS, "winner", "annotator", *json_columns, ID_COLUMN]
    # Excel detects UTF-8 only by its byte order mark.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, columns, delimiter=delimiter, quoting=csv.QUOTE_ALL)
        writer.writeheader()
        writer.writerows(kept_rows)


def _fits_in_cell(text: str) -> bool:
    return len(text.encode("utf-16-le")) <= 2 * MAX_CELL_LENGTH
