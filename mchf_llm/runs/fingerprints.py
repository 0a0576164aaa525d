"""Content digests, which detect changed inputs. They are stored, so their values must not change."""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from mchf_llm.utils.atomic_io import encode_json_value

MODEL_FILE_SUFFIXES = (".safetensors", ".bin", ".json", ".jinja", ".model")
METADATA_FILES = ("training.json", "metrics.json", "hub.json")
PROVENANCE_FIELDS = ("peft_version", "base_model_name_or_path", "revision", "auto_mapping", "inference_mode")
SAMPLE_COUNT, SAMPLE_BYTES = 64, 4096


class CompatibleDigest(str):
    """A digest that also equals `legacy_digest`, which earlier releases stored for the same input.

    Such a run therefore resumes, and its record then holds the current digest.
    """

    legacy_digest: str

    def __new__(cls, digest: str, legacy_digest: str = "") -> Self:
        instance = super().__new__(cls, digest)
        instance.legacy_digest = legacy_digest or digest
        return instance

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(other) in (str(self), self.legacy_digest)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def compute_key(content: object) -> bytes:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=encode_json_value).encode()).digest()


def compute_digest(content: object) -> str:
    return compute_key(content).hex()[:16]


def is_digest(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch("[0-9a-f]{16}", value))


def digest_items(items: Iterable[object]) -> str:
    """Digest `items` incrementally, for collections too large to serialize at once."""
    hasher = hashlib.sha256()
    for item in items:
        hasher.update(compute_key(item))
    return hasher.hexdigest()[:16]


def digest_weights(weights: Iterable[Any], dtype: Any = None) -> str:
    """Digest a strided sample of each tensor, rounded to `dtype` if one is given."""
    samples = (weight.data.flatten()[:: -(-weight.numel() // SAMPLE_COUNT) | 1] for weight in weights)
    return digest_items((sample.to(dtype) if dtype else sample).tolist() for sample in samples)


def digest_adapter_config(peft_config: Any) -> str:
    """Digest the enabled options only, because later PEFT versions add options that are disabled."""
    return compute_digest(
        {name: value for name, value in peft_config.to_dict().items() if value and name not in PROVENANCE_FIELDS}
    )


def digest_directory(directory: str) -> str:
    """Digest a model's files, independently of their location. Large files are sampled."""
    files = sorted(
        path
        for path in Path(directory).iterdir()
        if path.suffix in MODEL_FILE_SUFFIXES and path.name not in METADATA_FILES
    )
    return digest_items([path.name, path.stat().st_size, _hash_file_samples(path)] for path in files)


def _hash_file_samples(path: Path) -> str:
    size, hasher = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size, max(SAMPLE_BYTES, size // SAMPLE_COUNT)):
            file.seek(start)
            hasher.update(file.read(SAMPLE_BYTES))
    return hasher.hexdigest()
