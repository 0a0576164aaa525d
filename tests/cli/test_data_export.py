"""`mchf data --output` writes the format that the file name says, and replaces only an earlier export."""

import gzip
import json
from pathlib import Path

import pytest

from mchf_llm.cli.main import main
from mchf_llm.data.reading import read_comparisons
from tests.commands import read_files

EXPORTED_ROW = {"prompt": [{"role": "user", "content": "q"}], "response_a": "a", "response_b": "b", "p_a": 1.0}


def write_rows(path, rows):
    content = "".join(json.dumps(row) + "\n" for row in rows).encode()
    Path(path).write_bytes(gzip.compress(content) if path.endswith(".gz") else content)


@pytest.fixture(autouse=True)
def source_file():
    write_rows("pairs.jsonl", [{"prompt": "café", "chosen": "yes", "rejected": "no"}])


@pytest.mark.parametrize("output", ["out.jsonl.gz", "OUT.JSONL.GZ"])
def test_gz_output_is_compressed_and_replaceable(output):
    for _ in range(2):
        assert main(["data", "pairs.jsonl", "--output", output]) == 0
    assert json.loads(gzip.decompress(Path(output).read_bytes()))["prompt"][0]["content"] == "café"
    assert len(read_comparisons(output)) == 1


@pytest.mark.parametrize("output", ["out.csv", "out.parquet", "out.jsonl.zst", "out.gz"])
def test_output_name_of_another_format_is_rejected(capsys, output):
    assert main(["data", "pairs.jsonl", "--output", output]) == 2
    assert ".jsonl" in capsys.readouterr().err
    assert not Path(output).exists()


@pytest.mark.parametrize("output", ["own.jsonl", "own.jsonl.gz"])
@pytest.mark.parametrize(
    "rows",
    [
        [EXPORTED_ROW | {"annotator": 7}],
        [EXPORTED_ROW, EXPORTED_ROW | {"note": "checked"}],
        [EXPORTED_ROW | {"prompt": [{"role": "user", "content": "q", "id": 7}]}],
        [EXPORTED_ROW, ["other content"]],
    ],
    ids=["extra column", "extra column in a later row", "extra message key", "other row type"],
)
def test_file_with_more_than_an_export_is_not_overwritten(capsys, output, rows):
    write_rows(output, rows)
    files = read_files(".")
    assert main(["data", "pairs.jsonl", "--output", output]) == 2
    assert "not an earlier export" in capsys.readouterr().err
    assert read_files(".") == files


def test_file_in_the_source_directory_is_not_overwritten():
    Path("dataset").mkdir()
    write_rows("dataset/train.jsonl", [EXPORTED_ROW])
    write_rows("dataset/test.jsonl", [EXPORTED_ROW | {"p_a": 0.0}])
    files = read_files("dataset")
    assert main(["data", "dataset", "--output=dataset/test.jsonl"]) == 2
    assert read_files("dataset") == files
