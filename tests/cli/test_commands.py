import io
import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from mchf_llm import MajorityJudge, MCHFConfig
from mchf_llm.cli.arguments import parse_arguments
from mchf_llm.cli.main import COMMANDS, main
from mchf_llm.cli.train import TrainInputs
from mchf_llm.config.base import declare_option
from mchf_llm.data.reading import read_comparisons, read_prompts
from mchf_llm.quickstart import DIRECTORY
from mchf_llm.quickstart.raters import RATERS
from tests.commands import build_train_command
from tests.preference.tasks import save_backbone


def test_flags_override_the_recipe():
    recipe = "beta: 2\nlearning_rate: 1e-3\nreport_to: [wandb]\nsave_strategy: no\nlr_scheduler_kwargs: {min_lr: 0.1}\n"
    Path("recipe.yaml").write_text(recipe, encoding="utf-8-sig")
    _, args = parse_arguments(
        "train",
        [TrainInputs, MCHFConfig],
        ["--beta", "3", "--config", "recipe.yaml", *build_train_command("model")[1:7]],
    )
    assert (args.beta, args.learning_rate, args.report_to) == (3, 1e-3, ["wandb"])
    assert args.lr_scheduler_kwargs == {"min_lr": 0.1}


@dataclass
class ExampleOptions:
    top_k: int = declare_option(5, "The top k.", group="Sampling")
    use_cache: bool = declare_option(True, "Reuse the cache.")
    run_label: str | None = declare_option(None, "A label.", group="Sampling")


def test_help_lists_each_option_under_its_group(capsys):
    with pytest.raises(SystemExit):
        parse_arguments("example", [ExampleOptions], ["--help"])
    sections = [" ".join(section.split()) for section in capsys.readouterr().out.split("\n\n")]
    assert sections[2:] == [
        "Sampling: --top_k TOP_K The top k. Default: 5. --run_label RUN_LABEL A label.",
        "General: --use_cache [BOOL] Reuse the cache. Default: True. --no_use_cache Same as --use_cache false.",
    ]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_prints_its_help(capsys, command):
    with pytest.raises(SystemExit, match=r"^0$"):
        main([command, "--help"])
    assert re.match(rf"usage: mchf {command} ", capsys.readouterr().out)


@pytest.mark.parametrize(
    "flags", ["--top-k=2 --no-use-cache --run-label a-b", "--top_k 2 --no_use_cache --run_label=a-b"]
)
def test_flags_accept_hyphens_and_underscores(flags):
    assert parse_arguments("example", [ExampleOptions], flags.split()) == (ExampleOptions(2, False, "a-b"),)


def test_top_level_help_does_not_import_torch():
    program = "import sys, mchf_llm.cli.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_characters_outside_the_terminal_encoding_are_escaped(tmp_path, monkeypatch):
    (tmp_path / "prompts.json").write_text('["caf\\u00e9"]')
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output := io.BytesIO(), encoding="ascii", write_through=True))
    assert main(["data", str(tmp_path / "prompts.json")]) == 0
    assert rb"caf\xe9" in output.getvalue()


def test_quickstart_runs_on_tiny_models(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs/quickstart").mkdir(parents=True)
    models = {
        "model_name_or_path": save_backbone(tmp_path / "lm", "llama"),
        "preference_backbone": save_backbone(tmp_path / "bert", "bert"),
    }
    assert main(["quickstart", *(f"--{name}={path}" for name, path in models.items()), "--prompts_per_step=8"]) == 0
    output = capsys.readouterr().out
    assert output.count("before:") == output.count("after:") == 5
    rows = Path("runs/quickstart-2/metrics.jsonl").read_text().splitlines()
    assert 0 < json.loads(rows[-1])["win_rate"] < 1
    assert json.loads(Path("runs/quickstart-2/preference/metrics.json").read_text())["eval_pairs"] > 200


def test_bundled_pairs_match_the_raters_and_contain_cycles():
    judge, pairs = MajorityJudge(RATERS), read_comparisons(DIRECTORY / "pairs.jsonl")
    wins = set()
    for prompt, a, b, p_a in pairs:
        assert judge.win_probability(judge.utilities(prompt, [b, a]))[0, 1] == p_a
        if p_a != 0.5:
            wins.add((prompt, a, b) if p_a else (prompt, b, a))
    in_cycles = {p for p, a, b in wins for q, c, d in wins if p == q and c == b and (p, d, a) in wins}
    assert len(in_cycles) >= 30
    assert not {pair.prompt for pair in pairs} & set(read_prompts(DIRECTORY / "prompts_test.jsonl"))
