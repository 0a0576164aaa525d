"""`target_kl`: a feedback controller for beta, and a final rescaling of the adapter.

Beta alone does not determine a run's KL, because a step rarely converges to its target. Scaling the adapter's update by
s scales `log(policy / ref)` by s to first order, as dividing beta by s would.
"""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from mchf_llm.chain.links import compute_utility
from mchf_llm.modeling.sequences import Completion, PromptCompletion
from mchf_llm.policy.divergence import sum_token_kls
from mchf_llm.policy.policy import Policy
from mchf_llm.policy.prompts import EncodedPrompt
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.runs.completions import SampledCompletion, attach_tokens
from mchf_llm.training.config import MCHFConfig
from mchf_llm.training.sampling import shuffle_prompt_indices
from mchf_llm.training.step import Metrics
from mchf_llm.utils.distributed import all_gather_objects, iterate_rank_shards
from mchf_llm.utils.seeding import Stream, derive_seed

PILOT_PROMPT_COUNT, PILOT_COMPLETION_COUNT = 16, 8
# One measurement samples about this many prompt and completion tokens, with one completion per prompt.
MEASUREMENT_TOKENS = 8192
MEASUREMENT_SAMPLE_RANGE = (64, 1024)
BETA_FACTOR_RANGE = (0.5, 4.0)
# Further extrapolation would amplify the noise of the updates.
MAX_ADAPTER_SCALE = 2.0
MAX_RESCALING_STEPS = 4
RELATIVE_TOLERANCE = 0.05
MIN_KL = 1e-9


class KLController:
    """Measures on the training prompts only. Its state is the metrics of earlier steps, so it resumes with them."""

    def __init__(
        self, policy: Policy, judge: PreferenceModel | None, prompts: Sequence[EncodedPrompt], args: MCHFConfig
    ) -> None:
        assert args.target_kl is not None
        self.policy, self.judge, self.args, self.target_kl = policy, judge, args, args.target_kl
        self.prompts = [prompts[index] for index in shuffle_prompt_indices(len(prompts), args)]
        sample_length = fmean(len(prompt.ids) for prompt in prompts) + args.max_completion_length
        self.sample_count = int(np.clip(MEASUREMENT_TOKENS / sample_length, *MEASUREMENT_SAMPLE_RANGE))

    def choose_beta(self, rows: Sequence[Metrics]) -> float:
        """Return the beta of the step that follows `rows`. A small KL is proportional to 1 / beta²."""
        if not rows or "train_kl" not in rows[-1]:
            return self._estimate_initial_beta()
        return float(rows[-1]["beta"] * np.clip(math.sqrt(rows[-1]["train_kl"] / self.target_kl), *BETA_FACTOR_RANGE))

    def finish_step(self, step: int, beta: float) -> Metrics:
        """Measure the trained policy and return its metrics. After the last step, rescale the adapter to the target."""
        kl = self._measure_kl(step)
        if step < self.args.num_markov_steps:
            return {"beta": beta, "train_kl": kl}
        scale, kl = self._search_scale(step, kl)
        return {"beta": beta, "train_kl": kl, "adapter_scale": scale}

    def _search_scale(self, step: int, kl: float) -> tuple[float, float]:
        """Apply and return the best scale, with its KL. This is the secant method on log KL against log scale."""
        scale, exponent, kl_by_scale = 1.0, 2.0, {1.0: kl}
        for _ in range(MAX_RESCALING_STEPS):
            factor = min(MAX_ADAPTER_SCALE / scale, (self.target_kl / kl) ** (1 / exponent))
            if abs(kl / self.target_kl - 1) <= RELATIVE_TOLERANCE or math.isclose(factor, 1):
                break
            self._scale_adapter(factor)
            scale, previous_kl, kl = scale * factor, kl, self._measure_kl(step)
            kl_by_scale[scale] = kl
            exponent = float(np.clip(math.log(kl / previous_kl) / math.log(factor), 0.5, 4))
        # The KL of a large update need not grow with its scale, so the last trial may not be the best.
        best_scale = min(kl_by_scale, key=lambda trial: abs(kl_by_scale[trial] - self.target_kl))
        self._scale_adapter(best_scale / scale)
        return best_scale, kl_by_scale[best_scale]

    def _scale_adapter(self, factor: float) -> None:
        for name, weight in self.policy.get_adapter_weights().items():
            if "lora_B" in name or "lora_embedding_B" in name:
                weight.mul_(factor)

    def _estimate_initial_beta(self) -> float:
        """Tilting `ref` by `exp(f / beta)` has a KL of `Var(f) / (2 beta²)` if the column-sum reward f is Gaussian."""
        if self.judge is None:
            return self.args.beta
        with self.policy.as_reference():
            groups = self._sample_groups("Estimating beta", 0, PILOT_PROMPT_COUNT, PILOT_COMPLETION_COUNT)
        texts = [self._decode_samples(prompt, samples) for prompt, samples in groups]
        with self.judge.load_on_device():
            matrices = self.judge.batch_utilities([prompt.source for prompt, _ in groups], texts) if groups else []
        variances = [float(compute_utility(log_odds, self.args.link, 1.0).mean(0).var()) for log_odds in matrices]
        return math.sqrt(fmean(all_gather_objects(self.args, variances)) / (2 * self.target_kl)) or self.args.beta

    def _decode_samples(self, prompt: EncodedPrompt, samples: Sequence[Completion]) -> list[SampledCompletion]:
        ids = [sample.ids for sample in samples]
        texts, finished = self.policy.decoder.decode_group(*prompt, ids)
        return list(map(attach_tokens, texts, ids, finished))

    def _measure_kl(self, step: int) -> float:
        groups = self._sample_groups(f"Step {step}: measuring the KL", step, self.sample_count, 1)
        samples = [PromptCompletion(prompt.ids, sample.ids) for prompt, [sample] in groups]
        with self.policy.lockstep.synchronize_ranks():
            total = sum_token_kls(self.policy, samples)
        return max(MIN_KL, sum(all_gather_objects(self.args, [total])) / self.sample_count)

    def _sample_groups(
        self, description: str, step: int, group_count: int, group_size: int
    ) -> list[tuple[EncodedPrompt, list[Completion]]]:
        """Return this rank's groups. The prompts repeat if there are fewer than `group_count`."""
        prompts = [self.prompts[index % len(self.prompts)] for index in range(group_count)]
        shard_size = self.policy.count_prompts_per_batch([prompt.ids for prompt in prompts], group_size)
        groups: list[tuple[EncodedPrompt, list[Completion]]] = []
        with self.policy.lockstep.synchronize_ranks():
            for shard in iterate_rank_shards(self.args, description, group_count, shard_size):
                seeds = [derive_seed(self.args.seed, Stream.KL_CONTROL, step, index) for index in shard]
                samples = self.policy.generate([prompts[index].ids for index in shard], group_size, seeds)
                groups += zip(prompts[shard.start : shard.stop], samples, strict=True)
        self.policy.backend.release_memory()
        return groups
