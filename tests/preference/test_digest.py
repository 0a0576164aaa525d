"""A judge's digest changes with its code and options, and with nothing else."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from mchf_llm import InputError, load_preference_model
from mchf_llm.cli.main import main
from mchf_llm.modeling.loading import fingerprint_model
from mchf_llm.preference.names import _get_legacy_identity, digest_judge, digest_judge_sources
from mchf_llm.runs.fingerprints import compute_digest

URL = "http://127.0.0.1:8000/v1"  # Only digested, never requested.
JUDGE_CODE = """\
import importlib, json, numpy
import digest_scale
from digest_package import submodule

def prefer_longer(prompt, texts):
    from digest_lazy import OFFSET
    importlib.import_module("digest_dynamic")
    return [[(len(y) - len(x)) * digest_scale.SCALE for y in texts] for x in texts]
"""
IMPORTED_FILES = {
    "digest_scale.py": "import digest_transitive\nSCALE = 1\n",
    "digest_transitive.py": "import digest_scale\n",
    "digest_lazy.py": "OFFSET = 0\n",
    "digest_dynamic.py": "",
    "digest_package/__init__.py": "",
    "digest_package/submodule.py": "from .namespace import relative\n",
    "digest_package/namespace/relative.py": "",
}
JUDGE = "code/judge.py:prefer_longer"
# What format 1 stored for these sources.
LEGACY_DIGESTS = [
    (JUDGE, "0fa355436572b8c6"),
    ({"panel": [JUDGE, {"judge": URL, "concurrency": 2}]}, "afcfe17c5470404c"),
]


@pytest.fixture(autouse=True)
def judge_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for name, content in {"judge.py": JUDGE_CODE, "unrelated.py": "", **IMPORTED_FILES}.items():
        Path("code", name).parent.mkdir(parents=True, exist_ok=True)
        Path("code", name).write_text(content)


def compute_digests(source):
    return str(digest_judge(source, None)), str(digest_judge_sources([source, None]))


def append_comment(path):
    Path(path).write_text(Path(path).read_text() + "# edited\n")


@pytest.mark.parametrize("name", ["judge.py", *IMPORTED_FILES])
def test_digest_changes_with_an_imported_module(name):
    before = compute_digests(JUDGE)
    append_comment(f"code/{name}")
    assert not set(before) & set(compute_digests(JUDGE))


def test_digest_includes_a_local_module_on_the_import_path(monkeypatch):
    Path("library").mkdir()
    shutil.move("code/digest_lazy.py", "library")
    monkeypatch.syspath_prepend("library")
    before = compute_digests(JUDGE)
    append_comment("library/digest_lazy.py")
    assert not set(before) & set(compute_digests(JUDGE))


def test_digest_ignores_path_spelling_and_unrelated_files():
    expected = compute_digests(JUDGE)
    append_comment("code/unrelated.py")
    shutil.copytree("code", "moved")
    Path("judge.yaml").write_text(json.dumps({"judge": JUDGE}))
    for source in (f"./{JUDGE}", f"{Path.cwd()}/{JUDGE}", "moved/judge.py:prefer_longer", "judge.yaml"):
        assert compute_digests(source) == expected
    assert compute_digests({"panel": [JUDGE]}) == compute_digests({"panel": [{"judge": f"./{JUDGE}", "weight": 1}]})


def test_digest_depends_only_on_options_that_affect_judgments():
    expected = compute_digests(f"{URL}#model")
    unchecked = {"concurrency": 2, "timeout": 1, "tries": 1, "cache": False, "api_key_env": "KEY"}
    assert compute_digests({"judge": f"{URL}/", "model": "model", "max_skipped_fraction": 1, **unchecked}) == expected
    for options in ({"model": "other"}, {"template": "{response_a}{response_b}"}, {"request": {"seed": 1}}):
        assert not set(expected) & set(compute_digests({"judge": f"{URL}#model", **options}))
    assert not set(compute_digests("llm:code")) & set(compute_digests("rlhflow:code"))


@pytest.mark.parametrize(("source", "stored"), LEGACY_DIGESTS)
def test_digest_equals_the_one_that_format_1_stored(source, stored):
    assert stored == digest_judge(source, None)
    assert compute_digest([_get_legacy_identity(source, fingerprint_model)]) == digest_judge_sources([source])
    append_comment("code/judge.py")
    assert stored != digest_judge(source, None)


def test_format_1_run_resumes_and_then_detects_an_edited_import(enumerable_model, capsys):
    Path("prompts.json").write_text(json.dumps([{"prompt": "a"}]))
    command = ["train", f"--model_name_or_path={enumerable_model}", "--dataset_name=prompts.json", "--output_dir=run"]
    command += ["--max_completion_length=3", "--num_markov_steps=1"]
    assert main([*command, f"--preference_model={JUDGE}"]) == 0
    record = json.loads(Path("run/run.json").read_text())
    record["plan"]["preference_model"] = LEGACY_DIGESTS[0][1]
    Path("run/run.json").write_text(json.dumps(record))

    assert main([*command, f"--preference_model={JUDGE}"]) == 0
    assert main([*command, f"--preference_model=./{JUDGE}"]) == 0
    assert json.loads(Path("run/run.json").read_text())["changed_from"] == []
    append_comment("code/digest_scale.py")
    assert main([*command, f"--preference_model={JUDGE}"]) == 2
    assert "another preference_model" in capsys.readouterr().err


@pytest.mark.parametrize(
    "files",
    [
        {"self.yaml": "panel: [self.yaml]"},
        {"self.yaml": "judge: ./self.yaml"},
        {"self.yaml": "panel: [other.yaml]", "other.yaml": "panel: [{judge: code/../self.yaml, weight: 2}]"},
    ],
)
def test_judge_file_that_includes_itself_raises_a_one_line_error(files):
    for name, content in files.items():
        Path(name).write_text(content)
    for load in (load_preference_model, compute_digests, lambda source: digest_judge_sources([source])):
        with pytest.raises(InputError, match=r"\A.* includes itself: self.yaml -> .*self.yaml\Z"):
            load("self.yaml")


def test_mapping_or_python_file_that_includes_itself_raises():
    config = {"panel": []}
    config["panel"] += [config, config]
    Path("self.py").write_text("import mchf_llm\njudge = mchf_llm.load_preference_model({'panel': ['self.py:judge']})")
    for source in (config, "self.py:judge"):
        with pytest.raises(InputError, match=r"\A.{,100} includes itself"):
            load_preference_model(source)
