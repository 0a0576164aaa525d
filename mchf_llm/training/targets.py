"""A step's target: the weights that the next policy should give the completions of a judged pool."""

import logging
import math
from collections.abc import Sequence
from copy import copy
from functools import partial
from statistics import fmean, median
from typing import Self

import numpy as np
import torch
from torch import Tensor

from mchf_llm.chain import limits, rules
from mchf_llm.chain.jackknife import (
    MAX_JACKKNIFE_GROUPS,
    MIN_JACKKNIFE_SAMPLES,
    correct_weights,
    estimate_pool_errors,
    estimate_weight_errors,
)
from mchf_llm.chain.resampling import (
    build_pool_state,
    compute_effective_sample_size,
    compute_log_kernel,
    sample_transitions,
)
from mchf_llm.chain.rules import Rule, State
from mchf_llm.chain.seminorm import compute_contraction_bound, compute_safe_step_size
from mchf_llm.errors import InputError
from mchf_llm.runs.pool import JudgedGroup, Pool, PoolRow, stack_column
from mchf_llm.training.config import MCHFConfig
from mchf_llm.training.rewards import compute_reward_metrics
from mchf_llm.training.step import Metrics
from mchf_llm.utils.seeding import Stream, derive_seed

logger = logging.getLogger(__name__)

# The jackknife applies the rule to each of its subsets, so its metrics are computed on a subset of the prompts.
JACKKNIFE_OPERATIONS = 2**23
JACKKNIFE_PROMPT_RANGE = (2, 1024)


class Targets:
    """Applies `method`, the name of a built-in rule or a custom rule, to judged groups."""

    def __init__(self, method: str | Rule, args: MCHFConfig, supports_mixture: bool = True) -> None:
        self.method, self.args, self.beta = method, args, args.beta
        self.is_mixture = supports_mixture and args.proposal == "mixture"
        self.pool_size = args.num_generations * (2 if self.is_mixture else 1)
        self.has_jackknife = args.num_generations >= MIN_JACKKNIFE_SAMPLES
        self.name = method if isinstance(method, str) else getattr(method, "__name__", "custom")
        self.step_size = getattr(args, "step_size", "auto")
        self.kernel_steps = args.kernel_steps
        if self.kernel_steps == "auto":
            self.kernel_steps = "stationary" if method == "nlhf" and self.step_size == "auto" else 1
        if self.step_size != "auto" and method != "nlhf":
            raise InputError(f"step_size is for nlhf, but method is {self.name!r}; remove step_size={self.step_size!r}")
        if self.kernel_steps == "stationary" and method not in ("mchf", "nlhf", "rlhf"):
            raise InputError(
                f"kernel_steps is 'stationary', but {self.name} has no known limit; set kernel_steps to an integer"
            )
        if callable(method):
            # An invalid rule should fail before a pool has been sampled.
            zeros = torch.zeros(1, self.pool_size, dtype=torch.float64)
            self._build_rule(0.0)(build_pool_state(zeros.diag_embed(), zeros, zeros))

    def with_beta(self, beta: float) -> Self:
        """Return the targets of a step with another beta. Stored utilities are always divided by `args.beta`."""
        targets = copy(self)
        targets.beta = beta
        return targets

    def build_rows(self, groups: Sequence[JudgedGroup], step: int, seminorm: float) -> list[PoolRow]:
        """Return `groups` with their targets. `seminorm` is the median over all prompts of the step."""
        state, rule = self._build_state(groups), self._build_rule(seminorm)
        target = rule(state)
        if self.is_mixture and self.has_jackknife:
            weights = correct_weights(rule, state, target, self.args.num_generations)
        else:
            weights = state.at(target).policy_weights
        seeds = [derive_seed(self.args.seed, Stream.MOVES, step, group.prompt_index) for group in groups]
        moves, ess = self._sample_moves(state, weights, seeds), compute_effective_sample_size(weights)
        columns = {"target": target.tolist(), "weights": weights.tolist(), "moves": moves.tolist(), "ess": ess.tolist()}
        return [
            group.with_target(**{name: values[index] for name, values in columns.items()})
            for index, group in enumerate(groups)
        ]

    def estimate_weights_and_noise(self, rows: Sequence[PoolRow], seminorm: float) -> tuple[Tensor, Tensor]:
        """Return the uncorrected weights, and their expected squared Hellinger distance from the exact target's."""
        state, target = self._build_state(rows), stack_column(rows, "target")
        noise = target.new_zeros(len(rows))
        if self.has_jackknife:
            noise = estimate_weight_errors(self._build_rule(seminorm), state, target, self.args.num_generations).noise
        return state.at(target).policy_weights, noise.nan_to_num()

    def compute_median_seminorm(self, stored_seminorms: Sequence[float]) -> float:
        return float(median(stored_seminorms)) * (self.args.beta / self.beta)

    def warn_if_collapsed(self, pool: Pool, step: int) -> None:
        ess, count = fmean(pool.column("ess")), self.args.num_generations
        if ess < 1 + min(0.5, (count - 1) / 16):
            logger.warning(
                "Step %d: the weights have collapsed onto one completion per prompt (ESS %.2f of %d), so the pool "
                "identifies little more than the best completion. Raise beta (now %g) or num_generations.",
                *(step, ess, self.pool_size, self.beta),
            )

    def compute_metrics(self, pool: Pool) -> Metrics:
        seminorm = self.compute_median_seminorm(pool.column("seminorm"))
        metrics = {
            "ess": fmean(pool.column("ess")),
            "seminorm": seminorm,
            "contraction_bound": float(compute_contraction_bound(torch.tensor(seminorm))),
        }
        if self.method == "nlhf" and self.kernel_steps != "stationary":
            metrics["step_size"] = self._resolve_step_size(seminorm)
        return _replace_nans(metrics) | compute_reward_metrics(pool, self.args.num_generations)

    def estimate_errors(self, pool: Pool) -> Metrics:
        """Return the jackknife estimates `pool_bias` and `step_kl`, or nothing if K is too small for them."""
        if not self.has_jackknife:
            return {}
        operations_per_row = MAX_JACKKNIFE_GROUPS * self.pool_size**2
        row_count = min(len(pool), np.clip(JACKKNIFE_OPERATIONS // operations_per_row, *JACKKNIFE_PROMPT_RANGE))
        rows = [pool[index * len(pool) // row_count] for index in range(row_count)]
        rule = self._build_rule(self.compute_median_seminorm(pool.column("seminorm")))
        errors = estimate_pool_errors(rule, self._build_state(rows), self.args.num_generations)
        return _replace_nans(
            {"pool_bias": float(errors.bias.mean()), "step_kl": max(0.0, float(errors.step_kl.mean()))}
        )

    def _build_state(self, groups: Sequence[JudgedGroup]) -> State:
        log_reference = stack_column(groups, "log_reference")
        log_ratio = stack_column(groups, "log_policy") - log_reference
        log_base = log_reference - stack_column(groups, "log_proposal")
        return build_pool_state(stack_column(groups, "utility") * (self.args.beta / self.beta), log_ratio, log_base)

    def _resolve_step_size(self, seminorm: float) -> float:
        return float(compute_safe_step_size(torch.tensor(seminorm)) if self.step_size == "auto" else self.step_size)

    def _build_rule(self, seminorm: float) -> Rule:
        if self.method == "rlhf":
            return rules.rlhf
        if not isinstance(self.kernel_steps, int):
            return limits.solve_stationary if self.method == "mchf" else limits.solve_equilibrium
        if callable(self.method):
            return rules.repeat_rule(partial(_apply_custom_rule, self.method), self.kernel_steps)
        mirror_descent = partial(rules.nlhf, step_size=self._resolve_step_size(seminorm))
        built_in: dict[str, Rule] = {"mchf": rules.mchf, "nlhf": mirror_descent, "sppo": rules.sppo}
        return rules.repeat_rule(built_in[self.method], self.kernel_steps)

    def _sample_moves(self, state: State, weights: Tensor, seeds: Sequence[int]) -> Tensor:
        """Return the probability mass on each completion after one sampled transition from every completion."""
        count = weights.shape[1]
        uniforms = torch.from_numpy(np.array([np.random.default_rng(seed).random(count) for seed in seeds]))
        if self.method == "mchf" and self.kernel_steps == 1:
            return sample_transitions(state.policy_weights, compute_log_kernel(state).exp(), uniforms)
        # Other rules have no single kernel, so these are K samples of the target itself.
        return sample_transitions(torch.full_like(weights, 1 / count), weights[:, None], uniforms)


def _apply_custom_rule(rule: Rule, state: State) -> Tensor:
    result, shape = rule(state), tuple(state.log_ratio.shape)
    if not isinstance(result, Tensor) or result.shape != shape:
        actual = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise InputError(f"rule returned {actual}; it must return a tensor with the shape of state.log_ratio, {shape}")
    if not result.isfinite().all():
        raise InputError("rule returned NaN or infinity; every log-ratio must be finite")
    return result.detach().to(state.log_ratio)


def _replace_nans(metrics: dict[str, float]) -> Metrics:
    """JSON has no NaN."""
    return {name: None if math.isnan(value) else value for name, value in metrics.items()}
