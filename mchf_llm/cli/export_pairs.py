"""The `mchf export-pairs` command."""

from argparse import SUPPRESS
from collections.abc import Sequence

from mchf_llm.cli.main import Parser, expand_home


def run_command(flags: Sequence[str]) -> None:
    description = "Write the pairs of a run's completions whose votes would be most informative."
    parser = Parser(prog="mchf export-pairs", description=description, argument_default=SUPPRESS)
    add = parser.add_argument
    add("run", type=expand_home, help="A run with at least one finished step.")
    add("--output_dir", required=True, type=expand_home, help="A new or empty directory.")
    add("--num_pairs", type=int, help="The number of pairs. Default: 200.")
    add("--exclude", nargs="+", type=expand_home, metavar="DATASET", help="Labelled pairs not to export again.")
    add("--include_reasoning", action="store_true", help="Show a completion's reasoning, not only its final answer.")
    add("--csv_delimiter", help="',' (default), or ';' for Excel in a locale with a decimal comma.")
    add("--seed", type=int, help="The seed of the order and the sides. Default: 42.")
    options = vars(parser.parse_args(flags))
    from mchf_llm.api.export_pairs import CSV_FILE, LABELING_CONFIG_FILE, TASKS_FILE, export_pairs
    from mchf_llm.cli.dataset_options import resolve_dataset_name
    from mchf_llm.data.sources import DataSet

    if "exclude" in options:
        options["exclude"] = [DataSet(resolve_dataset_name(name)) for name in options["exclude"]]
    directory = export_pairs(**options)
    print(
        f"Spreadsheet: {directory / CSV_FILE}. Write a, b or tie in the winner column, and save it as UTF-8 CSV.\n"
        f"Label Studio: import {directory / TASKS_FILE}, with the labeling config {directory / LABELING_CONFIG_FILE}.\n"
        "The saved file, or Label Studio's export, is a --dataset_name of `mchf train-preference`."
    )
