"""Loading of a judge without model weights, for a dry run. Servers, functions and panels load as in a real run."""

from collections.abc import Sequence
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from mchf_llm.data.column_selection import ColumnRequest
from mchf_llm.data.records import Prompt
from mchf_llm.modeling.loading import load_config
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.preference.judges.reward import RewardJudge, load_reward_tokenizer
from mchf_llm.preference.judges.template import Template
from mchf_llm.preference.learned.model import load_learned_model, read_head_files
from mchf_llm.preference.pairwise import PairwiseJudge
from mchf_llm.preference.registry import JudgeFactory, JudgeSource, load_judge_spec
from mchf_llm.preference.spec import resolve_judge_spec
from mchf_llm.preference.tokenizer import load_judge_tokenizer


class UnloadedJudge(PreferenceModel):
    """Stands for a local model whose config, tokenizer and template have been validated. Every pair ties."""

    def __init__(self, factory: JudgeFactory, name: str, options: dict[str, Any], is_cached: bool) -> None:
        self.name, self.is_cached = name, is_cached
        if factory is load_learned_model:
            config = read_head_files(name)[0]
            self._is_pairwise = config["cross_encoder"]
            self._is_reward = not (config["cross_encoder"] or config["cyclic_dim"] or config["group_weights"])
        else:
            assert isinstance(factory, type)
            self._is_pairwise, self._is_reward = issubclass(factory, PairwiseJudge), issubclass(factory, RewardJudge)
        parameter = signature(factory).parameters.get("template")
        self.template = Template(options.get("template", parameter.default)) if parameter else None
        if self._is_reward and factory is not load_learned_model:
            # An adapter has no config of its own. Detecting its format has read the adapter's config.
            load_reward_tokenizer(name)
        else:
            load_config(name, "preference model")
            load_judge_tokenizer(name)

    @property
    def column_request(self) -> ColumnRequest:
        return self.template.column_request if self.template else ColumnRequest()

    @property
    def is_reward(self) -> bool:
        return self._is_reward

    @property
    def has_pairwise_cost(self) -> bool:
        return self._is_pairwise

    def judge(self, prompts: Sequence[Prompt], responses: Sequence[Sequence[str]]) -> list[Tensor]:
        return [torch.zeros(len(group), len(group)) for group in responses]


def load_judge_without_weights(source: JudgeSource) -> PreferenceModel:
    return load_judge_spec(resolve_judge_spec(source, {}), UnloadedJudge)
