"""The `mchf report` command."""

from collections.abc import Sequence

from mchf_llm.cli.main import Parser, expand_home


def run_command(flags: Sequence[str]) -> None:
    parser = Parser(prog="mchf report", description="Write report.html in an output directory.")
    parser.add_argument("directory", type=expand_home, help="A run, finished or not, an evaluation or a comparison.")
    directory = parser.parse_args(flags).directory
    from mchf_llm.report.html import write_report

    print(write_report(directory))
