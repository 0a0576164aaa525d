"""The `mchf solve` command. It uses argparse directly, to avoid importing transformers."""

import json
from collections.abc import Sequence

from mchf_llm.analysis.leaderboard import INPUTS, solve_file
from mchf_llm.chain.links import LINKS
from mchf_llm.cli.dataset_options import add_dataset_options, build_dataset
from mchf_llm.cli.main import Parser, expand_home
from mchf_llm.report.console.leaderboard import format_leaderboard


def run_command(flags: Sequence[str]) -> None:
    parser = Parser(prog="mchf solve", description="Solve MCHF, NLHF and RLHF exactly on a finite set of items.")
    add = parser.add_argument
    add("file", type=expand_home, help="A CSV matrix, or votes with the columns model_a, model_b and winner.")
    add_dataset_options(parser)
    add("--input", choices=INPUTS, help="The type of the file's content. Default: detected.")
    add(
        "--link",
        choices=list(LINKS),
        default="logit",
        help="U is the log-odds (default), or the probability minus 1/2.",
    )
    add("--beta", type=float, default=1.0, help="U is divided by this. Default: 1.")
    add(
        "--reference",
        type=expand_home,
        help="The reference distribution: weights such as 2,1,1, or a CSV file of weights or of name,weight rows. "
        "Default: uniform.",
    )
    add("--tolerance", type=float, default=0.01, help="Convergence tolerance, in total variation. Default: 0.01.")
    add("--steps", type=int, default=0, help="Also report this many iterates of MCHF and of NLHF.")
    add(
        "--resamples",
        type=int,
        help="Bootstrap resamples of the votes; 0 disables them. Default: 1,000, or as few as 100 for many items.",
    )
    add("--seed", type=int, default=0, help="Random seed of the bootstrap.")
    add("--json", action="store_true", help="Print the result as JSON.")
    args = parser.parse_args(flags)
    options = {name: value for name, value in vars(args).items() if not name.startswith(("dataset_", "file", "json"))}
    result = solve_file(build_dataset(args.file, args.dataset_split, args), **options)
    print(json.dumps(result) if args.json else format_leaderboard(result))
