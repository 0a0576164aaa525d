"""Kill training with SIGKILL at random moments, and check that each run resumes to the uninterrupted result.

Workers are forked after the imports, so that the kills interrupt training rather than start-up. Runs on the CPU.
"""

import argparse
import gc
import json
import os
import random
import socket
import sys
import time
from collections import Counter
from itertools import count, cycle, product
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "CUDA_VISIBLE_DEVICES": ""}

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

import mchf_llm.baselines.dpo
import mchf_llm.baselines.rloo
import mchf_llm.cli.train
import mchf_llm.cli.train_preference
import mchf_llm.report.plots  # noqa: F401
from mchf_llm.cli.main import main as run_cli

JOBS = ("mchf", "nlhf", "dpo", "rloo", "preference")
TOLERANCE = 1e-6
MAX_RUN_SECONDS = 300
WORDS = ["a", "b", "c"]


def compute_utilities(prompt: str, responses: list[str]) -> torch.Tensor:
    """A reward for the word b, plus a preference cycle among lengths."""
    rewards, lengths = (torch.tensor([float(text.count(part)) for text in responses]) for part in ("b", " "))
    return rewards - rewards[:, None] + torch.sin(2 * (lengths - lengths[:, None]))


def build_command(job: str, directory: Path) -> list[str]:
    """Save a tiny model and its data, and return a command with several shards and a checkpoint after every update."""
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(["</s>", *WORDS])}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(
        directory / "model"
    )
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=4, bos_token_id=None, eos_token_id=0, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(directory / "model")
    prompts = [" ".join(words) for words in product(WORDS, repeat=3)]
    pairs = [{"prompt": prompt, "chosen": f"b {prompt}", "rejected": f"c {prompt}"} for prompt in prompts]
    (directory / "data.json").write_text(json.dumps(pairs if job == "preference" else prompts))
    flags = [
        f"--model_name_or_path={directory / 'model'}",
        f"--dataset_name={directory / 'data.json'}",
        "--disable_tqdm",
    ]
    flags += ["--checkpoint_seconds=0", "--num_train_epochs=2", "--learning_rate=2e-3"]
    if job == "preference":
        return ["train-preference", *flags, "--per_device_train_batch_size=4"]
    flags += [f"--method={job}", f"--preference_model={__file__}:compute_utilities", "--max_completion_length=4"]
    return ["train", *flags, "--prompts_per_step=11", "--per_device_train_batch_size=2", "--cache_tokens=150"]


def _run_worker(command: list[str], log: Path, environment: dict[str, str]) -> None:
    os.environ |= environment
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    sys.exit(run_cli(command))


def run_command(command: list[str], output: Path, process_count: int, timeout: float = MAX_RUN_SECONDS) -> bool:
    """Return whether the command finished within `timeout` seconds. Otherwise it is killed."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        group = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(listener.getsockname()[1]),
            "WORLD_SIZE": str(process_count),
        }
    ranks = (
        [group | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(process_count)]
        if process_count > 1
        else [{}]
    )
    command, log = [*command, f"--output_dir={output}"], output.with_suffix(".log")
    workers = [get_context("fork").Process(target=_run_worker, args=(command, log, rank)) for rank in ranks]
    deadline = time.monotonic() + timeout
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(max(0, deadline - time.monotonic()))
    exit_codes = [worker.exitcode for worker in workers]
    for worker in workers:
        worker.kill()
    for worker in workers:
        worker.join()
    if any(exit_codes) or (None in exit_codes and timeout == MAX_RUN_SECONDS):
        sys.exit(f"{output.name} ended with {exit_codes}:\n{log.read_text()[-3000:]}")
    return None not in exit_codes


def infer_stage(output: Path) -> str:
    """Infer from its files the stage at which a run was killed."""
    patterns = {
        "writing a file": "**/.*.unfinished",
        "training": "**/checkpoint-*",
        "with a complete pool": "*.unfinished/pool.parquet",
        "sampling or judging": "*.unfinished/**/*.parquet",
        "between steps or evaluating": "step-*",
    }
    return next(
        (stage for stage, pattern in patterns.items() if any(output.glob(pattern))), "before any progress was saved"
    )


def compute_max_weight_difference(output: Path, expected: Path) -> float:
    """Also exit if the two directories differ in their file names, and raise if they differ in their metrics."""
    names = [
        sorted(str(path.relative_to(directory)) for path in directory.rglob("*")) for directory in (output, expected)
    ]
    if names[0] != names[1]:
        sys.exit(f"{output.name} has other files: {set(names[0]) ^ set(names[1])}")
    for path in expected.glob("metrics.json*"):
        texts = [file.read_text() for file in (path, output / path.name)]
        rows = [map(json.loads, text.splitlines() if path.suffix == ".jsonl" else [text]) for text in texts]
        for expected_row, actual_row in zip(*rows, strict=True):
            torch.testing.assert_close(actual_row | {"seconds": 0}, expected_row | {"seconds": 0}, atol=1e-5, rtol=1e-5)
    files = [
        (load_file(path), load_file(output / path.relative_to(expected))) for path in expected.rglob("*.safetensors")
    ]
    return max(float((a[name] - b[name]).abs().max()) for a, b in files for name in a if a[name].numel())


def run_trial(directory: Path, jobs: list[str], process_count: int, kill_count: int, generator: random.Random) -> float:
    """Cycle through `jobs`, killing each run up to three times. Return the largest weight difference."""
    commands, durations, stages, max_difference = {}, {}, Counter[str](), 0.0
    for run_number, job in zip(count(1), cycle(jobs)):
        if job not in commands:
            commands[job], started = build_command(job, directory / f"{job}-inputs"), time.monotonic()
            run_command(commands[job], directory / job, process_count)
            durations[job] = time.monotonic() - started
        output = directory / f"{job}-{run_number}"
        for attempt in range(1, min(3, kill_count - stages.total()) + 1):
            if run_command(commands[job], output, process_count, generator.uniform(0, durations[job] / attempt)):
                break
            stages[infer_stage(output)] += 1
        run_command(commands[job], output, process_count)
        max_difference = max(max_difference, compute_max_weight_difference(output, directory / job))
        if stages.total() == kill_count:
            break
    summary = f"{process_count} process(es): {kill_count} kills in {run_number} runs"
    print(f"{summary}; weights differ by at most {max_difference:.1e}")
    print("".join(f"  {total:3} {stage}\n" for stage, total in stages.most_common()), flush=True)
    return max_difference


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="Number of kills per process count.")
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    gc.freeze()
    generator, differences = random.Random(args.seed), []
    for process_count in args.processes:
        with TemporaryDirectory() as directory:
            differences.append(run_trial(Path(directory), args.jobs, process_count, args.kills, generator))
    return int(not max(differences) <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
