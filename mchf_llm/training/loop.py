"""The Markov loop: run a step, save it and evaluate it. All state that passes between steps is on disk."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence

from transformers import TrainerCallback

from mchf_llm.policy.adapter import load_adapter
from mchf_llm.policy.policy import Policy
from mchf_llm.runs.directory import TRAINING_FILE, RunDirectory
from mchf_llm.training.config import MCHFConfig
from mchf_llm.training.kl_control import KLController
from mchf_llm.training.step import Method, Metrics, Step
from mchf_llm.utils.atomic_io import read_json, write_into_directory, write_json
from mchf_llm.utils.distributed import broadcast_object

logger = logging.getLogger(__name__)


def run_markov_steps(
    method: Method,
    policy: Policy,
    args: MCHFConfig,
    evaluate_step: Callable[[int], Metrics],
    callbacks: Sequence[TrainerCallback],
    kl_controller: KLController | None = None,
) -> Iterator[list[Metrics]]:
    """Run the remaining steps, and yield the metrics rows so far after each, and once on resuming.

    At every yield the policy is that of the last row, and that step is saved.
    """
    run_directory = RunDirectory(args.output_dir)
    rows, finished_steps = broadcast_object(args, (run_directory.read_metrics(), run_directory.list_finished_steps()))
    if rows:
        logger.info("%s holds %d of %d steps.", run_directory.path, len(rows), args.num_markov_steps)
        load_adapter(policy.model, run_directory.get_step_path(len(rows)))
        yield rows
    for number in range(len(rows) + 1, args.num_markov_steps + 1):
        if rows and args.stop_kl is not None and rows[-1]["step_kl"] < args.stop_kl:
            logger.info("Stopping: step_kl is %.3f, below stop_kl=%g.", rows[-1]["step_kl"], args.stop_kl)
            return
        if number in finished_steps:
            load_adapter(policy.model, run_directory.get_step_path(number))
            training_metrics = read_json(run_directory.get_training_path(number))["metrics"]
        else:
            update_offset = sum(row["updates"] for row in rows)
            beta = kl_controller.choose_beta(rows) if kl_controller else args.beta
            step = Step(number, run_directory.get_unfinished_step_path(number), update_offset, callbacks, beta)
            training_metrics = _run_and_save_step(method, policy, args, step, kl_controller)
        if args.process_index == 0:
            run_directory.finish_step(number)
        rows = [*rows, broadcast_object(args, {"step": number, **evaluate_step(number), **training_metrics})]
        if args.process_index == 0:
            run_directory.write_metrics(rows)
        yield rows


def _run_and_save_step(
    method: Method, policy: Policy, args: MCHFConfig, step: Step, kl_controller: KLController | None
) -> Metrics:
    """Return the step's training metrics on rank 0, and an empty dict on other ranks."""
    start_time = time.perf_counter()
    fit, compute_metrics = method.run_step(step)
    seconds = time.perf_counter() - start_time
    kl_metrics = kl_controller.finish_step(step.number, step.beta) if kl_controller else {}
    if args.process_index > 0:
        return {}
    metrics = {
        **compute_metrics(),
        **kl_metrics,
        "loss": fit.mean_loss,
        "updates": fit.update_count,
        "seconds": seconds,
    }
    with write_into_directory(step.directory) as temporary_directory:
        policy.save_adapter(temporary_directory)
    write_json(step.directory / TRAINING_FILE, {"metrics": metrics, "history": fit.history})
    return metrics
