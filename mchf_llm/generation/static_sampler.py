"""Continuous batching with static shapes: the generation backend for CUDA GPUs."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from copy import copy
from functools import partial

import numpy as np
import torch

from mchf_llm.generation.base import StopCondition
from mchf_llm.generation.cuda_graphs import GraphCache, require_no_host_read
from mchf_llm.generation.local import LocalBackend
from mchf_llm.generation.scheduler import Scheduler, choose_group_size, count_concurrent_groups
from mchf_llm.generation.static_decoder import StaticDecoder
from mchf_llm.generation.token_sampling import generate_uniforms, require_finite
from mchf_llm.modeling.attention import use_custom_attention
from mchf_llm.modeling.compilation import CompiledLayers
from mchf_llm.modeling.network import Network
from mchf_llm.modeling.prefix_tree import Windows
from mchf_llm.modeling.probes import require_agreement, run_probe
from mchf_llm.modeling.sequences import Completion, PromptCompletion, TokenIds

STEPS_PER_HOST_READ = 16
# Below this, a step takes the time of reading the weights, whatever its number of rows.
MIN_BUCKET_SIZE = 64
# A `generate` call ends with a nearly empty batch, which this many refills amortize.
BATCHES_PER_CALL = 4


class StaticSampler(LocalBackend):
    """`windows` has each layer's sliding window. Call `run_probes` before the first use."""

    def __init__(self, network: Network, stop: StopCondition, windows: Windows, cache_tokens: int | None) -> None:
        super().__init__(network, stop, cache_tokens)
        self.windows = windows
        self.uses_graphs = False
        self.compiled_layers: CompiledLayers | None = None

    def run_probes(self) -> bool:
        """Return whether this sampler agrees with the model's forward pass, and enable CUDA graphs if they do too."""
        if not run_probe("static-shape decoding", self._verify_samples):
            return False
        if self.network.device.type == "cuda":
            self.uses_graphs = run_probe("CUDA graphs", self._verify_graphs)
        return True

    def compile_layers(self, layers: CompiledLayers) -> None:
        self.compiled_layers = layers
        # The compiler tunes its kernels for the first shapes that it sees, so this batch has a realistic size.
        if not run_probe("compiled decoding", partial(self._verify_samples, count=72)):
            self.compiled_layers = None

    def count_prompts_per_batch(self, prompts: Sequence[TokenIds], count: int) -> int:
        sizes = (sum(map(len, prompts)) // len(prompts), self.max_length, self.cache_tokens)
        group_size = choose_group_size(count, *sizes)
        return max(1, BATCHES_PER_CALL * count_concurrent_groups(group_size, *sizes) * group_size // count)

    def _generate_completions(
        self, prompts: Sequence[TokenIds], count: int, seeds: Sequence[int]
    ) -> list[list[Completion]]:
        scheduler = Scheduler(prompts, count, self.max_length, self.cache_tokens)
        decoder = StaticDecoder(self.network, self.windows, scheduler.shape)
        # The graphs live for this call, in which the adapter and its on/off state are constant. So the bucket is a
        # complete key, and a replay cannot sample other weights than those that the caller selected.
        graphs = GraphCache() if self.uses_graphs else None
        uniforms = [generate_uniforms(seed, count, self.max_length) for seed in seeds]
        completions: list[dict[int, Completion]] = [{} for _ in prompts]
        while scheduler.waiting or scheduler.running:
            if groups := scheduler.admit_groups():
                decoder.prefill_prompts(
                    groups, np.concatenate([uniforms[g.prompt_index][g.completion_indices] for g in groups])
                )
            row_count = decoder.set_batch(scheduler.running)
            bucket = min(scheduler.shape.slot_count, max(MIN_BUCKET_SIZE, 1 << (row_count - 1).bit_length()))
            step_count = min(STEPS_PER_HOST_READ, self.max_length - max(group.length for group in scheduler.running))
            step = partial(self._run_step, partial(decoder.decode_step, bucket))
            for _ in range(step_count):
                graphs.run_step(bucket, step) if graphs else step()
            self._collect_completions(decoder, scheduler, step_count, completions)
        return [[group[index] for index in range(count)] for group in completions]

    def _run_step(self, step: Callable[[], None]) -> None:
        compiled = self.compiled_layers.patch() if self.compiled_layers else nullcontext()
        with use_custom_attention(self.network.config), compiled:
            step()

    def _collect_completions(
        self, decoder: StaticDecoder, scheduler: Scheduler, step_count: int, completions: list[dict[int, Completion]]
    ) -> None:
        """Read the tokens of the last `step_count` steps, and free the slots of the rows that have ended."""
        rows = [(group, index, slot) for group in scheduler.running for index, slot in group.slots.items()]
        slots = np.array([slot for _, _, slot in rows])
        previous_lengths = np.array([group.length for group, _, _ in rows])
        for group in scheduler.running:
            group.length += step_count
        width = max(group.length for group in scheduler.running)
        token_ids = decoder.token_ids[:, 1 : width + 1].cpu().numpy()
        positions = previous_lengths[:, None] + np.arange(step_count)
        is_last = np.isin(token_ids[slots[:, None], positions], list(self.stop_ids)) | (
            positions == self.max_length - 1
        )
        if not is_last.any():
            return
        log_probs = decoder.log_probs[:, :width].cpu().numpy()
        for row in np.flatnonzero(is_last.any(1)):
            (group, index, slot), length = rows[row], positions[row, is_last[row].argmax()] + 1
            completion = Completion(tuple(token_ids[slot, :length].tolist()), log_probs[slot, :length].copy())
            require_finite(completion.token_log_probs)
            completions[group.prompt_index][index] = completion
            scheduler.finish_completion(group, index)

    def _build_probe_sampler(self) -> tuple["StaticSampler", list[TokenIds]]:
        [(prompt, completion)] = self.network.build_probe_sequences(count=1, length=12)
        sampler = copy(self)
        sampler.stop_ids, sampler.max_length = frozenset(), len(completion)
        return sampler, [prompt, completion[:2]]

    def _verify_samples(self, count: int = 3) -> None:
        sampler, prompts = self._build_probe_sampler()
        for prompt, group in zip(prompts, sampler.generate(prompts, count, [0, 1]), strict=True):
            ids, log_probs = group[-1]
            error = self.network.measure_error(torch.from_numpy(log_probs), PromptCompletion(prompt, ids))
            require_agreement(error, self.network.tolerance)

    def _verify_graphs(self) -> None:
        sampler, prompts = self._build_probe_sampler()
        vars(sampler)["_run_step"] = lambda step: require_no_host_read(partial(self._run_step, step))
        sampler.generate(prompts, 1, [0, 1])
        self.uses_graphs = True
        self._verify_samples()
