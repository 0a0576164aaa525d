"""The `mchf export` command."""

from collections.abc import Sequence

from mchf_llm.cli.main import Parser, expand_home


def run_command(flags: Sequence[str]) -> None:
    parser = Parser(prog="mchf export", description="Merge an adapter into its base model, and save the result.")
    parser.add_argument(
        "adapter", type=expand_home, help="A run, one of its steps, or an adapter's directory or Hub id."
    )
    parser.add_argument("--output_dir", required=True, type=expand_home, help="A new or empty directory.")
    parser.add_argument("--dtype", default="float32", help="float32 (default), bfloat16 or float16.")
    parser.add_argument("--model_revision", help="The branch, tag or commit of an adapter on the Hub, such as step-1.")
    parser.add_argument("--base_model", type=expand_home, help="The adapter's base model, if it has moved.")
    parser.add_argument("--chat_template_kwargs", help="Variables of the chat template, as JSON. Default: the run's.")
    parser.add_argument("--chat_template_path", type=expand_home, help="A chat template. Default: the run's.")
    options = vars(parser.parse_args(flags))
    from mchf_llm.api.export import export

    print(f"The model is in {export(**options)}")
