"""Log-probabilities of given completions, with or without gradients."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from mchf_llm.errors import InputError, summarize_error
from mchf_llm.modeling.attention import use_custom_attention
from mchf_llm.modeling.compilation import CompiledLayers
from mchf_llm.modeling.memory import choose_tokens_per_pass, measure_free_bytes
from mchf_llm.modeling.network import Network
from mchf_llm.modeling.padded_rows import PaddedRows
from mchf_llm.modeling.patching import checkpoint_activations
from mchf_llm.modeling.prefix_tree import PrefixTree, copy_to_device
from mchf_llm.modeling.probes import require_agreement, run_probe
from mchf_llm.modeling.sequences import PromptCompletion, TokenIds, count_common_prefix
from mchf_llm.utils.lockstep import Lockstep

logger = logging.getLogger(__name__)

MAX_COMPILED_GRADIENT_ERROR = 0.25
# The input of a zero-weight micro-batch, with which a process matches the collective calls of the others.
PADDING_SEQUENCES = [PromptCompletion((0,), (0,))]

Result = TypeVar("Result")


class Scorer:
    """Scores through a prefix tree where that is exact, and through padded rows elsewhere."""

    def __init__(self, network: Network, tokens_per_pass: int | None = None) -> None:
        self.network = network
        free_bytes = measure_free_bytes(network.device)
        self.tokens_per_pass = tokens_per_pass or choose_tokens_per_pass(network.config, network.dtype, free_bytes)
        self.windows = network.get_attention_windows()
        self.uses_varlen = False
        self.compiled_layers: CompiledLayers | None = None
        self._is_patched = False
        self._lockstep: Lockstep | None = None
        self.upcasts_residual = network.is_half_precision and self.uses_prefix_tree
        if self.upcasts_residual and not self._probe_prefix_tree():
            self.upcasts_residual = False
        if self.uses_prefix_tree and not (self.upcasts_residual or self._probe_prefix_tree()):
            self.windows = None
        if not self.uses_prefix_tree and not self._measure_probe_error() < network.tolerance:
            raise InputError(f"cannot score a {type(network.model).__name__}: its own forward pass gives other logits")
        if self.uses_prefix_tree and network.prefers_varlen:
            self.uses_varlen = True
            self.uses_varlen = run_probe("variable-length attention", self._verify_varlen)

    @property
    def uses_prefix_tree(self) -> bool:
        return self.windows is not None

    @property
    def is_sharded(self) -> bool:
        return self._lockstep is not None

    def synchronize_passes(self, lockstep: Lockstep) -> None:
        """Declare that the weights stay sharded, so that each forward pass needs a matching one on all processes."""
        self._lockstep = lockstep
        lockstep.register_operation("scoring", torch.no_grad()(lambda: self.compute_log_probs(PADDING_SEQUENCES)))

    def compile_layers(self, layers: CompiledLayers) -> None:
        """Score with `layers` from now on, if their log-probabilities and gradients agree with the eager ones."""
        if not run_probe("compiled scoring", lambda: self._verify_compiled(layers)):
            self.compiled_layers = None

    @contextmanager
    def patch_for_backward(self, activation_checkpointing: bool) -> Iterator[None]:
        """Wrap a forward and a backward pass, so that recomputed layers run as they did the first time."""
        with self._patch_layers(), checkpoint_activations(self.network.backbone, activation_checkpointing):
            yield

    def compute_token_log_probs(self, sequences: Sequence[PromptCompletion]) -> list[Tensor]:
        """Return the float32 log-probability of each completion token, from one forward pass."""
        device = self.network.device
        tokens = np.concatenate([sequence.completion for sequence in sequences])
        stride = int(tokens.max()) + 1
        with self._patch_layers(), self.network.autocast():
            hidden, indices = self._run_backbone(sequences)
            # Completions with a common prefix predict the same token at the same index, which is projected once.
            predictions, inverse = np.unique(np.concatenate(indices) * stride + tokens, return_inverse=True)
            hidden_indices, target_ids = copy_to_device(np.divmod(predictions, stride), device)
            log_probs = self.network.head.compute_token_log_probs(hidden[hidden_indices], target_ids)
        lengths = [len(sequence.completion) for sequence in sequences]
        return list(log_probs[copy_to_device(inverse, device)].split(lengths))

    def compute_log_probs(self, sequences: Sequence[PromptCompletion]) -> Tensor:
        """Return the log-probability of each completion, from one forward pass."""
        distinct: dict[PromptCompletion, int] = {}
        order = [distinct.setdefault(sequence, len(distinct)) for sequence in sequences]
        sums = torch.stack([tokens.sum() for tokens in self.compute_token_log_probs(list(distinct))])
        return sums[copy_to_device(order, sums.device)]

    @torch.no_grad()
    def score_completions(self, sequences: Sequence[PromptCompletion]) -> Tensor:
        """`compute_log_probs` for any number of sequences, without gradients."""
        scores = torch.empty(len(sequences), device=self.network.device)
        for indices, values in self._run_micro_batches(sequences, self.compute_log_probs):
            scores[copy_to_device(indices, scores.device)] = values
        return scores

    @torch.no_grad()
    def score_tokens(self, sequences: Sequence[PromptCompletion]) -> list[Tensor]:
        """`compute_token_log_probs` for any number of sequences, without gradients."""
        return self._collect_results(sequences, self.compute_token_log_probs)

    @torch.no_grad()
    def collect_hidden_states(self, sequences: Sequence[PromptCompletion]) -> list[Tensor]:
        """Return the hidden states that predict each completion's tokens."""

        def compute_states(micro_batch: list[PromptCompletion]) -> list[Tensor]:
            hidden, indices = self._run_backbone(micro_batch)
            return list(hidden[copy_to_device(np.concatenate(indices), hidden.device)].split(list(map(len, indices))))

        return self._collect_results(sequences, compute_states)

    def halve_tokens_per_pass(self, sequences: Sequence[PromptCompletion], activity: str) -> bool:
        """Back off after `sequences` ran out of memory. Return False if their micro-batches cannot be smaller."""
        lengths = [len(row) for row in {sequence.inputs for sequence in sequences}]
        if len(lengths) < 2 or self.tokens_per_pass <= max(lengths) * 3 // 2:
            return False
        self.tokens_per_pass = min(self.tokens_per_pass, sum(lengths)) // 2
        logger.warning("Out of memory while %s; retrying with tokens_per_pass=%d.", activity, self.tokens_per_pass)
        return True

    def split_micro_batches(self, sequences: Sequence[PromptCompletion]) -> list[list[int]]:
        """Divide the indices of `sequences` into micro-batches of about `tokens_per_pass` tokens."""
        rows: dict[TokenIds, list[int]] = {}
        for index, sequence in enumerate(sequences):
            rows.setdefault(sequence.inputs, []).append(index)
        # A prompt that fills a micro-batch alone gets capacity for several completions, or each would repeat it.
        max_tokens = max(self.tokens_per_pass, max(map(len, rows), default=0) * 3 // 2)
        micro_batches: list[list[int]] = []
        previous: TokenIds = ()
        token_count = width = 0
        for row in sorted(rows, key=lambda row: row if self.uses_prefix_tree else (-len(row), *row)):
            token_count += len(row) - count_common_prefix(previous, row) if self.uses_prefix_tree else width
            if not micro_batches or token_count > max_tokens:
                micro_batches.append([])
                token_count = width = len(row)
            micro_batches[-1] += rows[row]
            previous = row
        return micro_batches

    def _run_backbone(self, sequences: Sequence[PromptCompletion]) -> tuple[Tensor, list[np.ndarray]]:
        """Return the hidden states of one pass, and for each sequence the indices of those that predict its tokens."""
        device, rows = self.network.device, [sequence.inputs for sequence in sequences]
        windows = self.windows
        layout = PaddedRows(rows, device) if windows is None else PrefixTree(rows, windows, device, self.uses_varlen)
        indices = [path[len(sequence.prompt) - 1 :] for path, sequence in zip(layout.paths, sequences, strict=True)]
        residual = self.network.upcast_residual() if self.upcasts_residual else nullcontext()
        with self._patch_layers(), self.network.autocast(), residual:
            return layout.compute_hidden_states(self.network.backbone), indices

    def _collect_results(
        self, sequences: Sequence[PromptCompletion], compute: Callable[[list[PromptCompletion]], list[Tensor]]
    ) -> list[Tensor]:
        results: dict[int, Tensor] = {}
        for indices, rows in self._run_micro_batches(sequences, compute):
            results.update(zip(indices, rows, strict=True))
        return [results[index] for index in range(len(sequences))]

    def _run_micro_batches(
        self, sequences: Sequence[PromptCompletion], compute: Callable[[list[PromptCompletion]], Result]
    ) -> Iterator[tuple[list[int], Result]]:
        """Yield each micro-batch's indices and result. After an out-of-memory error, split the remainder again."""
        pending = self.split_micro_batches(sequences)
        while pending:
            micro_batch = [sequences[index] for index in pending[0]]
            if self._lockstep:
                self._lockstep.wait_for_turn("scoring")
            try:
                result = compute(micro_batch)
            except torch.OutOfMemoryError:
                # With sharded weights, the other processes are already waiting inside this pass.
                if self.is_sharded or not self.halve_tokens_per_pass(micro_batch, "scoring"):
                    raise
                remaining = [index for indices in pending for index in indices]
                splits = self.split_micro_batches([sequences[index] for index in remaining])
                pending = [[remaining[position] for position in positions] for positions in splits]
            else:
                yield pending.pop(0), result

    @contextmanager
    def _patch_layers(self) -> Iterator[None]:
        if self._is_patched:
            # Patching again would hide the activation checkpointing of an enclosing `patch_for_backward` context.
            yield
            return
        attention = use_custom_attention(self.network.config) if self.uses_prefix_tree else nullcontext()
        compiled = self.compiled_layers.patch() if self.compiled_layers else nullcontext()
        with self.network.linear.patch_forwards(), attention, compiled:
            self._is_patched = True
            try:
                yield
            finally:
                self._is_patched = False

    def _probe_prefix_tree(self) -> bool:
        try:
            return self._measure_probe_error() < self.network.tolerance
        except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not self.upcasts_residual:
                raise
            if not self.upcasts_residual:
                logger.info(
                    "Scoring padded rows, as this model does not take a prefix tree: %s", summarize_error(error)
                )
            return False

    @torch.no_grad()
    def _measure_probe_error(self) -> float:
        """Return the largest mean error of two short completions, relative to the model's own forward pass."""
        sequences = self.network.build_probe_sequences(count=2, length=12)
        pairs = zip(self.compute_token_log_probs(sequences), sequences, strict=True)
        return max(self.network.measure_error(actual, sequence) for actual, sequence in pairs)

    def _verify_varlen(self) -> None:
        self.network.verify_attention_operators()
        require_agreement(self._measure_probe_error(), self.network.tolerance)

    def _verify_compiled(self, layers: CompiledLayers) -> None:
        # The compiler tunes its kernels for the first shapes that it sees, so these have a realistic size.
        sequences = self.network.build_probe_sequences(count=7, length=min(160, self.tokens_per_pass // 4))
        weights = [weight for weight in self.network.model.parameters() if weight.requires_grad]
        results = []
        for self.compiled_layers in (None, layers):
            with torch.no_grad():
                log_probs = torch.cat(self.compute_token_log_probs(sequences))
            with torch.enable_grad():
                gradients = (
                    torch.autograd.grad(self.compute_log_probs(sequences).sum(), weights, allow_unused=True)
                    if weights
                    else []
                )
            results.append((log_probs, [part.flatten() for part in gradients if part is not None]))
        (expected, expected_gradients), (actual, actual_gradients) = results
        require_agreement(
            float((actual - expected).abs().mean()) * self.network.head.temperature, self.network.tolerance
        )
        if weights:
            expected, actual = torch.cat(expected_gradients), torch.cat(actual_gradients)
            require_agreement(float((actual - expected).norm() / expected.norm()), MAX_COMPILED_GRADIENT_ERROR)
