"""Uploads and downloads through the real client, against a mock Hub."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from mchf_llm import export, load_preference_model
from mchf_llm.cli.main import main
from tests.commands import build_preference_command, build_train_command, read_files, read_metrics
from tests.exact import compute_distribution, compute_step_distribution, save_adapter
from tests.integrations.hub_server import ACCOUNT, TOKEN, build_repository
from tests.report.test_provenance import mark_one_eval_prompt_as_trained

REPO = f"{ACCOUNT}/run"
STEP_FILES = [
    "README.md", "adapter_config.json", "adapter_model.safetensors", "generation_config.json", "metrics.jsonl",
    "tokenizer.json", "tokenizer_config.json",
]  # fmt: skip


@pytest.fixture
def stored_run():
    shutil.copytree(Path(__file__).parents[1] / "stored/format-1", ".", dirs_exist_ok=True)


def push_with_record(hub, directory, **overrides):
    """Push a stored directory with `overrides` in its record, and return the files of the last commit."""
    path = Path(directory, "run.json" if directory == "run" else "training.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))
    assert main(["push", directory]) == 0
    return {
        name: content.decode(errors="replace")
        for name, content in hub.repos[f"{ACCOUNT}/{directory}"].uploads[-1].items()
    }


def run_snippet(card):
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], namespace := {})
    return namespace


def test_pushed_tokenizer_has_the_template_options_of_the_run(hub, enumerable_model):
    Path("template.jinja").write_text("{{ messages[0].content }}{{ suffix }}")
    flags = ["--chat_template_path=template.jinja", "--chat_template_kwargs={suffix: bb}", "--num_markov_steps=1"]
    assert main(build_train_command(enumerable_model, *flags, prompts=["a"])) == 0
    assert main(["push", "run"]) == 0
    chat = [{"role": "user", "content": "a"}]
    assert AutoTokenizer.from_pretrained(REPO).apply_chat_template(chat, tokenize=False) == "abb"


def test_each_step_is_pushed_privately_under_its_tag_with_the_same_distribution(hub, enumerable_model):
    assert (
        main(build_train_command(enumerable_model, "--push_to_hub", f"--hub_token={TOKEN}", "--temperature=0.7")) == 0
    )
    repo = hub.repos[REPO]
    Path(enumerable_model.name).symlink_to(enumerable_model)
    assert repo.private
    assert list(repo.tags) == ["step-1", "step-2"]
    assert [sorted(files) for files in repo.uploads] == [STEP_FILES] * 2
    assert not any(
        TOKEN.encode() in content for files in (*repo.uploads, read_files("run")) for content in files.values()
    )

    for step, files in enumerate(repo.uploads, start=1):
        card = files["README.md"].decode()
        assert ModelCard(card).data.library_name == "peft"
        assert str(Path.cwd()) not in card
        assert f"| {step} | {json.loads(files['metrics.jsonl'].splitlines()[-1])['win_rate']:.3f} (" in card
        model = run_snippet(card)["model"]
        torch.testing.assert_close(
            compute_distribution(model, "cab"), compute_step_distribution(enumerable_model, Path("run"), step, "cab")
        )
    config = model.generation_config
    assert (config.temperature, config.top_k, config.max_new_tokens, config.eos_token_id) == (0.7, 0, None, [0])
    torch.testing.assert_close(
        compute_distribution(AutoPeftModelForCausalLM.from_pretrained(REPO), "cab"), compute_distribution(model, "cab")
    )


def test_main_branch_follows_the_selected_step(hub, enumerable_model):
    command = build_train_command(enumerable_model, "--push_to_hub", "--metric_for_best_model=kl", prompts=["a", "b"])
    assert main(command) == 0
    kl_by_step = {row["step"]: row["kl"] for row in read_metrics("run")}
    select_first = ["--load_best_model_at_end", f"--greater_is_better={kl_by_step[1] > kl_by_step[2]}"]
    for flags, step, commit_count in ((select_first, 1, 3), (select_first, 1, 3), ([], 2, 4)):
        assert main([*command, *flags]) == 0
        uploads = hub.repos[REPO].uploads
        assert len(uploads) == commit_count
        assert (
            uploads[-1]["adapter_model.safetensors"] == Path(f"run/step-{step}/adapter_model.safetensors").read_bytes()
        )
        assert f"This is step {step};" in uploads[-1]["README.md"].decode()
    assert list(hub.repos[REPO].tags) == ["step-1", "step-2"]


@pytest.mark.parametrize("failing_path", ["/create", "/commit/", "/tag/"])
def test_service_failure_keeps_the_run_and_a_retry_completes_the_push(hub, enumerable_model, capsys, failing_path):
    hub.failing_paths.append(failing_path)
    assert main(build_train_command(enumerable_model, "--push_to_hub")) == 75
    assert "`mchf push run --hub_model_id" in capsys.readouterr().err.splitlines()[-1]
    assert Path("run/step-2/adapter_model.safetensors").exists()
    assert Path("run/report.html").exists()
    hub.failing_paths.clear()
    assert main(["push", "run"]) == main(["push", "run"]) == 0
    assert len(hub.repos[REPO].uploads) == len(hub.repos[REPO].tags) == 2


@pytest.mark.parametrize(
    ("existing", "token", "cause"),
    [
        (build_repository(private=False), TOKEN, "is public"),
        (build_repository(tags=["step-1"]), TOKEN, "step-1 from another source"),
        (build_repository(files={"model.safetensors": b""}), TOKEN, "model.safetensors from another source"),
        (build_repository(), "hf_wrong", "status 401"),
    ],
)
def test_unusable_repository_is_rejected_before_training(hub, enumerable_model, capsys, existing, token, cause):
    hub.repos[REPO] = existing
    assert main(build_train_command(enumerable_model, "--push_to_hub", f"--hub_token={token}")) == 2
    assert cause in capsys.readouterr().err
    assert not existing.uploads
    assert not read_files("run")


def test_pools_and_public_visibility_are_opt_in(hub, enumerable_model, tmp_path):
    assert main(build_train_command(save_adapter(enumerable_model, tmp_path / "sft"))) == 0
    assert not hub.repos
    assert main(["push", "run", "--hub_model_id=team/open", "--hub_private_repo=false", "--hub_include_pools"]) == 0
    first, second, *pools = (repo := hub.repos["team/open"]).uploads
    assert not repo.private
    assert sorted(second) == STEP_FILES
    assert list(map(list, pools)) == [["pools/step-1.parquet"], ["pools/step-2.parquet"]]
    assert sorted(first.keys() - second.keys()) == ["starting-model/config.json", "starting-model/model.safetensors"]
    assert not any(str(tmp_path).encode() in content for files in repo.uploads for content in files.values())
    trained = compute_distribution(AutoPeftModelForCausalLM.from_pretrained("run"), "cab")
    torch.testing.assert_close(compute_distribution(run_snippet(second["README.md"].decode())["model"], "cab"), trained)
    Path("run").rename("moved")
    for source, output_directory in (("team/open", "from-hub"), ("moved", "from-moved")):
        torch.testing.assert_close(
            compute_distribution(AutoModelForCausalLM.from_pretrained(export(source, output_directory)), "cab"), trained
        )


def test_private_push_omits_the_path_of_a_local_base_model(hub, enumerable_model):
    """A private repository can be made public later, with its history."""
    assert main(build_train_command(enumerable_model, "--push_to_hub", "--num_markov_steps=1")) == 0
    [files] = hub.repos[REPO].uploads
    assert not any(str(enumerable_model.parent).encode() in content for content in files.values())
    Path(enumerable_model.name).symlink_to(enumerable_model)
    model = run_snippet(files["README.md"].decode())["model"]
    torch.testing.assert_close(
        compute_distribution(model, "cab"), compute_distribution(AutoPeftModelForCausalLM.from_pretrained("run"), "cab")
    )


def test_hub_base_model_is_in_the_card_metadata(hub, enumerable_model):
    hub.repos["maker/tiny"] = build_repository()
    hub.repos["maker/tiny"].commits["1" * 40] = {path.name: data for path, data in read_files(enumerable_model).items()}
    assert (
        main(build_train_command("maker/tiny", "--push_to_hub", "--hub_private_repo=false", "--num_markov_steps=1"))
        == 0
    )
    assert json.loads(hub.repos[REPO].uploads[0]["adapter_config.json"])["base_model_name_or_path"] == "maker/tiny"
    card = hub.repos[REPO].uploads[0]["README.md"].decode()
    assert ModelCard(card).data.base_model == "maker/tiny"
    assert "1" * 40 in card
    assert not torch.equal(
        compute_distribution(run_snippet(card)["model"], "cab"),
        compute_distribution(AutoModelForCausalLM.from_pretrained("maker/tiny"), "cab"),
    )


def test_pushed_preference_model_gives_the_same_utilities(hub):
    assert main(build_preference_command("--push_to_hub")) == 0
    [files] = (repo := hub.repos[f"{ACCOUNT}/judge"]).uploads
    assert repo.private
    assert sorted(files) == [
        "README.md",
        "config.json",
        "head.safetensors",
        "metrics.json",
        "model.safetensors",
        "preference_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ]
    judges = run_snippet(files["README.md"].decode())["judge"], load_preference_model("judge")
    torch.testing.assert_close(*(judge.utilities("go", ["rock", "paper"]) for judge in judges))


@pytest.mark.parametrize(("name", "cause"), [("maker/gated", "it is gated"), ("maker/absent", "maker/absent")])
def test_inaccessible_model_gives_a_one_line_error(hub, capsys, name, cause):
    assert main(build_train_command(name)) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert not Path("run").exists()


@pytest.mark.usefixtures("stored_run")
@pytest.mark.parametrize("directory", ["run", "preference"])
@pytest.mark.parametrize(
    ("exists_on_hub", "recorded_ids", "is_hub_id"),
    [
        (False, None, False),
        (True, None, True),
        (True, [], False),
        (False, ["acme/base", "acme/tickets", "acme/judge"], True),
    ],
)
def test_card_has_hub_ids_only_for_inputs_from_the_hub(hub, directory, exists_on_hub, recorded_ids, is_hub_id):
    """None of the names is a path in the working directory of the push."""
    if exists_on_hub:
        hub.repos |= {name: build_repository() for name in ("acme/base", "acme/tickets", "acme/judge")}
    inputs = {"dataset": "acme/tickets"} | ({} if recorded_ids is None else {"hub_ids": recorded_ids})
    if directory == "run":
        inputs |= {"base_model": "acme/base", "preference_model": "llm:acme/judge"}
        for path in Path("run").glob("step-*/adapter_config.json"):
            path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": "acme/base"}))
    else:
        inputs["backbone"] = "acme/base"
    files = push_with_record(hub, directory, **inputs)
    metadata = ModelCard(files["README.md"]).data
    assert (metadata.base_model, metadata.datasets) == (("acme/base", ["acme/tickets"]) if is_hub_id else (None, None))
    assert any("acme" in content for content in files.values()) == is_hub_id
    assert ("acme/judge" in files["README.md"]) == (is_hub_id and directory == "run")


@pytest.mark.usefixtures("stored_run")
@pytest.mark.parametrize("directory", ["run", "preference"])
def test_file_names_cannot_inject_markdown_into_the_card(hub, directory):
    name = "a`|![x](y)\n# <b>.jsonl"
    keys = ("dataset", "base_model", "backbone", "preference_model", "eval_preference_model", "method")
    card = ModelCard(push_with_record(hub, directory, **dict.fromkeys(keys, name))["README.md"]).text
    escaped = r"`a\x60\x7c![x](y)\n# <b>.jsonl`"
    assert escaped in card
    assert "![x]" not in card.replace(escaped, "")


@pytest.mark.usefixtures("stored_run")
def test_card_does_not_call_trained_prompts_held_out(hub):
    mark_one_eval_prompt_as_trained(Path("run"))
    card = push_with_record(hub, "run")["README.md"]
    assert "held-out prompts" not in card
    assert "1 of the 2 evaluation prompts" in card
