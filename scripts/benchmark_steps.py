"""Compare the CPU time of eight Markov steps of one update with that of one step of eight updates.

Both runs use the same prompts once. Loading and evaluation are excluded.
"""

import argparse
import gc
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch

from mchf_llm import MCHFConfig, MCHFTrainer
from mchf_llm.training.loop import run_markov_steps
from mchf_llm.training.proposals import PROPOSALS

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.exact import TEXTS, save_model
from tests.judges import strongly_cyclic

UPDATE_COUNT = 8


def measure_cpu_seconds(model: str | Path, proposal: Any, step_count: int, args: argparse.Namespace) -> float:
    prompts = TEXTS[1 : 1 + UPDATE_COUNT * args.batch_size]
    with TemporaryDirectory() as output_directory:
        config = MCHFConfig(
            output_directory,
            num_markov_steps=step_count,
            prompts_per_step=len(prompts) // step_count,
            per_device_train_batch_size=args.batch_size,
            max_completion_length=args.max_completion_length,
            proposal=proposal,
            num_eval_prompts=0,
            fit_validation_fraction=0,
            disable_tqdm=True,
        )
        trainer = MCHFTrainer(model, strongly_cyclic, config, prompts)
        start_time = time.process_time()
        *_, rows = run_markov_steps(trainer.step_runner, trainer.policy, config, lambda step: {}, [])
        seconds = time.process_time() - start_time
    assert sum(row["updates"] for row in rows) == UPDATE_COUNT
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="A path or a Hub id. By default, the tests' enumerable model.")
    parser.add_argument("--proposals", nargs="+", choices=list(PROPOSALS), default=list(PROPOSALS))
    parser.add_argument("--batch_size", type=int, choices=range(1, 5), default=4, help="Prompts per update.")
    parser.add_argument("--max_completion_length", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3, help="The median of this many runs is reported.")
    args = parser.parse_args()
    torch.set_num_threads(1)
    gc.freeze()
    with TemporaryDirectory() as directory:
        model = args.model or save_model(Path(directory))
        for proposal in args.proposals:
            one_step, eight_steps = (
                median(measure_cpu_seconds(model, proposal, step_count, args) for _ in range(args.repeats))
                for step_count in (1, UPDATE_COUNT)
            )
            ratio = eight_steps / one_step
            print(
                f"{proposal}: one step {one_step:.2f} s, eight steps {eight_steps:.2f} s, ratio {ratio:.1f}", flush=True
            )


if __name__ == "__main__":
    main()
