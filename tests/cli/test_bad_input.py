"""Invalid input to any command gives a one-line error that names the cause, and modifies no file."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from mchf_llm.cli.main import COMMANDS, main
from tests.commands import read_files
from tests.exact import format_judge_name, save_adapter, save_prompts
from tests.judges import strongly_cyclic
from tests.preference.tasks import build_game_pairs
from tests.tiny import build_language_model

FILES = {
    "empty.jsonl": "",
    "broken.yaml": "beta: [",
    "typo.yaml": "num_generation: 4",
    "choice.yaml": "loss: hinge",
    "bad.py": (
        "def nan(prompt, responses): return [[float('nan')] * len(responses)] * len(responses)\n"
        "def flat(prompt, responses): return [0.0] * len(responses)\n"
        "def raises(prompt, responses): return 1 / 0\n"
    ),
    "used/notes.txt": "user data",
    "other-tool/run.json": '{"name": "user data"}',
    "newer/run.json": '{"format_version": 99, "settings": {}, "versions": {}}',
    "newer/metrics.jsonl": "{}\n",
    "pairs.json": json.dumps(build_game_pairs(range(4))),
    "long.json": json.dumps(["abc" * 1000]),
    "huge.json": json.dumps(["a" * 10_000_001]),
    "truncated.jsonl": '{"prompt": "a"}\n{"prompt": "b\n',
    "wide.csv": "0," * 3000,
    "ragged.csv": "0,1\n-1,0,2\n",
    "game.csv": "0,1\n-1,0\n",
    "remote/config.json": '{"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}',
    "remote/code.py": "open('executed', 'w')",
}
MODEL, JUDGE = "--model_name_or_path=model", f"--preference_model={format_judge_name(strongly_cyclic)}"
COMMON_FLAGS = [MODEL, JUDGE, "--dataset_name=prompts.jsonl", "--max_completion_length=3", "--disable_tqdm"]
VALID_FLAGS = {
    **dict.fromkeys(("train", "compare", "evaluate"), (*COMMON_FLAGS, "--output_dir=run")),
    **dict.fromkeys(("sample", "diagnose"), COMMON_FLAGS),
    "train-preference": [MODEL, "--dataset_name=pairs.json", "--output_dir=run"],
}
INVALID_CASES = {
    "train": [
        ("--beta=0", "beta is 0.0"),
        ("--beta=nan", "beta is nan"),
        ("--beta=high", "--beta: invalid float"),
        ("--temperature=-1", "temperature is -1.0"),
        ("--num_generations=1", "num_generations is 1"),
        ("--num_markov_steps=0", "num_markov_steps is 0"),
        ("--num_eval_prompts=2", "leaves none of the 2 distinct prompts"),
        ("--max_completion_length=99999", "max_completion_length 99999"),
        ("--method=ppo", "invalid choice: 'ppo'"),
        ("--step_size=0.5", "step_size is for nlhf"),
        ("--step_size=2", "step_size is 2.0"),
        ("--step_size=fast", "step_size is 'fast'"),
        ("--kernel_steps=0", "kernel_steps is 0"),
        ("--kernel_steps=1.5", "kernel_steps is '1.5'"),
        ("--method=sppo --kernel_steps=stationary", "sppo has no known limit"),
        ("--method=nlhf --kernel_steps=stationary --step_size=0.5", "step_size has no effect"),
        ("--stop_kl=0.01 --num_generations=2", "stop_kl needs num_generations"),
        ("--betta=1", "did you mean 'beta'"),
        ("--push_to_hub", "needs a token"),
        ("--report_to=nowhere", "nowhere"),
        ("--lora_target_modules=nothing", "nothing"),
        ("--config=missing.yaml", "cannot read the recipe missing.yaml"),
        ("--config=broken.yaml", "not valid YAML"),
        ("--config=typo.yaml", "did you mean 'num_generations'"),
        ("--config=choice.yaml", "invalid choice: 'hinge'"),
        ("--dataset_name=empty.jsonl", "empty.jsonl has no rows"),
        ("--dataset_name=missing.jsonl", "No such file"),
        ("--model_name_or_path=used", "cannot load the model"),
        ("--preference_model=used", "cannot load the preference model used"),
        ("--preference_model=bad.py", "bad.py:FUNCTION"),
        ("--preference_model=bad.py:absent", "no function 'absent'"),
        ("--preference_model=bad.py:nan", "returned NaN"),
        ("--preference_model=bad.py:flat", "returned shape"),
        ("--preference_model=bad.py:raises", "ZeroDivisionError"),
        ("--output_dir=used", "used is not empty"),
        ("--output_dir=used/notes.txt", "cannot write to output_dir"),
        ("--output_dir=other-tool", "run.json was not written by mchf-llm"),
        ("--output_dir=newer", "needs a newer mchf-llm"),
        ("--num_generations=5000", "the limit is 1,024"),
        ("--max_completion_length=1000000", "the limit is 131,072"),
        ("--checkpoint_seconds=-1", "checkpoint_seconds is -1"),
        ("--resume_from_checkpoint=run", "the same command resumes"),
        ("--push_to_hub --hub_model_id=a/b/c", "cannot name a repository"),
        ("--method=rloo --use_vllm", "remove use_vllm"),
        ("--use_vllm --vllm_server_base_url=nowhere", "vllm_server_base_url is malformed"),
        ("--use_vllm --vllm_server_base_url=http://me:secret@127.0.0.1", "no password"),
        ("--dataset_name=long.json", "the model's context of 2048"),
        ("--dataset_name=huge.json", "the limit is 10,000,000"),
        ("--preference_model=model", "not a preference model"),
        ("--model_name_or_path=maker/absent", "maker/absent"),
        ("--preference_model=runs/absent/judge", "no such directory"),
        ("--model_name_or_path=remote", "code of its own"),
        ("--model_name_or_path=pickled", "never unpickled"),
        ("--model_name_or_path=for-narrower", "is for another base"),
        ("--model_name_or_path=for-deeper", "is for another base"),
        ("--model_name_or_path=adapter --load_in_4bit", "`mchf export` it"),
        ("--dry_run --model_name_or_path=used", "cannot load the model"),
    ],
    "train-preference": [
        ("--cyclic_dim=1", "cyclic_dim is 1"),
        ("--max_lenght=9", "did you mean 'max_length'"),
        ("--dataset_name=prompts.jsonl", "prompts.jsonl"),
        ("--output_dir=used", "used is not empty"),
        ("--model_name_or_path=remote", "code of its own"),
    ],
    "quickstart": [
        ("--output_dir=used", "used is not empty"),
        ("--beta=-1", "beta is -1"),
        ("--baselines=dpo", "need --task majority"),
        ("--task=majority --output_dir=used", "used is not empty"),
        ("--task=majority --baselines=ppo", "baselines names 'ppo'"),
        ("--task=majority --target_kl=1", "remove target_kl=1"),
    ],
    "compare": [("--methods=ppo", "'ppo' is no method"), ("--num_eval_prompts=1 --push_to_hub", "push_to_hub")],
    "evaluate": [("--best_of=1", "best_of is [1]"), ("--model_name_or_path=absent/run", "absent/run")],
    "sample": [("--prompt=a", "either --prompt or"), ("--model_name_or_path=for-deeper", "another base")],
    "diagnose": [("--num_generations=2", "a cycle needs"), ("--preference_model=model", "not a preference model")],
    "report": [("used", "contains no run.json"), ("newer", "needs a newer mchf-llm")],
    "push": [("used", "needs a token"), ("used --hub_private_repo=maybe", "invalid choice")],
    "export": [
        ("model --output_dir=out", "no adapter to merge"),
        ("adapter --output_dir=used", "used is not empty"),
        ("adapter --output_dir=out --dtype=int8", "dtype is 'int8'"),
        ("for-narrower --output_dir=out", "another base"),
    ],
    "export-pairs": [("model --output_dir=out", "has no run.json"), ("newer --output_dir=out", "a newer mchf-llm")],
    "data": [("truncated.jsonl", "line 2"), ("pairs.json --output=used/notes.txt", "not an earlier export")],
    "solve": [("wide.csv", "the limit is 2000"), ("ragged.csv", "line 2"), ("game.csv --beta=0", "beta")],
}


@pytest.fixture(scope="module")
def inputs(enumerable_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    for name, content in FILES.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(content)
    save_prompts(directory / "prompts.jsonl", 2)
    shutil.copytree(enumerable_model, directory / "model")
    save_adapter(enumerable_model, directory / "adapter")
    shutil.copytree(directory / "adapter", directory / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save({}, directory / "pickled/adapter_model.bin")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "num_hidden_layers": 3}
    for name, changes in {"for-narrower": {}, "for-deeper": sizes}.items():
        build_language_model(vocabulary=4, **changes).save_pretrained(base := tmp_path_factory.mktemp("base"))
        shutil.copy(directory / "adapter/adapter_config.json", save_adapter(base, directory / name))
    return directory


@pytest.mark.parametrize(
    ("command", "flags", "cause"), [(name, *case) for name in COMMANDS for case in INVALID_CASES[name]]
)
def test_invalid_input_gives_a_one_line_error(inputs, monkeypatch, capsys, command, flags, cause):
    monkeypatch.chdir(inputs)
    monkeypatch.setattr("mchf_llm.config.base.get_token", lambda: None)
    before = read_files(".")
    assert main([command, *VALID_FLAGS.get(command, ()), *flags.split()]) == 2
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line.startswith(f"mchf {command}: error: ")
    assert cause in last_line
    assert read_files(".") == before
    assert not Path("executed").exists()
