"""Fitting a step's target in rounds, until its distance from the policy on held-out pool rows stops falling."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mchf_llm.chain.resampling import compute_squared_hellinger
from mchf_llm.optimization.checkpointing import get_round_directory
from mchf_llm.optimization.history import FitResult
from mchf_llm.optimization.loop import Items
from mchf_llm.policy.policy import Policy
from mchf_llm.runs.pool import Pool, PoolRow, stack_column
from mchf_llm.training.config import MCHFConfig
from mchf_llm.training.distiller import Distiller
from mchf_llm.training.sampling import shuffle_prompt_indices
from mchf_llm.training.step import Metrics, Step
from mchf_llm.training.subsampling import subsample_row
from mchf_llm.training.targets import Targets
from mchf_llm.utils.distributed import all_gather_objects, broadcast_object, iterate_rank_shards
from mchf_llm.utils.seeding import Stream, derive_seed

logger = logging.getLogger(__name__)

# Bounds the number of held-out completions in a step: 256 mixture rows at K = 8.
MAX_VALIDATION_COMPLETIONS = 4096
VALIDATION_SHARD_SIZE = 32
# Rounds stop once this many in a row fail to remove this fraction of the distance, or at the tolerance.
MAX_STALLED_ROUNDS = 2
MIN_RELATIVE_IMPROVEMENT = 0.05
DISTANCE_TOLERANCE = 1e-3


def select_validation_prompts(prompt_count: int, pool_size: int, args: MCHFConfig) -> set[int]:
    """Return the prompts that no step trains on. They are evenly spaced in the order in which steps use prompts."""
    prompts_per_step = min(args.prompts_per_step or prompt_count, prompt_count)
    fraction = min(args.fit_validation_fraction, MAX_VALIDATION_COMPLETIONS / (pool_size * prompts_per_step))
    order = shuffle_prompt_indices(prompt_count, args).tolist()
    return {index for position, index in enumerate(order) if int((position + 1) * fraction) > int(position * fraction)}


@dataclass
class _TrainingRows:
    """The rows at `positions`, each subsampled to `max_completions` if that is set."""

    rows: Items[PoolRow]
    positions: Sequence[int]
    max_completions: int | None
    seed: int

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: int) -> PoolRow:
        row = self.rows[self.positions[index]]
        return subsample_row(row, self.max_completions, (self.seed, row.prompt_index)) if self.max_completions else row


class _ValidationRows:
    """Measures the squared Hellinger distance between a policy and the target on `rows`, less the target's noise."""

    def __init__(self, rows: Sequence[PoolRow], targets: Targets, seminorm: float) -> None:
        self.rows, self.args = rows, targets.args
        self.log_proposal = stack_column(rows, "log_proposal")
        self.weights, self.noise = targets.estimate_weights_and_noise(rows, seminorm)
        self.initial_distance = self._compute_distance(stack_column(rows, "log_policy"))

    def measure_distance(self, policy: Policy, description: str) -> float:
        log_probs = []
        with policy.lockstep.synchronize_ranks():
            for shard in iterate_rank_shards(self.args, description, len(self.rows), VALIDATION_SHARD_SIZE):
                rows = self.rows[shard.start : shard.stop]
                prompt_ids, completion_ids = [row.prompt_ids for row in rows], [row.completion_ids for row in rows]
                log_probs += policy.score_completions(prompt_ids, completion_ids).tolist()
        return self._compute_distance(torch.tensor(all_gather_objects(self.args, log_probs), dtype=torch.float64))

    def _compute_distance(self, log_policy: torch.Tensor) -> float:
        """All ranks use rank 0's value, so that rounding cannot make them disagree on the number of rounds."""
        distances = compute_squared_hellinger(self.weights, (log_policy - self.log_proposal).softmax(-1))
        return broadcast_object(self.args, float((distances - self.noise).mean()))


class TargetFitter:
    """A round is `num_train_epochs` epochs, with its own optimizer, learning rate schedule and checkpoints.

    A resumed step loads the last checkpoint of each finished round and measures it again, so it needs no other state.
    """

    def __init__(self, policy: Policy, prompt_count: int, pool_size: int, args: MCHFConfig) -> None:
        self.policy, self.args = policy, args
        self.distiller = Distiller(policy, args)
        self.validation_prompts = select_validation_prompts(prompt_count, pool_size, args)

    def fit_target(self, pool: Pool, targets: Targets, step: Step) -> tuple[FitResult, Metrics]:
        """Return the result of all rounds, and the `fit_*` metrics if the step has held-out rows."""
        is_held_out = [index in self.validation_prompts for index in pool.column("prompt_index")]
        positions = [position for position, flag in enumerate(is_held_out) if not flag or all(is_held_out)]
        rows, fits = pool.without_utility().decode_if_small(), list[FitResult]()
        if len(positions) == len(pool):
            while len(fits) < self.args.max_fit_rounds:
                fits.append(self._fit_round(rows, positions, step, fits))
            return FitResult.concatenate_fits(fits), {}

        held_out = [pool[position] for position, flag in enumerate(is_held_out) if flag]
        validation = _ValidationRows(held_out, targets, targets.compute_median_seminorm(pool.column("seminorm")))
        best_distance, best_weights, stalled_count = torch.inf, dict[str, torch.Tensor](), 0
        max_rounds = self.args.max_fit_rounds
        while len(fits) < max_rounds and stalled_count < MAX_STALLED_ROUNDS and best_distance > DISTANCE_TOLERANCE:
            fits.append(self._fit_round(rows, positions, step, fits))
            distance = validation.measure_distance(self.policy, f"Step {step.number}: validating")
            if max_rounds > 1:
                logger.info("Step %d, round %d: fit distance %.3f.", step.number, len(fits), max(0.0, distance))
            stalled_count = 0 if distance < (1 - MIN_RELATIVE_IMPROVEMENT) * best_distance else stalled_count + 1
            if distance < best_distance:
                best_distance = distance
                best_weights = {
                    name: weight.to("cpu", copy=True) for name, weight in self.policy.get_adapter_weights().items()
                }
        if distance > best_distance:
            for name, weight in self.policy.get_adapter_weights().items():
                weight.copy_(best_weights[name])
        return FitResult.concatenate_fits(fits), {
            "initial_fit_distance": max(0.0, validation.initial_distance),
            "fit_distance": max(0.0, best_distance),
            "fit_rounds": len(fits),
        }

    def _fit_round(
        self, rows: Items[PoolRow], positions: Sequence[int], step: Step, earlier_fits: Sequence[FitResult]
    ) -> FitResult:
        args, index = self.args, len(earlier_fits)
        seed = derive_seed(args.seed, Stream.DISTILLATION, step.number, index) % 2**31
        # All of step 1's completions are newly sampled, so its cost per sampled completion needs no reduction.
        max_completions = args.num_generations if args.subsample_pool and step.number > 1 else None
        training_rows: Items[PoolRow] = _TrainingRows(rows, positions, max_completions, seed)
        if isinstance(rows, list) and args.num_train_epochs > args.world_size:
            # The pool is small enough to be decoded, so each row is subsampled once instead of in every epoch.
            training_rows = [training_rows[position] for position in range(len(positions))]
        return self.distiller.fit(
            training_rows,
            checkpoint_directory=get_round_directory(step.checkpoint_directory, index + 1),
            seed=seed,
            description=f"Step {step.number}: distilling" + (f", round {index + 1}" if index else ""),
            update_offset=step.update_offset + sum(fit.update_count for fit in earlier_fits),
            callbacks=step.callbacks,
        )
