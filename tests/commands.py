"""Command lines of small jobs, and assertions on their output."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.exact import TEXTS, format_judge_name
from tests.judges import strongly_cyclic
from tests.preference.tasks import build_game_pairs, save_backbone


def build_train_command(model, *flags, prompts=TEXTS[1:21]):
    """Write the prompts, and return a command that trains into `./run`."""
    Path("prompts.json").write_text(json.dumps(prompts))
    return [
        *("train", f"--model_name_or_path={model}", f"--preference_model={format_judge_name(strongly_cyclic)}"),
        *("--dataset_name=prompts.json", "--output_dir=run", "--max_completion_length=3", "--num_markov_steps=2"),
        *("--learning_rate=2e-3", "--disable_tqdm", *flags),
    ]


def build_preference_command(*flags):
    """Write the pairs and the backbone, and return a command that trains into `./judge`."""
    Path("pairs.json").write_text(json.dumps(build_game_pairs(range(31))))
    inputs = [f"--model_name_or_path={save_backbone(Path('bert'), 'bert')}", "--dataset_name=pairs.json"]
    return ["train-preference", *inputs, "--output_dir=judge", "--learning_rate=2e-3", "--disable_tqdm", *flags]


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def assert_same_run(actual, expected, tolerance=1e-6):
    actual_weights, expected_weights = (load_file(Path(run, "adapter_model.safetensors")) for run in (actual, expected))
    assert max(weight.abs().max() for name, weight in expected_weights.items() if "lora_B" in name) > 1e-3
    torch.testing.assert_close(actual_weights, expected_weights, atol=tolerance, rtol=0)
    metrics = [
        [
            {key: value for key, value in row.items() if key != "seconds" and value is not None}
            for row in read_metrics(run)
        ]
        for run in (actual, expected)
    ]
    torch.testing.assert_close(*metrics, atol=1e-4, rtol=0)
