"""Checks of the documentation: its examples run, its references resolve, and the API reference is current."""

import json
import re
import runpy
import shutil
from pathlib import Path

import pytest

from mchf_llm import errors
from mchf_llm.cli.main import COMMANDS
from tests.preference.tasks import FILLER, build_game_pairs, save_backbone

ROOT = Path(__file__).parents[1]
API_REFERENCE = ROOT / "docs/api.md"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def read_page(page):
    return page.read_text(encoding="utf-8")


def find_python_examples(page):
    return re.findall(r"```python\n(.*?)```", read_page(page), re.DOTALL)


def list_anchors(page):
    prose = re.sub(r"```.*?```", "", read_page(page), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def parametrize_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


# The code blocks of the API reference are signatures, not examples.
@parametrize_pages([page for page in PAGES if page != API_REFERENCE and find_python_examples(page)])
def test_python_examples_run_in_order(page):
    # Local directories with the Hub ids as their paths replace the real models with tiny ones.
    save_backbone(Path("HuggingFaceTB/SmolLM2-135M-Instruct"), "llama")
    save_backbone(Path("sentence-transformers/all-MiniLM-L6-v2"), "bert")
    for name, rows in (("pairs", build_game_pairs(range(12))), ("prompts", [{"prompt": word} for word in FILLER[:2]])):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if "PreferenceTrainer(" not in read_page(page):
        shutil.copytree(ROOT / "tests/stored/format-1/preference", "runs/preference")
    for example in find_python_examples(page):
        exec(compile(example, page.name, "exec"), {})


@parametrize_pages(PAGES)
def test_links_paths_and_commands_exist(page):
    text = read_page(page)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked_path = page.parent / target if target else page
        assert linked_path.exists()
        if anchor:
            assert anchor in list_anchors(linked_path)
    for path in re.findall(r"\b(?:scripts|recipes|tests)/[\w./-]+\.[a-z]+", text):
        assert (ROOT / path).exists()
    assert set(re.findall(r"(?:^|`)mchf ([a-z][a-z-]+)", text, re.MULTILINE)) <= COMMANDS.keys()


@parametrize_pages(PAGES)
def test_table_headers_have_no_blank_cell(page):
    for header in re.findall(r"^ *\|(.*)\| *\n *\|[-:| ]+\| *$", read_page(page), re.MULTILINE):
        assert all(cell.strip() for cell in header.split("|")), f"blank cell in the table header |{header}|"


def test_readme_links_every_page():
    linked_names = set(re.findall(r"\]\(docs/([\w-]+\.md)\)", read_page(ROOT / "README.md")))
    assert linked_names == {page.name for page in ROOT.glob("docs/*.md")}


@pytest.mark.parametrize(
    "error_class", [errors.InputError, errors.DivergenceError, errors.DiskFullError, errors.ServiceUnavailableError]
)
def test_exit_status_is_documented(error_class):
    row_pattern = rf"^\| {error_class.exit_status} \|.*`{error_class.__name__}`"
    assert re.search(row_pattern, read_page(ROOT / "docs/safety.md"), re.MULTILINE)


def test_api_reference_is_current():
    expected = runpy.run_path(str(ROOT / "scripts/build_api_reference.py"))["build_api_reference"]()
    assert read_page(API_REFERENCE) == expected, "docs/api.md is outdated; run `python scripts/build_api_reference.py`"
