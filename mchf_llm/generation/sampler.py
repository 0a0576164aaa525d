"""Batched decoding with dynamic shapes: the generation backend for CPUs, and the fallback on a GPU."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from mchf_llm.generation.base import StopCondition
from mchf_llm.generation.local import LocalBackend
from mchf_llm.generation.row_decoder import RowDecoder, compact_indices
from mchf_llm.generation.shared_prefix import SharedPrefixDecoder, choose_group_size, probe_shared_prefix_decoder
from mchf_llm.generation.token_sampling import generate_uniforms, require_finite, sample_tokens
from mchf_llm.modeling.network import Network
from mchf_llm.modeling.prefix_tree import Windows
from mchf_llm.modeling.sequences import Completion, TokenIds


class Sampler(LocalBackend):
    """`windows` has each layer's sliding window, or is None if the model's attention cannot be replaced."""

    def __init__(
        self, network: Network, stop: StopCondition, windows: Windows | None, cache_tokens: int | None
    ) -> None:
        super().__init__(network, stop, cache_tokens)
        self.windows = windows if windows is not None and probe_shared_prefix_decoder(network, windows) else None

    def count_prompts_per_batch(self, prompts: Sequence[TokenIds], count: int) -> int:
        return max(1, self._choose_batch_shape(sum(map(len, prompts)) // len(prompts), count)[1] // count)

    @torch.inference_mode()
    def _generate_completions(
        self, prompts: Sequence[TokenIds], count: int, seeds: Sequence[int]
    ) -> list[list[Completion]]:
        rows = [prompt for prompt in prompts for _ in range(count)]
        uniforms = torch.from_numpy(np.concatenate([generate_uniforms(seed, count, self.max_length) for seed in seeds]))
        completions: dict[int, Completion] = {}
        for batch, decoder in self._iterate_batches(rows, count):
            completions.update(zip(batch, self._decode_batch(decoder, uniforms[batch]), strict=True))
        return [[completions[start + offset] for offset in range(count)] for start in range(0, len(rows), count)]

    def _choose_batch_shape(self, prompt_length: int, count: int) -> tuple[int, int]:
        """Return the size of a shared-prefix group, and the number of rows that fit in the cache."""
        group_size = 1 if self.windows is None else choose_group_size(count, prompt_length, self.max_length)
        return group_size, group_size * max(1, self.cache_tokens // (prompt_length + group_size * self.max_length))

    def _iterate_batches(
        self, rows: Sequence[TokenIds], count: int
    ) -> Iterator[tuple[list[int], SharedPrefixDecoder | RowDecoder]]:
        """Longest prompts first. A batch ends at a prompt boundary if it can, so the next may change the group size."""
        order = sorted(range(len(rows)), key=lambda row: (-len(rows[row]), rows[row]))
        start = 0
        while start < len(order):
            prompt_length, remaining_count = len(rows[order[start]]), -start % count
            group_size, capacity = self._choose_batch_shape(prompt_length, remaining_count or count)
            batch = order[start : start + (min(capacity, remaining_count) or capacity - capacity % count or capacity)]
            if self.windows is None:
                batch = [row for row in batch if len(rows[row]) == prompt_length]
                yield batch, RowDecoder(self.network, [rows[row] for row in batch], self.max_length)
            else:
                prompts = [rows[row] for row in batch[::group_size]]
                yield batch, SharedPrefixDecoder(self.network, self.windows, prompts, group_size, self.max_length)
            start += len(batch)

    def _decode_batch(self, decoder: SharedPrefixDecoder | RowDecoder, uniforms: Tensor) -> list[Completion]:
        device = self.network.device
        uniforms = uniforms.to(device)
        stop_ids = torch.tensor(sorted(self.stop_ids), dtype=torch.long, device=device)
        ids = torch.zeros(len(uniforms), self.max_length, dtype=torch.long, device=device)
        log_probs = torch.zeros(len(uniforms), self.max_length, device=device)
        lengths = torch.zeros(len(uniforms), dtype=torch.long, device=device)

        hidden = decoder.prefill_prompts()
        active = torch.arange(len(uniforms), device=device)
        for step in range(self.max_length):
            tokens, log_probs[active, step] = sample_tokens(
                self.network.head.compute_log_probs(hidden), uniforms[active, step]
            )
            ids[active, step] = tokens
            lengths[active] += 1
            unfinished = compact_indices(~torch.isin(tokens, stop_ids))
            if not len(unfinished) or step + 1 == self.max_length:
                break
            if len(unfinished) < len(active):
                decoder.select_rows(unfinished)
                active, tokens = active[unfinished], tokens[unfinished]
            hidden = decoder.decode_step(tokens)

        host_log_probs = log_probs.cpu().numpy()
        require_finite(host_log_probs)
        return [
            Completion(tuple(row[:length]), scores[:length])
            for row, scores, length in zip(ids.tolist(), host_log_probs, lengths.tolist(), strict=True)
        ]
