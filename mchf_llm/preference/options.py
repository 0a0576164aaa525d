"""Validation of a judge's options, from a YAML file or keyword arguments, before the judge loads."""

import math
from collections.abc import Callable, Mapping
from inspect import Parameter, signature
from typing import Any, get_args

from mchf_llm.errors import InputError


def validate_judge_options(factory: Callable[..., object], options: Mapping[str, Any], judge_name: object) -> None:
    """A factory's options are its keyword-only parameters. Fractions are from 0 to 1; other numbers are positive."""
    parameters = signature(factory).parameters
    supported = {key: parameter for key, parameter in parameters.items() if parameter.kind is Parameter.KEYWORD_ONLY}
    for key, value in options.items():
        if key not in supported:
            hint = f"its options are {', '.join(supported)}" if supported else "it has none"
            raise InputError(f"{key!r} is not an option of the judge {judge_name}; {hint}")
        types = get_args(supported[key].annotation) or (supported[key].annotation,)
        if not (type(value) in types or (type(value) is int and float in types)):
            raise InputError(f"the judge's {key} has type {type(value).__name__}; expected {types[0].__name__}")
        if key.endswith("_fraction"):
            if not 0 <= value <= 1:
                raise InputError(f"the judge's {key} is {value}; it must be from 0 to 1")
        elif type(value) in (int, float) and not 0 < value < math.inf:
            raise InputError(f"the judge's {key} is {value}; it must be a number above 0")
