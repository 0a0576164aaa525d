"""Every use of a private API of transformers' models. Importing this module fails if one of them has changed."""

from collections.abc import Iterator
from contextlib import contextmanager
from inspect import signature
from pathlib import Path

import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.hub import cached_file, cached_files


def check_private_names() -> None:
    """Raise `ImportError` if a private name that this module uses is gone."""
    required_names = [
        (dir(PreTrainedConfig), "_attn_implementation"),
        (dir(PreTrainedModel), "_supports_attention_backend"),
        (dir(PreTrainedModel), "_supports_sdpa"),
        (list(signature(cached_files).parameters), "_raise_exceptions_for_missing_entries"),
    ]
    for available_names, name in required_names:
        if name not in available_names:
            raise ImportError(
                f"transformers {transformers.__version__} is not supported: it has no {name}; "
                "install the version in constraints.txt"
            )


check_private_names()


def supports_custom_attention(model: PreTrainedModel) -> bool:
    """Return whether `model` looks its attention function up by name, and SDPA can express that function."""
    return bool(model._supports_attention_backend and model._supports_sdpa)


@contextmanager
def select_attention(config: PreTrainedConfig, name: str) -> Iterator[None]:
    original, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = original


def find_optional_file(name: str | Path, filename: str, revision: str | None = None) -> str | None:
    """Return the local path of the model's file, downloading it if needed, or None if the model has no such file."""
    return cached_file(name, filename, revision=revision, _raise_exceptions_for_missing_entries=False)
