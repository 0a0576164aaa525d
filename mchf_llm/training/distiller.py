"""The last stage of a Markov step: training the adapter on the pool's target."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from mchf_llm.modeling.scorer import PADDING_SEQUENCES
from mchf_llm.modeling.sequences import PromptCompletion, flatten_groups
from mchf_llm.optimization.engine import Engine, ParameterGroup
from mchf_llm.optimization.history import FitResult
from mchf_llm.optimization.loop import Items, OptimizationLoop
from mchf_llm.optimization.sharding import shard_frozen_layers
from mchf_llm.policy.policy import Policy
from mchf_llm.training.config import MCHFConfig
from mchf_llm.training.losses import LOSSES, TargetBatch
from mchf_llm.utils.distributed import all_reduce_max


class TargetRow(Protocol):
    """One prompt of a pool. It also has an attribute of K numbers for each field of `TargetBatch`."""

    @property
    def prompt_ids(self) -> Sequence[int]: ...
    @property
    def completion_ids(self) -> Sequence[Sequence[int]]: ...


def _flatten_rows(rows: Sequence[TargetRow]) -> list[PromptCompletion]:
    return flatten_groups([row.prompt_ids for row in rows], [row.completion_ids for row in rows])


class _AdapterModule(nn.Module):
    """Scores completions. It registers only the adapter, so no other weight is broadcast, cast or saved."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.adapter = nn.ParameterList(weight for weight in policy.model.parameters() if weight.requires_grad)
        # Bypasses submodule registration. Callbacks can still reach the policy as `model.model`.
        vars(self).update(model=policy.model, scorer=policy.scorer)

    def forward(self, sequences: Sequence[PromptCompletion]) -> Tensor:
        return cast(Any, self).scorer.compute_log_probs(sequences)


class _PromptGroup(NamedTuple):
    """Complete prompts that fit in one micro-batch, or one prompt that needs several."""

    rows: Sequence[TargetRow]
    sequences: list[PromptCompletion]
    micro_batches: list[list[int]]
    log_probs: Tensor

    def select_sequences(self, indices: list[int]) -> list[PromptCompletion]:
        return [self.sequences[index] for index in indices]


class DistillationObjective:
    """The loss that `args.loss` names, in micro-batches of at most `tokens_per_pass` tokens."""

    def __init__(self, policy: Policy, args: MCHFConfig) -> None:
        self.module, self.scorer, self.args = _AdapterModule(policy), policy.scorer, args
        self.batch_size = args.per_device_train_batch_size

    def build_parameter_groups(self) -> list[ParameterGroup]:
        # Stored optimizer states have the empty second group.
        return [
            {"params": list(self.module.adapter), "weight_decay": self.args.weight_decay},
            {"params": [], "weight_decay": 0.0},
        ]

    def accumulate_gradients(
        self, engine: Engine, batch: list[TargetRow], normalizer: float, synchronize: bool
    ) -> Tensor:
        """The loss couples a prompt's completions, which may not fit in one micro-batch.

        Completions outside a group's first micro-batch are first scored without gradients. That gives the loss's
        derivative with respect to each, after which their micro-batches can be backpropagated independently.
        """
        groups = list(self._group_prompts(batch))
        deferred = [(group, indices) for group in groups for indices in group.micro_batches[1:]]
        counts = [len(deferred), max(1, len(groups) + len(deferred))]
        scoring_count, backward_count = all_reduce_max(self.args, *counts) if self.args.sharding else counts
        total_loss = torch.zeros((), device=self.args.device)
        with self.scorer.patch_for_backward(self.args.activation_checkpointing):
            with torch.no_grad():
                for group, indices in deferred:
                    group.log_probs[indices] = self.scorer.compute_log_probs(group.select_sequences(indices))
                for _ in range(scoring_count - len(deferred)):
                    self.scorer.compute_log_probs(PADDING_SEQUENCES)

            for index in range(backward_count):
                with engine.run_micro_batch(synchronize and index == backward_count - 1):
                    if index < len(groups):
                        loss = self._compute_loss(engine.model, groups[index]) / normalizer
                        total_loss += loss.detach()
                    elif index < len(groups) + len(deferred):
                        group, indices = deferred[index - len(groups)]
                        derivatives = cast(Tensor, group.log_probs.grad)[indices]
                        loss = engine.model(group.select_sequences(indices)) @ derivatives
                    else:
                        loss = 0 * engine.model(PADDING_SEQUENCES).sum()
                    engine.backpropagate_loss(loss)
        return total_loss

    def shrink_micro_batches(self, batch: list[TargetRow]) -> bool:
        return self.scorer.halve_tokens_per_pass(_flatten_rows(batch), "training")

    def _group_prompts(self, rows: Sequence[TargetRow]) -> Iterator[_PromptGroup]:
        sequences = _flatten_rows(rows)
        micro_batches = self.scorer.split_micro_batches(sequences)
        if len(micro_batches) == 1 or len(rows) == 1:
            yield _PromptGroup(rows, sequences, micro_batches, torch.zeros(len(sequences), device=self.args.device))
        elif rows:
            yield from self._group_prompts(rows[: len(rows) // 2])
            yield from self._group_prompts(rows[len(rows) // 2 :])

    def _compute_loss(self, model: nn.Module, group: _PromptGroup) -> Tensor:
        device, first_indices = self.args.device, group.micro_batches[0]
        columns = [[getattr(row, name) for row in group.rows] for name in TargetBatch._fields]
        targets = TargetBatch(*torch.tensor(columns, dtype=torch.float32, device=device))
        log_probs = group.log_probs.requires_grad_().index_copy(
            0, torch.tensor(first_indices, device=device), model(group.select_sequences(first_indices))
        )
        return LOSSES[self.args.loss](log_probs.view(len(group.rows), -1), targets).sum()


class Distiller:
    """Distils each Markov step's target into the policy's adapter. One instance serves the entire run."""

    def __init__(self, policy: Policy, args: MCHFConfig) -> None:
        self.backbone, self.scorer, self.args = policy.network.backbone, policy.scorer, args
        self.loop = OptimizationLoop(DistillationObjective(policy, args), args)

    def fit(
        self,
        rows: Items[TargetRow],
        *,
        checkpoint_directory: Path,
        seed: int,
        description: str,
        update_offset: int = 0,
        callbacks: Sequence[TrainerCallback] = (),
    ) -> FitResult:
        """Train on one step's pool. `OptimizationLoop.fit` describes the arguments."""
        sharding = shard_frozen_layers(self.backbone, self.args.device, unshard_on_exit=not self.scorer.is_sharded)
        with sharding if self.args.sharding == "fsdp" else nullcontext():
            return self.loop.fit(
                rows,
                checkpoint_directory=checkpoint_directory,
                seed=seed,
                description=description,
                update_offset=update_offset,
                callbacks=callbacks,
            )
