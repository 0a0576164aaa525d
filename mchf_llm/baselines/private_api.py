"""Checks that a library still has the private API that the baselines depend on.

An override of a method that the library has renamed is never called, and training would continue with wrong results.
"""

from collections.abc import Mapping
from importlib.metadata import version
from inspect import signature

from mchf_llm.errors import InputError


def build_version_error(library: str, problem: str) -> InputError:
    return InputError(
        f"{library} {version(library)} is not supported by the dpo and rloo baselines: {problem}; "
        f"install the {library} version that mchf-llm requires"
    )


def require_methods(library: str, owner: type, signatures: Mapping[str, str]) -> None:
    """Raise unless `owner` has each method of `signatures`, with those comma-separated parameters after `self`."""
    for name, expected in signatures.items():
        method = getattr(owner, name, None)
        if not callable(method):
            raise build_version_error(library, f"{owner.__name__} has no method {name}")
        actual = ", ".join(list(signature(method).parameters)[1:])
        if actual != expected:
            raise build_version_error(library, f"{owner.__name__}.{name} takes ({actual}), expected ({expected})")


def replace_attribute(library: str, instance: object, name: str, value: object) -> None:
    """Set an attribute that the library has defined on `instance`. Raise if it has not, as nothing would read it."""
    if not hasattr(instance, name):
        raise build_version_error(library, f"{type(instance).__name__} has no attribute {name}")
    setattr(instance, name, value)
