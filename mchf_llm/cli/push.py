"""The `mchf push` command."""

from collections.abc import Sequence

from mchf_llm.cli.main import Parser, expand_home


def run_command(flags: Sequence[str]) -> None:
    parser = Parser(prog="mchf push", description="Upload what is not yet on the Hub. Run `hf auth login` first.")
    add = parser.add_argument
    add("directory", type=expand_home, help="A run, finished or not, or a preference model.")
    add("--hub_model_id", help="The repository. Default: the directory's name, under your account.")
    add(
        "--hub_private_repo",
        type=str.lower,
        choices=["true", "false"],
        default="true",
        help="Whether the repository is private. Default: true.",
    )
    add("--hub_include_pools", action="store_true", help="Also upload each step's pool, which contains your prompts.")
    args = parser.parse_args(flags)
    from mchf_llm.integrations.hub import push_to_hub

    is_private = args.hub_private_repo == "true"
    print(push_to_hub(args.directory, args.hub_model_id, is_private, include_pools=args.hub_include_pools))
