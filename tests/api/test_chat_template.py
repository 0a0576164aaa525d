"""`chat_template_kwargs` and `chat_template_path`, from training to each command that uses the result."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from mchf_llm import InputError, MCHFConfig, export, load_preference_model
from mchf_llm.cli.main import main
from mchf_llm.policy.chat_template import TemplateOptions
from mchf_llm.policy.policy import Policy
from tests.commands import build_preference_command, build_train_command
from tests.data.test_chat import build_chat_tokenizer
from tests.exact import format_judge_name
from tests.judges import transitive

TEMPLATE = "{{ messages[0].content }}{{ 'bb' if is_long else 'c' }}"
FLAGS = ["--chat_template_path=template.jinja", '--chat_template_kwargs={"is_long": true}']
CHAT = [{"role": "user", "content": "a"}]


@pytest.fixture(autouse=True)
def template_file(isolated_directories):
    Path("template.jinja").write_text(TEMPLATE)


@pytest.fixture
def sampled_prompts(monkeypatch):
    """The set of the prompts that any model is sampled on."""
    texts, generate = set(), Policy.generate

    def generate_and_record(policy, prompts, *arguments):
        texts.update(policy.tokenizer.batch_decode(prompts))
        return generate(policy, prompts, *arguments)

    monkeypatch.setattr(Policy, "generate", generate_and_record)
    return texts


def render_saved_template(directory, **variables):
    return AutoTokenizer.from_pretrained(directory).apply_chat_template(CHAT, tokenize=False, **variables)


def test_later_commands_use_the_options_of_the_run(enumerable_model, sampled_prompts):
    def list_prompts(command, model, *flags):
        sampled_prompts.clear()
        inputs = [f"--model_name_or_path={model}", f"--preference_model={format_judge_name(transitive)}"]
        assert (
            main(
                [
                    command,
                    *inputs,
                    "--dataset_name=prompts.json",
                    "--max_completion_length=2",
                    "--num_generations=3",
                    *flags,
                ]
            )
            == 0
        )
        shutil.rmtree("runs", ignore_errors=True)
        return sorted(sampled_prompts)

    assert main(build_train_command(enumerable_model, *FLAGS, "--num_markov_steps=1", prompts=["a"])) == 0
    assert sampled_prompts == {"abb"}
    assert list_prompts("diagnose", enumerable_model, *FLAGS) == ["abb"]
    Path("template.jinja").unlink()
    shutil.copytree("run/step-1", "copied")
    export("run", "exported")
    for model in ("run", "copied", "exported"):
        assert list_prompts("sample", model) == ["abb"]
    assert list_prompts("evaluate", "run", f"--starting_model={enumerable_model}") == ["abb"]
    for command in ("sample", "evaluate"):
        assert list_prompts(command, "run", "--chat_template_kwargs={is_long: false}") == ["ac"]
    assert render_saved_template("exported") == "abb"
    assert render_saved_template("exported", is_long=False) == "ac"
    assert main(["export", "run", "--output_dir=short", "--chat_template_kwargs={is_long: false}"]) == 0
    assert list_prompts("evaluate", "short") == ["ac"]


def test_run_resumes_after_its_template_moves_but_not_after_it_changes(enumerable_model, capsys):
    command = build_train_command(enumerable_model, *FLAGS, "--num_markov_steps=1", prompts=["a"])
    assert main(command) == 0
    shutil.copy("template.jinja", "moved.jinja")
    assert main([*command, "--chat_template_path=moved.jinja"]) == 0
    Path("template.jinja").write_text(TEMPLATE + "{# edited #}")
    assert main(command) != 0
    assert "with another chat_template" in capsys.readouterr().err


def test_recipe_and_dry_run_apply_the_options(enumerable_model, capsys):
    Path("recipe.yaml").write_text("chat_template_path: template.jinja\nchat_template_kwargs:\n  is_long: true")
    assert main(build_train_command(enumerable_model, "--config=recipe.yaml", "--dry_run", prompts=["a"])) == 0
    assert "'abb'" in capsys.readouterr().out


def test_preference_model_keeps_its_template(enumerable_model):
    Path("pairs.json").write_text(json.dumps([{"prompt": prompt, "chosen": "b", "rejected": "c"} for prompt in "ab"]))
    inputs = [f"--model_name_or_path={enumerable_model}", "--dataset_name=pairs.json", "--output_dir=judge"]
    assert main(["train-preference", *inputs, *FLAGS, "--disable_tqdm"]) == 0
    encoder = load_preference_model("judge").encoder
    assert encoder.tokenizer.decode(encoder.encode("a", "c").ids) == "abbc</s>"


def test_encoder_backbone_rejects_the_options(capsys):
    assert main(build_preference_command(*FLAGS)) != 0
    assert "the backbone is an encoder" in capsys.readouterr().err


@pytest.mark.parametrize("value", ["é '%}\n\\", {"nested": {"list": [1e-9, None, True]}}])
def test_variable_keeps_its_value(value):
    tokenizer = TemplateOptions("{{ value | tojson }}", {"value": value}).apply_to(build_chat_tokenizer(None))
    assert json.loads(tokenizer.apply_chat_template(CHAT, tokenize=False)) == value


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat_template_kwargs": {"enable_thinkng": False}}, "has no such variable"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, "write false without quotes"),
        ({"chat_template_kwargs": "enable_thinking=false"}, "must be a mapping"),
        ({"chat_template_kwargs": {"messages": []}}, "is reserved"),
        ({"chat_template_path": "missing.jinja"}, "cannot read chat_template_path"),
        ({"chat_template_path": "invalid.jinja"}, "cannot be rendered"),
        ({"chat_template_path": "constant.jinja"}, "omits the user's message"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    Path("invalid.jinja").write_text("{% if %}")
    Path("constant.jinja").write_text("text")
    with pytest.raises(InputError, match=message):
        TemplateOptions.from_config(MCHFConfig("run", **options)).configure_tokenizer(build_chat_tokenizer("qwen3"))
