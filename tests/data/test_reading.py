import csv
import gzip
import io
import json
from pathlib import Path
from unicodedata import normalize

import pytest
from datasets import Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st

from mchf_llm.data.reading import read_comparisons, read_prompts
from mchf_llm.data.records import Comparison, as_text
from mchf_llm.data.sources import DataSet
from mchf_llm.data.splits import exclude_training_prompts, split_prompts
from mchf_llm.errors import InputError
from mchf_llm.utils.input_version import use_input_version

LAYOUTS = Path(__file__).parent / "layouts"
ROWS = [json.loads(line) for line in (LAYOUTS / "standard.jsonl").read_text(encoding="utf-8").splitlines()]
EXPECTED = [(row["prompt"], row["chosen"], row["rejected"]) for row in ROWS]


def read_winners_first(source):
    pairs = read_comparisons(source)
    return [(as_text(prompt), *((a, b) if p_a > 0.5 else (b, a))) for prompt, a, b, p_a in pairs]


@pytest.mark.parametrize("path", sorted(LAYOUTS.iterdir()), ids=lambda path: path.name)
def test_every_layout_gives_the_same_comparisons(path):
    assert read_winners_first(path) == EXPECTED
    assert list(map(as_text, read_prompts(path))) == [row["prompt"] for row in ROWS]


def test_parquet_directories_and_objects_give_the_same_comparisons(tmp_path):
    data = Dataset.from_list(ROWS)
    data.to_parquet(tmp_path / "pairs.parquet")
    splits = DatasetDict(train=data, other=data.select([0]))
    splits.save_to_disk(tmp_path / "saved")
    for source in (tmp_path / "pairs.parquet", tmp_path / "saved", data, splits, ROWS):
        assert read_winners_first(source) == EXPECTED
    assert read_winners_first(DataSet(str(tmp_path / "saved"), "other")) == EXPECTED[:1]
    with pytest.raises(InputError, match="no split 'test'; it has train, other"):
        read_comparisons(tmp_path / "saved", "test")


texts = st.text(st.characters(codec="utf-8", exclude_characters="\r")).map(
    lambda text: normalize("NFC", text).strip(" ")
)
texts |= st.sampled_from(["42", "007", "1.50", "N/A", "None", "2027-01-01", "=1+1", "[1, 2]", "  if x:\n    y"])


comparisons = st.builds(Comparison, texts.filter(str.strip), texts, texts, st.floats(0, 1))


@given(st.lists(comparisons.filter(lambda pair: pair.response_a != pair.response_b), min_size=1, max_size=4))
def test_text_round_trips_through_jsonl_and_csv(tmp_path_factory, pairs):
    directory = tmp_path_factory.mktemp("round-trip")
    lines = [json.dumps(pair._asdict(), ensure_ascii=False) for pair in pairs]
    (directory / "pairs.jsonl").write_text("\r\n".join(lines) + "\r\n\r\n", encoding="utf-8-sig")
    with (directory / "pairs.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([Comparison._fields, *pairs])
    assert read_comparisons(directory / "pairs.jsonl") == read_comparisons(directory / "pairs.csv") == pairs


def test_duplicate_prompts_are_kept_unless_they_come_from_pairs():
    assert read_prompts(["a", {"prompt": "a"}]) == ["a", "a"]
    assert len(read_prompts(ROWS * 2)) == len(ROWS)


VALID_LINE = '{"prompt": "p", "chosen": "a", "rejected": "b"}\n'
NESTED = "[" * 100_000 + "]" * 100_000


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b"", "has no rows"),
        ("a.csv", b"prompt,chosen,rejected\n", "has no rows"),
        ("a.jsonl", (VALID_LINE + '{"prompt": \n').encode(), "line 2: not valid JSON"),
        ("a.jsonl", (VALID_LINE + '{"prompt": "p", "chosen": "a"}').encode(), "line 2: no column 'rejected'"),
        ("a.jsonl", VALID_LINE.replace('"a"', "null").encode(), "'chosen' has no value"),
        ("a.jsonl", VALID_LINE.replace('"a"', "true").encode(), "'chosen' must be text"),
        ("a.jsonl", VALID_LINE.replace('"p"', '" "').encode(), "the prompt is empty"),
        ("a.jsonl", VALID_LINE.encode("utf-16"), "not UTF-8"),
        ("a.csv", b"prompt,response_a,response_b,p_a\np,a,b,70\n", "line 2: 'p_a' is '70'"),
        ("a.csv", b"prompt,response_a,response_b,winner\np,a,b,1\n", "'winner' is '1'"),
        ("a.csv", b"question,chosen,rejected\np,a,b\n", "no column 'prompt' among 'question', .* prompt=question"),
        ("a.csv", b"prompt,response_a,response_b\np,a,b\n", "no column 'winner' or 'p_a'"),
        ("a.csv", b"prompt,chosen,Chosen\np,a,b\n", "two columns named 'chosen'"),
        ("a.csv", b"prompt,chosen,rejected\np,[{'role': 'assistant'}],b\n", "line 2: .* written as JSON"),
        ("a.jsonl", b'{"chosen": "The sky is blue.", "rejected": "The sky is green."}', "no column 'prompt'"),
        ("a.jsonl", b'{"prompt": "p", "responses": ["a", "b"], "scores": [1]}', "2 responses have 1 scores"),
        ("a.jsonl", VALID_LINE.replace('"p"', '[{"role": "usr", "content": "p"}]').encode(), "the role 'usr'"),
        ("a.jsonl.gz", VALID_LINE.encode(), "cannot read the dataset"),
        ("a.csv", b"prompt,chosen,rejected\np,a,b,c\n", "4 cells, but the header has 3"),
        ("a.csv", b'prompt,chosen,rejected\np,a,"b\n', "unexpected end of data"),
        ("a.parquet", b"not parquet", "cannot read the dataset"),
        ("a.xlsx", b"", "must end in"),
        ("a.jsonl", (VALID_LINE + VALID_LINE.replace('"b"', r'"b\ud83d"')).encode(), "line 2: 'rejected' .* surrogate"),
        ("a.csv", rb"responses,scores,prompt" + b"\n" + rb'"[""a"", ""\udc00""]","[1, 2]",p', "lone surrogate"),
        pytest.param("a.jsonl", (VALID_LINE + NESTED).encode(), "line 2: .* nested too deeply", id="nested line"),
        pytest.param("a.json", NESTED.encode(), "line 1: .* nested too deeply", id="nested document"),
        pytest.param(
            "a.csv", f"prompt,responses,scores\np,{NESTED},[]".encode(), "line 2: .* nested", id="nested cell"
        ),
        pytest.param("a.jsonl.gz", gzip.compress(b"")[:10] + b"\xff" * 20, "cannot read", id="corrupt gzip"),
    ],
)
def test_invalid_file_error_names_the_file_and_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause) as caught:
        read_comparisons(tmp_path / name)
    assert name in str(caught.value)
    assert "\n" not in str(caught.value)


@given(st.lists(st.integers(0, 60).map(str), min_size=1, max_size=200), st.integers(0, 99))
def test_held_out_prompts_are_distinct_and_never_trained_on(prompts, seed):
    training, held_out = split_prompts(prompts, None, None, seed)
    assert training == [prompt for prompt in prompts if prompt not in held_out]
    assert len(set(held_out)) == len(held_out) == (len(set(prompts)) // 10 if len(set(prompts)) >= 20 else 0)


def test_train_eval_overlap_only_logs_a_warning_under_input_version_1(caplog):
    with use_input_version(1):
        assert split_prompts(["a", "b"], ["a", "c"], None, 0) == (["a", "b"], ["a", "c"])
    assert "1 records of eval_dataset are trained on too" in caplog.text


def test_train_eval_overlap_is_excluded_and_logged(caplog):
    eval_prompts = [[{"role": "user", "content": "a"}], "c", "c"]
    assert split_prompts(["a", "b"], eval_prompts, None, 0) == (["a", "b"], ["c"])
    assert "Excluded 1 of 2 records of eval_dataset" in caplog.text


def test_eval_dataset_without_a_held_out_prompt_is_rejected():
    pairs = read_comparisons(ROWS)
    with pytest.raises(InputError, match="none is held out"):
        exclude_training_prompts(pairs, lambda pair: pair.prompt, read_prompts(ROWS))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('prompt,chosen,rejected\np,"    return 1","return 1"', ("    return 1", "return 1")),
        ('prompt, chosen, rejected\n"say ""a"",\nb",  " x ",   y  ', (" x ", "y")),
        ("prompt ,chosen ,rejected\np,    return 1,return 1", ("    return 1", "return 1")),
        ("prompt,chosen,rejected\np, x , y", ("x", "y")),
        ("prompt ,   chosen,rejected\np      ,        x,       y", ("x", "y")),
    ],
    ids=["quoted", "quoted after padding", "unquoted", "space after delimiter", "aligned columns"],
)
def test_csv_cells_keep_indentation_and_lose_padding(tmp_path, content, expected):
    (tmp_path / "pairs.csv").write_text(content)
    [pair] = read_comparisons(tmp_path / "pairs.csv")
    assert (pair.response_a, pair.response_b) == expected


@given(st.lists(st.text(' ",a\n'), min_size=2, max_size=2, unique=True))
def test_quoted_csv_cells_round_trip_exactly(tmp_path_factory, completions):
    path = tmp_path_factory.mktemp("quoted") / "pairs.csv"
    path.write_text(format_csv([CELLS[0], [" p", *completions]], quoting=csv.QUOTE_ALL), newline="")
    assert read_comparisons(path) == [Comparison(" p", *completions, 1.0)]


TABLE = (LAYOUTS / "standard.csv").read_text(encoding="utf-8")
CELLS = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]


def format_csv(cells=CELLS, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(cells)
    return file.getvalue()


FILE_VARIANTS = {
    "semicolons.csv": format_csv(delimiter=";"),
    "sep line.csv": "sep=|\n" + format_csv(delimiter="|"),
    "tabs.tsv": format_csv(delimiter="\t"),
    "windows.CSV": "\ufeff" + TABLE.replace("\n", "\r\n") + ",,\r\n",
    "title.csv": "Our pairs, second round\n\n" + TABLE.replace("prompt,chosen,rejected", "Prompt , Chosen , Rejected"),
    "index and extra columns.csv": format_csv([[number or "", *row, "", ""] for number, row in enumerate(CELLS)]),
    "two exports joined.csv": format_csv(CELLS[:3] + CELLS[:1] + CELLS[3:]),
    "decomposed.csv": normalize("NFD", TABLE),
    "messages.csv": format_csv(
        [CELLS[0], *([json.dumps([{"role": "user", "content": p}]), a, b] for p, a, b in CELLS[1:])]
    ),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
    "list.jsonl": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "wrapped with an instruction.json": json.dumps({"instruction": "Choose one.", "data": ROWS}),
    "by columns.json": json.dumps({key: {n: row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]}),
    "numbers.json": json.dumps(ROWS).replace('"42"', "42"),
}


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_file_variants_give_the_same_comparisons(tmp_path, name):
    (tmp_path / name).write_text(FILE_VARIANTS[name], encoding="utf-8", newline="")
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(FILE_VARIANTS[name].encode()))
    assert read_winners_first(tmp_path / name) == read_winners_first(tmp_path / f"{name}.gz") == EXPECTED


def test_csv_directory_preserves_text_and_splits(tmp_path):
    (tmp_path / "train.csv").write_text(TABLE, encoding="utf-8")
    (tmp_path / "test.csv").write_text("prompt,chosen,rejected\n1,007,1.50\n")
    assert read_winners_first(tmp_path) == EXPECTED
    assert read_winners_first(DataSet(tmp_path, "test")) == [("1", "007", "1.50")]
