"""Time mchf-llm and its baselines in turn on equal workloads. Model loading is excluded."""

import argparse
import gc
import json
import os
import platform
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

from mchf_llm.report.console.text import format_table

from benchmarks.cases import CASES, CPU_CASES, SHAPES, Case

COLUMN_FORMATS = {
    **dict.fromkeys(("seconds", "sample", "score", "train", "gigabytes"), ".2f"),
    **{"tokens_per_second": ",.0f", "compile": ".0f", "fraction_of_peak": ".0%"},
}


def measure_side(side: str, case: Case) -> dict[str, Any]:
    """Return the median of each metric over the repeats."""
    import torch

    from benchmarks.timing import get_peak_gigabytes

    module, function = side.split(".")
    if "mchf" in function:
        torch.backends.mkldnn.enabled = case.onednn  # type: ignore[assignment]
    if torch.accelerator.is_available():
        torch.compiler.reset()
        gc.collect()
        torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(sys.stderr):
        samples = getattr(import_module(f"benchmarks.{module}"), function)(replace(case, output_directory=directory))
    medians = {name: median(sample[name] for sample in samples) for name in samples[0]}
    details = {"samples": [sample["seconds"] for sample in samples], "gigabytes": get_peak_gigabytes()}
    return {"side": function.removeprefix("time_"), **medians, **details}


def describe_machine() -> dict[str, Any]:
    import torch

    from mchf_llm import MachineConfig
    from mchf_llm.runs.directory import get_library_versions

    from benchmarks.timing import measure_matmul_flops

    return {
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else platform.machine(),
        "has_accelerator": torch.accelerator.is_available(),
        "threads": torch.get_num_threads(),
        "dtype": str(MachineConfig().dtype),
        "matmul_flops": measure_matmul_flops(),
        "versions": get_library_versions(),
    }


def create_worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"))


def run_case(case: Case, machine: dict[str, Any], shared_worker: ProcessPoolExecutor) -> dict[str, Any]:
    """A process's peak memory cannot be reset, so on a CPU each side has its own. A GPU's can."""
    sides = []
    for name in case.sides:
        with create_worker() as own_worker:
            worker = shared_worker if machine["has_accelerator"] else own_worker
            sides.append(worker.submit(measure_side, name, case).result())
    mchf, *peers = sides
    for side in sides if "operations" in mchf else []:
        side["fraction_of_peak"] = mchf["operations"] / side["seconds"] / machine["matmul_flops"]
    result = {"case": asdict(case), "sides": sides}
    if peers:
        peer = min(peers, key=lambda side: side["seconds"])
        result |= {"speed_up": peer["seconds"] / mchf["seconds"], "memory_ratio": mchf["gigabytes"] / peer["gigabytes"]}
    return result


def format_result(name: str, result: dict[str, Any]) -> str:
    columns = [key for key in COLUMN_FORMATS if key in result["sides"][0]]
    rows = [
        [side["side"], *(format(side[key], COLUMN_FORMATS[key]) if key in side else "-" for key in columns)]
        for side in result["sides"]
    ]
    ratios = "\n{speed_up:.2f} times as fast, in {memory_ratio:.2f} of the memory" if "speed_up" in result else ""
    return format_table([[name, *(key.replace("_", " ") for key in columns)], *rows]) + ratios.format(**result)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=list(CPU_CASES), metavar="CASE", help=f"Of {', '.join(CASES)}.")
    add("--shape", help=f"Random weights for the language model: {', '.join(SHAPES)}, or a directory with config.json.")
    add("--prompts", type=int, help="Prompts per step.")
    add("--repeats", type=int, help="Timing samples per side.")
    add("--prompt_file", help="Real prompts, for mixed and sampling. Default: the quickstart's.")
    add("--pair_file", help="Pairs, for the preference cases. Default: the quickstart's.")
    add("--peer_checkpointing", action="store_true", help="Activation checkpointing, for a baseline that does not fit.")
    add("--no_onednn", action="store_true", help="Use MKL for mchf-llm too, to show the effect of oneDNN.")
    add("--proposal", choices=("mixture", "policy"), help="mchf-llm's proposal. Default: mixture.")
    add("--no_compile", action="store_true", help="Leave mchf-llm's layers uncompiled in the GPU cases.")
    add("--json", type=Path, metavar="FILE", help="Write every metric to this file.")
    return parser.parse_args()


def configure_case(name: str, args: argparse.Namespace) -> Case:
    case = CASES[name]
    overrides = {
        key: value
        for key in ("shape", "prompts", "repeats", "peer_checkpointing", "proposal")
        if (value := vars(args)[key])
    }
    data = args.pair_file if case.sides[0].startswith("preference") else args.prompt_file
    return replace(
        case, onednn=not args.no_onednn, compile=case.compile and not args.no_compile, data=data, **overrides
    )


def main() -> None:
    args = parse_arguments()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with create_worker() as worker:
        machine, cases = worker.submit(describe_machine).result(), {}
        gigaflops = machine["matmul_flops"] / 1e9
        print(
            f"{machine['device']}, {machine['threads']} threads, {machine['dtype']}: {gigaflops:,.0f} GFLOP/s in matmul"
        )
        for name in args.cases:
            cases[name] = run_case(configure_case(name, args), machine, worker)
            print(f"\n{format_result(name, cases[name])}", flush=True)
            if args.json:
                args.json.write_text(
                    json.dumps({"machine": machine, "cases": cases}, indent=2) + "\n", encoding="utf-8"
                )


if __name__ == "__main__":
    main()
