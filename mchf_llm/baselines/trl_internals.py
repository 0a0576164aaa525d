"""Every use of TRL's private or undocumented API: subclasses of its trainers that train on given token ids."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, Protocol

import torch
import trl
from datasets import Dataset
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from trl.trainer import add_fused_lm_head
from trl.trainer.dpo_trainer import DataCollatorForPreference

from mchf_llm.baselines.private_api import build_version_error, replace_attribute, require_methods
from mchf_llm.baselines.transformers_internals import ResumableTrainer, check_transformers_api
from mchf_llm.errors import DivergenceError
from mchf_llm.generation.token_sampling import NON_FINITE_MESSAGE
from mchf_llm.modeling.sequences import PromptCompletion, TokenIds, flatten_groups
from mchf_llm.runs.pool import SampledGroup

DPO_METHODS = {
    "_send_telemetry": "",
    "_prepare_dataset": "dataset, processing_class, args, dataset_name",
}
RLOO_METHODS = {
    "_send_telemetry": "",
    "_tokenize_prompts": "prompts",
    "_generate_single_turn": "prompt_ids, images, num_generations",
    "_generate_and_score_completions": "inputs",
    "_get_per_token_logps_and_entropies": (
        "model, input_ids, attention_mask, logits_to_keep, batch_size, compute_entropy, compute_aux_loss, images"
    ),
}
# The robust loss divides by 1 − 2 × label_smoothing.
MAX_LABEL_SMOOTHING = 0.4999


def check_dpo_api() -> None:
    check_transformers_api()
    require_methods("trl", trl.DPOTrainer, DPO_METHODS)
    require_methods("trl", DataCollatorForPreference, {"torch_call": "examples"})


def check_rloo_api() -> None:
    check_transformers_api()
    require_methods("trl", trl.RLOOTrainer, RLOO_METHODS)


class TRLAdapter(ResumableTrainer):
    """Precedes a TRL trainer among a class's bases."""

    def __init__(self, model: Any, **kwargs: Any) -> None:
        # On a quantized model TRL casts the adapter to bfloat16, which would round small updates away.
        original_weights = {weight: weight.data for weight in model.parameters() if weight.requires_grad}
        super().__init__(model=model, **kwargs)
        for weight, data in original_weights.items():
            weight.data = data
        # TRL copies a trained adapter to serve as the reference. The reference model has no adapter.
        if "ref" in self.model.peft_config:
            self.model.delete_adapter("ref")

    def _send_telemetry(self) -> None:
        """Disabled."""


class _PreferenceCollator(DataCollatorForPreference):
    def torch_call(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        label_smoothing = torch.tensor([example["label_smoothing"] for example in examples])
        return {**super().torch_call(examples), "label_smoothing": label_smoothing}


class TokenizedDPOTrainer(TRLAdapter, trl.DPOTrainer):
    """DPO on token ids, with a soft label per pair. `args.loss_type` must be "robust".

    An example has `prompt_ids`, `chosen_ids`, `rejected_ids` and `label_smoothing`, the probability that the rejected
    completion wins. If examples have `ref_chosen_logps` and `ref_rejected_logps`, the reference model is not run.
    """

    def __init__(self, model: Any, examples: list[dict[str, Any]], temperature: float, **kwargs: Any) -> None:
        collator = _PreferenceCollator(pad_token_id=0)
        super().__init__(model, data_collator=collator, train_dataset=Dataset.from_list(examples), **kwargs)
        replace_attribute("trl", collator, "pad_to_multiple_of", self.args.pad_to_multiple_of)
        replace_attribute("trl", self, "precompute_ref_logps", "ref_chosen_logps" in examples[0])
        # TRL has installed the same head with temperature 1.
        outputs = ("log_probs", "entropy", "mean_logits", "is_top1")
        add_fused_lm_head(model.get_base_model(), temperature=temperature, outputs=outputs)

    def _prepare_dataset(self, dataset: Dataset, *args: Any, **kwargs: Any) -> Dataset:
        """TRL would tokenize the text again, and append a stop token even to a truncated completion."""
        return dataset

    def compute_loss(self, model: Any, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        # With its parameter at ε / (2ε − 1), the robust loss equals the sigmoid loss with the label 1 − ε.
        epsilon = inputs.pop("label_smoothing").clamp(max=MAX_LABEL_SMOOTHING)
        replace_attribute("trl", self, "label_smoothing", epsilon / (2 * epsilon - 1))
        return super().compute_loss(model, inputs, *args, **kwargs)


class SequenceLogProbs:
    """The log-probabilities that TRL computes for one batch, keyed by model and token ids, not by call order."""

    def __init__(self) -> None:
        self._values: dict[tuple[bool, PromptCompletion], float] = {}

    def add_batch(self, is_reference: bool, input_ids: Tensor, attention_mask: Tensor, token_log_probs: Tensor) -> None:
        """`token_log_probs` covers the last columns of `input_ids`, which hold the completions."""
        start, mask = input_ids.shape[1] - token_log_probs.shape[1], attention_mask.cpu().bool()
        totals = (token_log_probs.detach().cpu().double() * mask[:, start:]).sum(1).tolist()
        for ids, row_mask, total in zip(input_ids.tolist(), mask.tolist(), totals, strict=True):
            prompt, completion = compress(ids[:start], row_mask[:start]), compress(ids[start:], row_mask[start:])
            self._values[is_reference, PromptCompletion(tuple(prompt), tuple(completion))] = total

    def get_group(self, group: SampledGroup, *, is_reference: bool) -> list[float]:
        sequences = flatten_groups([group.prompt_ids], [group.completion_ids])
        if any((is_reference, sequence) not in self._values for sequence in sequences):
            model_name = "reference model" if is_reference else "policy"
            problem = f"RLOOTrainer did not score the token ids of prompt {group.prompt_index} under the {model_name}"
            raise build_version_error("trl", problem)
        return [self._values[is_reference, sequence] for sequence in sequences]


class RolloutListener(Protocol):
    def compute_rewards(self, indices: Sequence[int], completion_ids: Sequence[Sequence[int]]) -> list[float]:
        """Return the reward of each completion. `indices` holds the prompt index of each."""

    def save_batch(self, log_probs: SequenceLogProbs, update: int) -> None:
        """Called once the batch has been both scored and rewarded, before it is trained on."""


class TokenizedRLOOTrainer(TRLAdapter, trl.RLOOTrainer):
    """RLOO on the prompts `prompt_ids[index]` for each of `indices`. TRL's dataset holds the indices, as strings."""

    def __init__(
        self,
        model: Any,
        prompt_ids: Sequence[TokenIds],
        indices: Sequence[int],
        listener: RolloutListener,
        **kwargs: Any,
    ) -> None:
        # TRL's logged metrics `rewards/reward/*` take their name from this function.
        def reward(prompts: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
            return listener.compute_rewards(list(map(int, prompts)), completion_ids)

        dataset = Dataset.from_dict({"prompt": list(map(str, indices))})
        super().__init__(model, reward_funcs=reward, train_dataset=dataset, **kwargs)
        self._prompt_ids, self._listener = prompt_ids, listener
        self._adapter_layer = next(module for module in model.modules() if isinstance(module, BaseTunerLayer))
        self._batch_log_probs: SequenceLogProbs | None = None

    def _tokenize_prompts(self, prompts: list[str]) -> tuple[list[list[int]], None]:
        return [list(self._prompt_ids[int(index)]) for index in prompts], None

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> list[list[int]]:
        try:
            return list(super()._generate_single_turn(*args, **kwargs))
        except RuntimeError as error:
            if "probability tensor" not in str(error):
                raise
            raise DivergenceError(NON_FINITE_MESSAGE) from error

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        log_probs = self._batch_log_probs = SequenceLogProbs()
        batch = super()._generate_and_score_completions(inputs)
        self._batch_log_probs = None
        self._listener.save_batch(log_probs, self.state.global_step)
        return batch

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, ...]:
        result = super()._get_per_token_logps_and_entropies(model, input_ids, attention_mask, *args, **kwargs)
        if self._batch_log_probs is not None:
            self._batch_log_probs.add_batch(self._adapter_layer.disable_adapters, input_ids, attention_mask, result[0])
        return tuple(result)
