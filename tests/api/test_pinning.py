"""A run is resumed, evaluated and exported with the weights, the template and the date that it was trained with."""

import datetime
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from mchf_llm import EvaluateConfig, InputError, MCHFConfig, MCHFTrainer, evaluate, export
from mchf_llm.cli.main import main
from mchf_llm.data.template_date import pin_template_date
from mchf_llm.preference.tokenizer import load_judge_tokenizer
from mchf_llm.runs.pool import read_column
from tests.commands import read_files
from tests.exact import TEXTS, format_judge_name
from tests.judges import bradley_terry
from tests.tiny import build_letter_tokenizer

PROMPTS = TEXTS[1:5]
CHAT = [{"role": "user", "content": "b"}]
# The letter tokenizer has no digits, so the day selects a letter.
DATE_TEMPLATE = "{{ 'abc'[strftime_now('%j') | int % 3] }}{{ messages[0].content }}"


def train_run(model, num_markov_steps=1, tokenizer=None, **options):
    options = {"max_completion_length": 3, "num_generations": 2, "learning_rate": 1e-2, "disable_tqdm": True} | options
    args = MCHFConfig("run", num_markov_steps=num_markov_steps, **options)
    MCHFTrainer(model, bradley_terry, args, PROMPTS, processing_class=tokenizer).train()


def evaluate_model(model, **options):
    """Return the row of `model`, without its name."""
    result = evaluate(model, bradley_terry, PROMPTS, EvaluateConfig(disable_tqdm=True, **options))
    return {key: result["policies"][1][key] for key in ("win_rate", "kl", "length")}


def perturb_weights(directory):
    model = AutoModelForCausalLM.from_pretrained(directory)
    model.lm_head.weight.data = 1.1 * model.lm_head.weight.data
    model.save_pretrained(directory)


def advance_clock(monkeypatch, days):
    now = datetime.datetime.now() + datetime.timedelta(days=days)
    later_date = type("LaterDate", (datetime.date,), {"today": now.date})
    for module in ("data.template_date", "runs.resume", "evaluation.candidates"):
        monkeypatch.setattr(f"mchf_llm.{module}.date", later_date)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", type("Later", (), {"now": lambda: now}))


@pytest.fixture
def base(enumerable_model):
    return shutil.copytree(enumerable_model, Path("base"))


def test_run_keeps_its_template_date_on_a_later_day(base, monkeypatch):
    build_letter_tokenizer("abc", chat_template=DATE_TEMPLATE).save_pretrained(base)
    train_run(base)
    expected = evaluate_model("run/step-1", output_dir="before")
    advance_clock(monkeypatch, days=1)
    train_run(base, num_markov_steps=2)
    assert sorted(read_column(Path("run/step-2"), "prompt_ids")) == sorted(
        read_column(Path("run/step-1"), "prompt_ids")
    )
    assert evaluate_model("run/step-1", output_dir="after") == expected
    assert AutoTokenizer.from_pretrained("run").chat_template == DATE_TEMPLATE


def test_run_without_a_recorded_date_resumes_with_the_date_of_its_record(base, monkeypatch):
    build_letter_tokenizer("abc", chat_template=DATE_TEMPLATE).save_pretrained(base)
    train_run(base)
    record = json.loads(Path("run/run.json").read_text())
    expected = record.pop("template_date")
    Path("run/run.json").write_text(json.dumps(record))
    timestamp = datetime.datetime.fromisoformat(expected).timestamp()
    os.utime("run/run.json", (timestamp, timestamp))
    advance_clock(monkeypatch, days=1)
    train_run(base)
    assert json.loads(Path("run/run.json").read_text())["template_date"] == expected


@pytest.mark.parametrize(
    "template",
    [
        "\n{{ strftime_now('%d %b %Y') }}|{{ messages[0].content }}\n",
        "  {% if strftime_now is defined %}{% set format = '%A %-d %B' %}{{ strftime_now(format) + '!' }}{% endif %}",
        "{%- macro header() -%}{{ strftime_now('%Y-%m-%d') }}{%- endmacro -%}{{ header() }}",
    ],
)
def test_pinned_template_renders_as_on_that_day(template, monkeypatch):
    tokenizer = build_letter_tokenizer(chat_template=template)
    pinned = pin_template_date(tokenizer, None)
    expected = tokenizer.apply_chat_template(CHAT, tokenize=False)
    advance_clock(monkeypatch, days=40)
    assert pinned.apply_chat_template(CHAT, tokenize=False) == expected
    assert tokenizer.apply_chat_template(CHAT, tokenize=False) != expected


def test_judge_input_does_not_depend_on_the_date(monkeypatch):
    build_letter_tokenizer(chat_template=DATE_TEMPLATE).save_pretrained("judge")
    expected = load_judge_tokenizer("judge").apply_chat_template(CHAT, tokenize=False)
    advance_clock(monkeypatch, days=1)
    assert load_judge_tokenizer("judge").apply_chat_template(CHAT, tokenize=False) == expected


def test_every_command_rejects_a_changed_base_model_and_accepts_a_moved_one(base, capsys):
    train_run(base)
    expected = evaluate_model("run")
    shutil.copytree("run/step-1", "detached-step")
    shutil.copytree(base, "moved")
    perturb_weights(base)
    Path("prompts.json").write_text(json.dumps(PROMPTS))
    flags = ["--model_name_or_path=run", f"--preference_model={format_judge_name(bradley_terry)}", "--disable_tqdm"]
    flags += ["--dataset_name=prompts.json", "--max_completion_length=3", "--num_generations=3"]
    commands = [
        *([name, *flags] for name in ("evaluate", "sample", "diagnose")),
        ["train", *flags, "--num_markov_steps=1", "--output_dir=next-run"],
        ["export", "run", "--output_dir=exported"],
        ["export", "detached-step", "--output_dir=exported-step"],
    ]
    for command in commands:
        assert main(command) == 2
        assert "are not those that" in capsys.readouterr().err
    shutil.rmtree(base)
    for command in commands:
        assert main(command) == 2
        assert "set base_model" in capsys.readouterr().err
        assert main([*command, "--base_model=moved"]) == 0
    assert evaluate_model("run", base_model="moved") == expected
    train_run("moved", num_markov_steps=2)
    assert evaluate_model("run/step-1") == expected


def test_run_in_bfloat16_exports_in_float32_and_checks_its_base_model(base):
    train_run(base, bf16=True)
    export("run", "first")
    perturb_weights(base)
    with pytest.raises(InputError, match="are not those that"):
        export("run", "second")


def test_stored_run_checks_its_base_model():
    shutil.copytree(Path(__file__).parents[1] / "stored/format-1", ".", dirs_exist_ok=True)
    assert GenerationConfig.from_pretrained(export("extensible", "first")).max_new_tokens is None
    perturb_weights("model")
    with pytest.raises(InputError, match="are not those that"):
        export("extensible", "second")


def test_changed_chat_template_invalidates_cached_completions(base):
    train_run(base)
    before = evaluate_model("run")
    build_letter_tokenizer("abc", chat_template="{{ messages[0].content }}cc").save_pretrained("run")
    after = evaluate_model("run")
    assert after != before
    assert after == evaluate_model("run", output_dir="uncached")


def test_exported_model_generates_past_the_training_limit_and_keeps_its_temperature(base):
    train_run(base, temperature=0.7)
    model = AutoModelForCausalLM.from_pretrained(export("run", "exported"))
    assert model.generation_config.max_length == model.config.max_position_embeddings
    assert GenerationConfig.from_pretrained("run").max_new_tokens is None
    torch.manual_seed(0)
    assert model.generate(torch.tensor([[1]]), num_return_sequences=20).shape[1] > 1 + 3
    result = evaluate("exported", bradley_terry, PROMPTS, starting_model=base)
    assert (result["temperature"], result["max_completion_length"]) == (0.7, 3)


def test_password_of_an_unused_vllm_url_is_not_recorded(base):
    url = "http://user:hunter2@127.0.0.1:1"  # Never requested, as `use_vllm` is false.
    train_run(base, vllm_server_base_url=url)
    assert not any(b"hunter2" in content for content in read_files("run").values())
    assert "hunter2" not in MCHFConfig("run", vllm_server_base_url=url).to_json_string()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_revision": "step-1"}, "not on the Hub"),
        ({"base_model": "base"}, "not an adapter"),
        ({"template_date": "2027-02-30"}, "template_date is '2027-02-30'"),
    ],
)
def test_inapplicable_option_is_rejected(base, options, message):
    with pytest.raises(InputError, match=message):
        train_run(base, **options)
