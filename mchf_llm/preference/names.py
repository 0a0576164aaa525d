"""The name and the digest that identify a judge in a run's record."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mchf_llm.config.yaml import read_yaml_mapping
from mchf_llm.modeling.loading import fingerprint_model
from mchf_llm.preference.base import PreferenceModel
from mchf_llm.preference.imports import find_local_imports
from mchf_llm.preference.judges.server import normalize_judge_url, parse_model_name
from mchf_llm.preference.spec import JudgeName, JudgeSpec, PanelSpec, parse_judge_name, resolve_judge_spec
from mchf_llm.runs.fingerprints import CompatibleDigest, compute_digest, digest_directory, digest_weights

# Options that affect speed, access or error handling, but no judgment.
UNCHECKED_OPTIONS = frozenset({"cache", "concurrency", "timeout", "tries", "api_key_env", "max_skipped_fraction"})

# The SHA-256 of a bundled judge file that was reworded, to its earlier text, which the legacy digest contains.
LEGACY_SOURCES = {
    "3611b82deff6aedc4b1002de0ab1f7f2edefe1599e6844eeeb32b0a61e59cfbf": "quickstart/raters.py.v1",
}

IdentifyDirectory = Callable[[str], Any]


def get_judge_name(source: object) -> str | None:
    if source is None or isinstance(source, str | Path):
        return None if source is None else str(source)
    return getattr(source, "__name__", type(source).__name__)


def digest_judge(source: object, judge: PreferenceModel | None) -> CompatibleDigest:
    """Return a machine-independent digest. A judge on the Hub or in memory is identified by its weights."""
    networks = judge.networks if judge else []
    weights = digest_weights(weight for network in networks for weight in network.parameters())
    identity = _identify_spec(resolve_judge_spec(source, {}), digest_directory)
    legacy_identity = _get_legacy_identity(source, digest_directory)
    return CompatibleDigest(compute_digest([identity, weights]), compute_digest([legacy_identity, weights]))


def digest_judge_sources(sources: Sequence[object]) -> CompatibleDigest:
    """Return a digest of judges that are not loaded. A model directory is identified by its files' metadata."""
    identities = [_identify_spec(resolve_judge_spec(source, {}), fingerprint_model) for source in sources]
    legacy_identities = [_get_legacy_identity(source, fingerprint_model) for source in sources]
    return CompatibleDigest(compute_digest(identities), compute_digest(legacy_identities))


def _identify_spec(spec: JudgeSpec | PanelSpec, identify_directory: IdentifyDirectory) -> Any:
    """Return a value that changes with the judge's code, files and options, but not with the spelling of a path."""
    if isinstance(spec, PanelSpec):
        members = [_identify_spec(member, identify_directory) for member in spec.members]
        return {"panel": members, "weights": spec.weights, "combine": spec.combine}
    name, options = spec.source, {key: value for key, value in spec.options.items() if key not in UNCHECKED_OPTIONS}
    identity: Any
    if not isinstance(name, JudgeName):
        identity = get_judge_name(name)
    elif name.is_server:
        identity = [normalize_judge_url(name.location), options.pop("model", "") or parse_model_name(name.location)]
        identity = identity if name.scheme == "url" else [name.scheme, *identity]
    elif name.scheme == "python" and (path := Path(name.location)).is_file():
        identity = [name.function, *hash_python_file(path)]
    else:
        model = identify_directory(name.location) if os.path.isdir(name.location) else name.location  # noqa: PTH112
        identity = model if name.scheme == "checkpoint" else [name.scheme, model]
    return {"judge": identity, "options": options} if options else identity


def hash_python_file(path: Path) -> list[Any]:
    """Return the hash of `path`, and those of the user's own modules that it imports."""
    return [_hash_file(path), sorted(map(_hash_file, find_local_imports(path)))]


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _get_legacy_identity(source: object, identify_directory: IdentifyDirectory) -> Any:
    """Stored digests depend on this function's exact result."""
    if isinstance(source, Mapping):
        return {str(key): _get_legacy_identity(value, identify_directory) for key, value in source.items()}
    if isinstance(source, list):
        return [_get_legacy_identity(member, identify_directory) for member in source]
    if not isinstance(source, str | Path):
        return source if isinstance(source, int | float) else get_judge_name(source)
    scheme, location, _ = parse_judge_name(str(source))
    if os.path.isdir(location):  # noqa: PTH112
        return identify_directory(location)
    if not os.path.isfile(location):  # noqa: PTH113
        return str(source)
    if scheme == "yaml":
        return _get_legacy_identity(read_yaml_mapping(Path(location), "judge's file"), identify_directory)
    legacy_name = LEGACY_SOURCES.get(_hash_file(Path(location)))
    return [str(source), (Path(__file__).parents[1] / legacy_name if legacy_name else Path(location)).read_bytes()]
