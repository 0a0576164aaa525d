"""The judge interface, and the validation of every judge's output."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from math import perm

import torch
from torch import Tensor, nn

from mchf_llm.chain.links import is_antisymmetric
from mchf_llm.data.column_selection import ColumnRequest
from mchf_llm.data.records import Prompt, as_text, extract_answer, restore_structure
from mchf_llm.errors import InputError
from mchf_llm.preference.subset import judge_subsets
from mchf_llm.utils.input_version import uses_legacy_inputs

Pair = tuple[str, str]


class PreferenceModel(ABC):
    """The base class of all judges. Subclass it and implement `judge`.

    A judge's matrices contain log-odds, and `[i, j] > 0` means that completion j beats completion i.

    Attributes:
        include_reasoning: Whether the judge receives a completion's reasoning. By default it receives only the final
            answer, which is empty if the reasoning is unfinished.
        column_names: The dataset columns that the judge reads with `get_columns(prompt)`.
    """

    include_reasoning: bool = False
    column_names: Sequence[str] = ()
    _execution_device: torch.device | None = None

    @property
    def column_request(self) -> ColumnRequest:
        """The columns that the judge receives. By default, `column_names`."""
        return ColumnRequest(frozenset(self.column_names))

    @property
    def networks(self) -> list[nn.Module]:
        """The modules that the judge runs in this process."""
        return []

    def offload_to_cpu(self, device: torch.device) -> None:
        """Move the judge's networks to the CPU, where they stay except inside `load_on_device`.

        Args:
            device: The device that `load_on_device` moves them to.
        """
        self._execution_device = device
        self._move_networks(torch.device("cpu"))

    @contextmanager
    def load_on_device(self) -> Iterator[None]:
        """Keep an offloaded judge on its device for the duration of the block. Blocks may be nested."""
        device, self._execution_device = self._execution_device, None
        if device is not None:
            self._move_networks(device)
        try:
            yield
        finally:
            if device is not None:
                self.offload_to_cpu(device)

    def _move_networks(self, device: torch.device) -> None:
        for network in self.networks:
            if not getattr(network, "is_quantized", False):
                network.to(device)

    @property
    def is_reward(self) -> bool:
        """Whether the log-odds are known to be differences of a scalar reward."""
        return False

    @property
    def has_pairwise_cost(self) -> bool:
        """Whether the cost grows with the number of pairs, so that a subset is cheaper than the complete matrix."""
        return False

    def prepare_completion(self, completion: str) -> str:
        """Convert a completion to the text that this judge receives.

        Args:
            completion: A sampled or given completion.

        Returns:
            The text, without reasoning unless `include_reasoning` is set. If it has well-formed tool calls or
            reasoning, its `message` attribute is the assistant's message.
        """
        if uses_legacy_inputs():
            return completion
        return restore_structure(completion) if self.include_reasoning else extract_answer(completion)

    @abstractmethod
    def judge(self, prompts: Sequence[Prompt], responses: Sequence[Sequence[str]]) -> list[Tensor]:
        """Compute the log-odds among each prompt's completions. Callers use `batch_utilities`, which validates them.

        Args:
            prompts: Each is a string or a list of chat messages.
            responses: For each prompt, its n distinct completions.

        Returns:
            For each prompt, a finite, antisymmetric n × n matrix.
        """

    def win_probability(self, log_odds: Tensor) -> Tensor:
        """Convert log-odds to the values that a win rate averages.

        Args:
            log_odds: This judge's log-odds, of any shape.

        Returns:
            Values from 0 to 1, of the same shape. The default is the sigmoid.
        """
        return log_odds.sigmoid()

    def utilities(self, prompt: Prompt, responses: Sequence[str]) -> Tensor:
        """Compute the log-odds among the completions of one prompt.

        Args:
            prompt: A string or a list of chat messages.
            responses: The n completions.

        Returns:
            An antisymmetric n × n float32 matrix, in which `[i, j]` is the log-odds that completion j beats i.
        """
        return self.batch_utilities([prompt], [responses])[0]

    def batch_utilities(self, prompts: Sequence[Prompt], responses: Sequence[Sequence[str]]) -> list[Tensor]:
        """Compute `utilities` for several prompts. Identical completions are judged once, and tie.

        Args:
            prompts: Each is a string or a list of chat messages.
            responses: For each prompt, one or more completions.

        Returns:
            One matrix for each prompt.

        Raises:
            InputError: A matrix has the wrong shape, is not finite or is not antisymmetric.
        """
        return self._judge_distinct_texts(self.judge, prompts, responses)

    def estimate_utilities(
        self, prompts: Sequence[Prompt], responses: Sequence[Sequence[str]], comparisons_per_prompt: int
    ) -> list[Tensor]:
        """Estimate `batch_utilities` from a subset of the pairs. It is exact for a judge without `has_pairwise_cost`.

        Args:
            prompts: Each is a string or a list of chat messages.
            responses: For each prompt, one or more completions.
            comparisons_per_prompt: The maximum number of a prompt's comparisons. Each is one pair in one order, so
                n completions have n (n − 1).

        Returns:
            One matrix for each prompt, in which the pairs that were not judged are imputed.
        """
        if not (isinstance(comparisons_per_prompt, int) and comparisons_per_prompt > 0):
            raise InputError(f"comparisons_per_prompt is {comparisons_per_prompt!r}; it must be a positive integer")
        if not self.has_pairwise_cost or all(perm(len(group), 2) <= comparisons_per_prompt for group in responses):
            return self.batch_utilities(prompts, responses)
        judge = partial(judge_subsets, self._judge_ordered_pairs, comparison_count=comparisons_per_prompt)
        return self._judge_distinct_texts(judge, prompts, responses)

    def _judge_ordered_pairs(self, prompts: Sequence[Prompt], pairs: Sequence[Sequence[Pair]]) -> list[Tensor]:
        """Like `pair_utilities`, except that a judge with a position bias sees each pair in the given order only."""
        return self.pair_utilities(prompts, pairs)

    def _judge_distinct_texts(
        self, judge: Callable[..., list[Tensor]], prompts: Sequence[Prompt], responses: Sequence[Sequence[str]]
    ) -> list[Tensor]:
        if any(isinstance(group, str) or len(group) == 0 for group in responses):
            raise InputError("responses must be a list of one or more strings")
        responses = [list(map(self.prepare_completion, group)) for group in responses]
        index_maps = [_index_distinct_texts(group) for group in responses]
        matrices = judge(prompts, [list(index_map) for index_map in index_maps])
        expanded = []
        for prompt, group, index_map, matrix in zip(prompts, responses, index_maps, matrices, strict=True):
            indices = torch.tensor([index_map[text] for text in group])
            expanded.append(_validate_matrix(matrix, len(index_map), prompt)[indices[:, None], indices])
        return expanded

    def pair_utilities(self, prompts: Sequence[Prompt], pairs: Sequence[Sequence[Pair]]) -> list[Tensor]:
        """Compute the log-odds of selected pairs. A judge with `has_pairwise_cost` evaluates only these.

        Args:
            prompts: Each is a string or a list of chat messages.
            pairs: For each prompt, its completion pairs `(x, y)`.

        Returns:
            For each prompt, a vector with the log-odds that `y` beats `x` in each pair.
        """
        index_maps = [_index_distinct_texts(chain(*group)) for group in pairs]
        matrices = self.batch_utilities(prompts, [list(index_map) for index_map in index_maps])
        return [
            matrix[[index_map[x] for x, _ in group], [index_map[y] for _, y in group]]
            for group, index_map, matrix in zip(pairs, index_maps, matrices, strict=True)
        ]


def build_output_error(description: str, prompt: Prompt) -> InputError:
    return InputError(f"the preference model returned {description}, on the prompt {as_text(prompt)[:60]!r}")


def _index_distinct_texts(texts: Iterable[str]) -> dict[str, int]:
    return {text: index for index, text in enumerate(dict.fromkeys(texts))}


def _validate_matrix(matrix: Tensor, size: int, prompt: Prompt) -> Tensor:
    matrix = matrix.detach().to("cpu", torch.float32)
    if matrix.shape != (size, size):
        description = f"shape {tuple(matrix.shape)} for {size} completions, not ({size}, {size})"
    elif not matrix.isfinite().all():
        description = "NaN" if matrix.isnan().any() else "infinite log-odds"
    elif not is_antisymmetric(matrix):
        description = "a matrix that is not antisymmetric (log-odds have [i, j] = -[j, i]; probabilities do not)"
    else:
        return matrix
    raise build_output_error(description, prompt)
