"""`report.html` shows the results, is self-contained, and escapes all text."""

import base64
import json
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from mchf_llm import EvaluateConfig, MCHFConfig, MCHFTrainer, evaluate
from mchf_llm.cli.main import main
from mchf_llm.report.pool_examples import build_pool_examples, rank_prompts_by_seminorm
from mchf_llm.runs.pool import read_row
from tests.judges import ROCK_PAPER_SCISSORS
from tests.rewards.functions import ROWS, gold_reward
from tests.tiny import build_language_model, build_tokenizer

WORDS = ["<script>alert(1)</script>", '"><img/src=//x/onerror=alert(1)>', "{{7*7}}&lt;"]
PROMPT = "</p><script>alert(2)</script>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text

    def read_plot_texts(self):
        assert not {tag for tag, _ in self.tags} & {"script", "link", "a", "iframe"}
        assert not any(name.startswith("on") for _, attributes in self.tags for name in attributes)
        sources = [attributes["src"].split(",") for _, attributes in self.tags if "src" in attributes]
        assert {media_type for media_type, _ in sources} == {"data:image/svg+xml;base64"}
        return ["".join(ElementTree.fromstring(base64.b64decode(content)).itertext()) for _, content in sources]


def judge_cyclically(prompt, responses):
    moves = [WORDS.index(response) if response else 0 for response in responses]
    return ROCK_PAPER_SCISSORS[moves][:, moves]


@pytest.fixture
def run(tmp_path):
    build_language_model(vocabulary=4, initializer_range=0.02).save_pretrained(tmp_path / "model")
    build_tokenizer(WORDS).save_pretrained(tmp_path / "model")
    args = MCHFConfig(
        str(tmp_path / "$x_$ <b>"), num_markov_steps=2, max_completion_length=1, num_generations=16, cache_tokens=1
    )
    MCHFTrainer(tmp_path / "model", judge_cyclically, args, [PROMPT] * 3, [PROMPT + "?"]).train()
    return tmp_path / "$x_$ <b>"


def test_run_report_plots_each_reward(enumerable_model, monkeypatch):
    monkeypatch.setattr("mchf_llm.report.html.PLOTTED_METRICS", {})
    args = MCHFConfig("run", num_markov_steps=1, max_completion_length=3, length_penalty=0.1)
    MCHFTrainer(enumerable_model, None, args, ROWS, [{"prompt": "b", "gold": "a"}], reward_funcs=gold_reward).train()
    page = Page(Path("run/report.html"))
    assert len(page.read_plot_texts()) == 2
    assert "its mean on held-out completions" in page.text
    assert "length_penalty" in page.text


def test_run_and_evaluation_reports_escape_all_text(run):
    page, last = Page(run / "report.html"), json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert len(page.read_plot_texts()) == 8
    for text in (
        *WORDS,
        PROMPT,
        PROMPT + "?",
        "$x_$ <b>",
        f"{last['win_rate']:.3f}",
        "Preference cycle:",
        "of which 12",
    ):
        assert text in page.text
    assert sum("on-cycle" in attributes.get("class", "") for _, attributes in page.tags) % 3 == 0

    evaluate(run, judge_cyclically, [PROMPT], EvaluateConfig(output_dir=str(run.parent / "evaluation")))
    page = Page(run.parent / "evaluation/report.html")
    assert all("$x_$ <b>" in text for text in page.read_plot_texts())
    assert PROMPT in page.text


def test_heat_map_has_the_sign_convention_of_the_api():
    step_directory = Path(__file__).parents[1] / "stored/format-1/run/step-1"
    row = read_row(step_directory, rank_prompts_by_seminorm(step_directory)[0])
    completions = build_pool_examples(step_directory)[0]["completions"]
    indices = [row.completions.index(completion["text"]) for completion in completions]
    expected = row.utility[indices][:, indices]
    assert expected.any()
    assert [[cell["utility"] for cell in completion["cells"]] for completion in completions] == expected.tolist()


def test_report_is_written_without_saved_completions_or_pools(run, capsys):
    for file in [run / "report.html", *run.rglob("*answers.json"), *run.rglob("pool.parquet")]:
        file.unlink()
    assert main(["report", str(run)]) == 0
    assert len(Page(run / "report.html").read_plot_texts()) == 8
    assert main(["report", str(run.parent)]) == 2
    assert "contains no run.json" in capsys.readouterr().err
