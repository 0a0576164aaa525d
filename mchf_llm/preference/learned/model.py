"""The preference models that mchf-llm trains, as judges, and their checkpoint format."""

import json
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModel
from transformers.utils import cached_file

from mchf_llm.data.records import Prompt
from mchf_llm.errors import InputError
from mchf_llm.modeling.loading import is_decoder, load_config, load_model, wrap_load_errors
from mchf_llm.preference.base import Pair, PreferenceModel, build_output_error
from mchf_llm.preference.config import parse_group_weights
from mchf_llm.preference.groups import GroupedJudge
from mchf_llm.preference.learned.encoding import TextEncoder
from mchf_llm.preference.learned.network import GroupedHead, PreferenceNetwork
from mchf_llm.preference.pairwise import LocalPairwiseJudge, Question
from mchf_llm.preference.tokenizer import load_judge_tokenizer
from mchf_llm.preference.truncation import EncodedText, get_context_length
from mchf_llm.utils.atomic_io import write_json

# Version 2 adds groups. A model without them is saved as version 1, which earlier releases can load.
FORMAT_VERSION = 2
CONFIG_FILE = "preference_config.json"
HEAD_FILE = "head.safetensors"
# BERT-like models have this layer. It is unused here, and many checkpoints lack it.
POOLER = "pooler"


class LearnedModel(PreferenceModel):
    def __init__(self, network: PreferenceNetwork, encoder: TextEncoder) -> None:
        self.network = network.eval()
        self.encoder = encoder

    @classmethod
    def from_backbone(
        cls,
        name: str | Path,
        cyclic_dim: int,
        max_length: int,
        dtype: torch.dtype,
        revision: str | None = None,
        group_weights: Mapping[str, float] | None = None,
    ) -> Self:
        """Build an untrained head on a pretrained encoder or decoder."""
        config, tokenizer = load_config(name, revision=revision), load_judge_tokenizer(name, revision)
        if config.is_encoder_decoder:
            raise InputError(f"{name} is an encoder-decoder; a preference model needs an encoder or a decoder")
        encoder = TextEncoder(tokenizer, is_decoder(config), get_context_length(config, tokenizer, max_length))
        backbone = load_model(AutoModel, name, dtype, unused=POOLER, revision=revision)
        return cls(PreferenceNetwork(backbone, cyclic_dim, group_weights), encoder)

    @property
    def networks(self) -> list[torch.nn.Module]:
        return [self.network]

    def save_pretrained(self, directory: str | Path) -> None:
        directory = Path(directory)
        self.network.backbone.save_pretrained(directory)
        self.encoder.tokenizer.save_pretrained(directory)
        save_file(self.network.head.state_dict(), directory / HEAD_FILE)
        config: dict[str, object] = {
            "format_version": 1,
            "cross_encoder": isinstance(self, CrossEncoder),
            "cyclic_dim": self.network.head.cyclic_dim,
            "is_decoder": self.encoder.is_decoder,
            "max_length": self.encoder.max_length,
            "include_reasoning": self.include_reasoning,
        }
        if isinstance(self, GroupedModel):
            # A list keeps the order of the heads, also if a tool sorts the keys.
            groups = [{"name": name, "weight": weight} for name, weight in self.head.group_weights.items()]
            config |= {"format_version": 2, "groups": groups}
        write_json(directory / CONFIG_FILE, config)


class VectorModel(LearnedModel):
    """Embeds each completion separately, so n forward passes give all n² utilities."""

    @property
    def is_reward(self) -> bool:
        return not self.network.head.cyclic_dim

    def _compute_features(self, prompts: Sequence[Prompt], responses: Sequence[Sequence[str]]) -> Sequence[Tensor]:
        texts = self.encoder.encode_groups(self.encoder.encode_untruncated, prompts, responses)
        return self.network.compute_features(texts).split([len(group) for group in responses])

    @torch.no_grad()
    def judge(self, prompts: Sequence[Prompt], responses: Sequence[Sequence[str]]) -> list[Tensor]:
        return list(map(self.network.head.compute_log_odds, self._compute_features(prompts, responses)))


class GroupedModel(VectorModel, GroupedJudge):
    """Has a head for each voter group. Its log-odds are those of the groups' population-weighted vote."""

    def __init__(self, network: PreferenceNetwork, encoder: TextEncoder) -> None:
        super().__init__(network, encoder)
        assert isinstance(network.head, GroupedHead)
        self.head, self.group_names = network.head, list(network.head.group_weights)

    @property
    def is_reward(self) -> bool:
        """A vote among rewards is not a reward."""
        return False

    @torch.no_grad()
    def judge_by_group(self, prompts: Sequence[Prompt], pairs: Sequence[Sequence[Pair]]) -> list[Tensor]:
        texts = [list(map(self.prepare_completion, chain(*prompt_pairs))) for prompt_pairs in pairs]
        index_maps, results = [{text: index for index, text in enumerate(dict.fromkeys(row))} for row in texts], []
        features = self._compute_features(prompts, list(map(list, index_maps)))
        for prompt, prompt_texts, index_map, rows in zip(prompts, texts, index_maps, features, strict=True):
            if not rows.isfinite().all():
                raise build_output_error("NaN or infinite log-odds", prompt)
            indices = [index_map[text] for text in prompt_texts]
            results.append(self.head.compute_group_log_odds(rows)[indices[::2], indices[1::2]].cpu())
        return results

    def combine_groups(self, log_odds: Tensor) -> Tensor:
        return self.head.combine_groups(log_odds)


class CrossEncoder(LearnedModel, LocalPairwiseJudge):
    """Encodes both completions in one input, so n completions cost n (n − 1) forward passes."""

    def encode_questions(self, questions: Sequence[Question]) -> list[EncodedText]:
        return self.encoder.encode_batch(self.encoder.encode_untruncated, questions)

    def score_texts(self, texts: Sequence[EncodedText]) -> Tensor:
        return self.network.head.compute_log_odds(self.network.compute_features(texts).unflatten(0, (-1, 2)))[:, 1, 0]


def get_model_class(is_cross_encoder: bool, has_groups: bool) -> type[LearnedModel]:
    return CrossEncoder if is_cross_encoder else GroupedModel if has_groups else VectorModel


def read_head_files(name: str | Path, revision: str | None = None) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return a saved model's config and the weights of its head."""
    with wrap_load_errors("preference model", name):
        config = json.loads(Path(cached_file(name, CONFIG_FILE, revision=revision)).read_text(encoding="utf-8"))
        if config["format_version"] > FORMAT_VERSION:
            raise InputError(f"{name} has format_version {config['format_version']}; upgrade mchf-llm to load it")
        groups = {group["name"]: group["weight"] for group in config.get("groups", ())}
        options = {key: config[key] for key in ("cross_encoder", "cyclic_dim", "is_decoder", "max_length")}
        options["include_reasoning"] = config.get("include_reasoning", False)
        options["group_weights"] = parse_group_weights(groups) if groups else None
        return options, load_file(cached_file(name, HEAD_FILE, revision=revision))


def build_head_error(name: str | Path) -> InputError:
    return InputError(f"{name}: {HEAD_FILE} does not contain the head that {CONFIG_FILE} describes")


def load_learned_model(name: str | Path, device: torch.device, dtype: torch.dtype) -> LearnedModel:
    config, head = read_head_files(name)
    group_weights = config["group_weights"]
    network = PreferenceNetwork(load_model(AutoModel, name, dtype), config["cyclic_dim"], group_weights)
    try:
        network.head.load_state_dict(head)
    except RuntimeError as error:
        raise build_head_error(name) from error
    encoder = TextEncoder(load_judge_tokenizer(name), config["is_decoder"], config["max_length"])
    model = get_model_class(config["cross_encoder"], bool(group_weights))(network.to(device), encoder)
    model.include_reasoning = config["include_reasoning"]
    return model
