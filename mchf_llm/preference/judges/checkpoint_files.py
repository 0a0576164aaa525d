"""Reads single tensors of a checkpoint, for heads that no transformers class loads."""

import json
from collections.abc import Sequence
from pathlib import Path
from pickle import UnpicklingError

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_NAME, cached_file

from mchf_llm.modeling.loading import find_optional_file, wrap_load_errors


def read_weight(name: str, key: str, filenames: Sequence[str] = (SAFE_WEIGHTS_NAME,)) -> Tensor | None:
    """Return the tensor `key` from the first of `filenames` that checkpoint `name` has, sharded or not, or None."""
    with wrap_load_errors("preference model", name):
        for filename in filenames:
            if index := find_optional_file(name, f"{filename}.index.json"):
                shard = json.loads(Path(index).read_bytes())["weight_map"].get(key)
                return _read_tensor(cached_file(name, shard), key) if shard else None
            if file := find_optional_file(name, filename):
                return _read_tensor(file, key)
    return None


def _read_tensor(file: str, key: str) -> Tensor | None:
    if file.endswith(".safetensors"):
        with safe_open(file, "pt") as weights:
            return weights.get_tensor(key) if key in weights.keys() else None  # noqa: SIM118
    try:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=True).get(key)
    except (UnpicklingError, RuntimeError, AttributeError) as error:
        raise ValueError(f"{Path(file).name} is not a state dict of tensors") from error
