"""The `mchf data` command. It imports transformers only if a model is given."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mchf_llm.cli.data_export import write_export
from mchf_llm.cli.dataset_options import add_dataset_options, build_dataset
from mchf_llm.cli.main import Parser, expand_home
from mchf_llm.data.reading import open_readers
from mchf_llm.data.summary import DatasetStatistics
from mchf_llm.report.console.data import format_dataset_summary


def run_command(flags: Sequence[str]) -> None:
    parser = Parser(prog="mchf data", description="Show how a dataset is parsed.")
    add = parser.add_argument
    add("data", type=expand_home, help="A file, a directory, a Hub id, or the YAML file of a mixture.")
    add_dataset_options(parser)
    add(
        "--model_name_or_path",
        type=expand_home,
        help="Report lengths in this model's tokens, and render a prompt for it.",
    )
    add("--output", type=expand_home, help="Write every record to this file: FILE.jsonl, or FILE.jsonl.gz.")
    add("--json", action="store_true", help="Print the result as JSON.")
    args = parser.parse_args(flags)

    readers = open_readers(build_dataset(args.data, args.dataset_split, args))
    tokenizer = None
    if args.model_name_or_path:
        from mchf_llm.modeling.loading import load_tokenizer

        tokenizer = load_tokenizer(args.model_name_or_path)
    statistics = DatasetStatistics(readers)
    if args.output:
        write_export(statistics.iterate_rows(), Path(args.output), [Path(str(reader.source)) for reader in readers])
    else:
        for _ in statistics.iterate_rows():
            pass
    result = statistics.get_counts() | ({} if tokenizer is None else _measure_token_lengths(statistics, tokenizer))
    print(json.dumps(result) if args.json else format_dataset_summary(result))


def _measure_token_lengths(statistics: DatasetStatistics, tokenizer: Any) -> dict[str, Any]:
    from mchf_llm.data.chat import encode_prompts
    from mchf_llm.data.tokenization import tokenize_texts

    lengths = statistics.compute_lengths(
        lambda prompts: list(map(len, encode_prompts(tokenizer, prompts))),
        lambda texts: list(map(len, tokenize_texts(tokenizer, texts, add_special_tokens=False))),
    )
    rendered = tokenizer.decode(encode_prompts(tokenizer, [statistics.first_row["prompt"]])[0])
    return {"tokens": lengths, "sampled": len(statistics.sample), "rendered": rendered}
