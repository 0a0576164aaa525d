"""Loading of a `PreferenceModel` from any supported judge source."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.utils import find_adapter_config_file

from mchf_llm.errors import InputError
from mchf_llm.modeling.loading import find_optional_file, fingerprint_model, load_config, wrap_load_errors
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.preference.cache import JudgmentCache
from mchf_llm.preference.judges.checkpoint_files import read_weight
from mchf_llm.preference.judges.function import FunctionJudge, JudgeFunction
from mchf_llm.preference.judges.gpm import VALUE_HEAD, GeneralPreferenceModel
from mchf_llm.preference.judges.language_model import LanguageModelJudge, RLHFlowPairModel
from mchf_llm.preference.judges.listwise import ListwiseJudge
from mchf_llm.preference.judges.pairrm import PairRM
from mchf_llm.preference.judges.panel import Panel
from mchf_llm.preference.judges.remote import RemoteJudge
from mchf_llm.preference.judges.reward import RewardModel
from mchf_llm.preference.judges.value_head import (
    OPENRLHF_ARCHITECTURES,
    LlamaFactoryRewardModel,
    OpenRLHFRewardModel,
    has_value_head_file,
)
from mchf_llm.preference.learned.model import CONFIG_FILE, load_learned_model
from mchf_llm.preference.names import get_judge_name
from mchf_llm.preference.options import validate_judge_options
from mchf_llm.preference.pairwise import PairwiseJudge
from mchf_llm.preference.spec import JudgeName, JudgeSpec, PanelSpec, resolve_judge_spec

JudgeSource = str | Path | PreferenceModel | JudgeFunction | Mapping[str, Any]
JudgeFactory = Callable[..., PreferenceModel]
# Takes a local model's factory, its name, its validated options, and whether to cache its judgments.
CheckpointLoader = Callable[[JudgeFactory, str, dict[str, Any], bool], PreferenceModel]

FACTORIES_BY_PREFIX: dict[str, JudgeFactory] = {"llm": LanguageModelJudge, "rlhflow": RLHFlowPairModel}


def load_preference_model(
    source: JudgeSource,
    device: str | torch.device | None = None,
    dtype: torch.dtype = torch.float32,
    **options: Any,
) -> PreferenceModel:
    """Load a judge.

    Args:
        source: A model directory or Hub id, `FILE.py:FUNCTION`, `llm:MODEL`, `rlhflow:MODEL`, the URL of an
            OpenAI-compatible server, `listwise:URL`, a YAML file, a mapping with the content of such a file, a
            function or a judge.
        device: The device of a local model. Defaults to the machine's accelerator, or else the CPU.
        dtype: The precision of a local model.
        **options: The judge's options, such as `template`, `max_length`, `include_reasoning` or `cache`.

    Returns:
        The judge.

    Raises:
        InputError: The source cannot be loaded, or an option is invalid.
        ServiceUnavailableError: The judge's server cannot be reached.
    """
    device = torch.device(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
    return load_judge_spec(resolve_judge_spec(source, options), partial(_load_checkpoint, device, dtype))


def load_judge_spec(spec: JudgeSpec | PanelSpec, load_checkpoint: CheckpointLoader) -> PreferenceModel:
    if isinstance(spec, PanelSpec):
        Panel.validate_config(len(spec.members), spec.weights, spec.combine)
        members = [load_judge_spec(member, load_checkpoint) for member in spec.members]
        return Panel(members, spec.weights, spec.combine, spec.names)
    name, options = spec.source, dict(spec.options)
    if "include_reasoning" in options:
        if not isinstance(value := options.pop("include_reasoning"), bool):
            raise InputError(f"the judge's include_reasoning is {value!r}; it must be true or false")
        return _copy_with_reasoning(load_judge_spec(JudgeSpec(name, options), load_checkpoint), value)
    is_cached = options.pop("cache", True)
    if not isinstance(name, JudgeName):
        validate_judge_options(FunctionJudge, options, get_judge_name(name))
        return _wrap_object(name)
    if name.scheme == "python":
        validate_judge_options(FunctionJudge, options, name.location)
        return _load_from_file(name)
    if name.is_server:
        judge_class = RemoteJudge if name.scheme == "url" else ListwiseJudge
        validate_judge_options(judge_class, options, "at that URL")
        remote = judge_class(name.location, **options)
        remote.cache = JudgmentCache(remote.identity) if is_cached else None
        return remote
    factory = FACTORIES_BY_PREFIX.get(name.scheme) or _detect_factory(name.location)
    validate_judge_options(factory, options, name.location)
    return load_checkpoint(factory, name.location, options, is_cached)


def _load_checkpoint(
    device: torch.device, dtype: torch.dtype, factory: JudgeFactory, name: str, options: dict[str, Any], is_cached: bool
) -> PreferenceModel:
    judge = factory(name, device, dtype, **options)
    if isinstance(judge, PairwiseJudge) and is_cached:
        judge.cache = JudgmentCache([type(judge).__name__, fingerprint_model(name), dtype, options])
    return judge


def _copy_with_reasoning(judge: PreferenceModel, include_reasoning: bool) -> PreferenceModel:
    """The caller may use `judge` elsewhere, so it is not modified."""
    judge = copy.copy(judge)
    judge.include_reasoning = include_reasoning
    if isinstance(judge, Panel):
        judge.judges = [_copy_with_reasoning(member, include_reasoning) for member in judge.judges]
    return judge


def _load_from_file(name: JudgeName) -> PreferenceModel:
    if not name.function:
        raise InputError(f"the judge {name.location} names no function; write {name.location}:FUNCTION")
    return FunctionJudge.load_from_file(Path(name.location), name.function)


def _wrap_object(source: object) -> PreferenceModel:
    if isinstance(source, PreferenceModel):
        return source
    function = getattr(source, "utilities", source)
    if not callable(function):
        raise InputError(f"a {type(source).__name__} is not a preference model: it has no `utilities` method")
    return FunctionJudge(function)


def _detect_factory(name: str) -> JudgeFactory:
    """Infer the judge class from the checkpoint's files. A language model needs the `llm:` prefix instead."""
    with wrap_load_errors("preference model", name):
        if find_optional_file(name, CONFIG_FILE):
            return load_learned_model
        has_head_file = has_value_head_file(name)
        if find_adapter_config_file(name):
            return LlamaFactoryRewardModel if has_head_file else RewardModel
    config = load_config(name, "preference model")
    if hasattr(config, "source_prefix_id"):
        return PairRM
    if any(architecture.endswith("ForSequenceClassification") for architecture in config.architectures or ()):
        return RewardModel
    if "pair-preference-model" in name.lower():
        return RLHFlowPairModel
    architecture = (config.architectures or [config.model_type])[0]
    if architecture in OPENRLHF_ARCHITECTURES:
        return OpenRLHFRewardModel
    if has_head_file:
        return LlamaFactoryRewardModel
    if read_weight(name, VALUE_HEAD) is not None:
        return GeneralPreferenceModel
    raise InputError(
        f"{name} is a {architecture}, and not a preference model; to use it as an LLM judge, write llm:{name}"
    )
