"""Parse config dataclasses from flags and a `--config` recipe. A recipe is converted to flags, to share validation."""

import argparse
import json
from collections.abc import Iterable, Sequence
from dataclasses import Field, fields
from difflib import get_close_matches
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from transformers import HfArgumentParser, TrainingArguments
from transformers.hf_argparser import string_to_bool

from mchf_llm.cli.main import Parser, expand_home
from mchf_llm.config.yaml import parse_yaml_as_text, read_yaml_mapping
from mchf_llm.errors import InputError

INHERITED_HELP = {field.name: field.metadata.get("help") for field in fields(TrainingArguments)}
VISIBLE_INHERITED_OPTIONS = ("output_dir", "seed", "gradient_accumulation_steps", "activation_checkpointing")
# The judge options are absent: `~` can follow a prefix such as `llm:`, and the judge registry expands it.
PATH_OPTIONS = (
    "model_name_or_path", "starting_model", "preference_backbone", "dataset_name", "eval_dataset_name", "output_dir",
    "base_model", "chat_template_path",
)  # fmt: skip
MAPPING_OPTIONS = ("chat_template_kwargs", "group_weights")
DEFAULT_GROUP = "General"
EPILOG = "Most other options of transformers.TrainingArguments also work. An unsupported one is rejected."


class _ConfigParser(HfArgumentParser):
    """Adjusts each flag that `HfArgumentParser` derives from a field, and lists it under the field's `--help` group."""

    error = Parser.error

    def __init__(self, command: str, classes: Sequence[type]) -> None:
        self.option_fields = {field.name: field for cls in classes for field in fields(cls) if field.init}
        self.known_flags: set[str] = set()
        self.help_groups: dict[str, Any] = {}
        super().__init__(
            classes,
            prog=f"mchf {command}",
            usage="%(prog)s [--config FILE] [--OPTION VALUE ...]",
            epilog=EPILOG if any(issubclass(cls, TrainingArguments) for cls in classes) else None,
            formatter_class=argparse.HelpFormatter,
            allow_abbrev=False,
        )

    def add_argument(self, *flags: str, **kwargs: Any) -> argparse.Action:
        # `_normalize_flag` handles the hyphenated spellings, which would double the length of `--help`.
        flags = tuple(flag for flag in flags if "-" not in flag[2:])
        self.known_flags.update(flags)
        field = self.option_fields.get(kwargs.get("dest", flags[0].removeprefix("--")))
        if field is None:
            return super().add_argument(*flags, **kwargs)
        if kwargs.get("type") is string_to_bool:
            kwargs |= {"nargs": "?", "const": True, "metavar": "BOOL"}
        if field.name in PATH_OPTIONS:
            kwargs["type"] = expand_home
        if field.name == "method_settings":
            kwargs["type"] = _parse_method_options
        if field.name in MAPPING_OPTIONS or (field.default == "auto" and "choices" not in kwargs):
            kwargs["type"] = str  # The config parses the mapping, and distinguishes a number from a keyword.
        kwargs["help"] = _format_option_help(field, kwargs)
        title = field.metadata.get("group") or DEFAULT_GROUP
        if title not in self.help_groups:
            self.help_groups[title] = self.add_argument_group(title)
        return self.help_groups[title].add_argument(*flags, **kwargs)


def parse_arguments(
    command: str, classes: Sequence[type], flags: Sequence[str], recipe: Path | None = None
) -> tuple[Any, ...]:
    """Return an instance of each dataclass. Flags override `--config`, which overrides `recipe`."""
    parser, recipe_parser = _ConfigParser(command, classes), Parser(add_help=False, allow_abbrev=False)
    for target in (parser, recipe_parser):
        target.add_argument("--config", type=expand_home, metavar="FILE", help="A YAML recipe. Flags override it.")
    recipe_args, flags = recipe_parser.parse_known_args(flags)
    flags = [_normalize_flag(flag, parser) for flag in flags]
    paths = [Path(path) for path in (recipe, recipe_args.config) if path]
    type_hints = {name: hint for cls in classes for name, hint in get_type_hints(cls).items()}
    option_types = {name: type_hints[name] for name in parser.option_fields}
    recipe_flags = [flag for path in paths for flag in _read_recipe_flags(path, option_types)]
    values = vars(parser.parse_args([*recipe_flags, *flags]))
    return tuple(cls(**{field.name: values[field.name] for field in fields(cls) if field.init}) for cls in classes)


def _format_option_help(field: Field[Any], kwargs: dict[str, Any]) -> str | None:
    description = field.metadata.get("help")
    is_inherited = field.name in INHERITED_HELP and description in (None, INHERITED_HELP[field.name])
    if is_inherited and field.name not in VISIBLE_INHERITED_OPTIONS:
        return argparse.SUPPRESS
    if kwargs.get("action") == "store_false":
        return f"Same as --{field.name} false."
    has_default = kwargs.get("default") not in (None, [])
    return f"{description} Default: %(default)s." if description and has_default else description


def _normalize_flag(argument: str, parser: _ConfigParser) -> str:
    """Convert `--an-option` to `--an_option`, and reject an unknown flag. A value is returned unchanged."""
    if not argument.startswith("--"):
        return argument
    name, separator, value = argument.removeprefix("--").partition("=")
    if (flag := f"--{name.replace('-', '_')}") not in parser.known_flags:
        raise InputError(_describe_unknown_option(name, parser.option_fields))
    return flag + separator + value


def _parse_method_options(text: str) -> Any:
    try:
        return parse_yaml_as_text(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _describe_unknown_option(name: str, known_names: Iterable[str]) -> str:
    suggestions = get_close_matches(name, known_names, n=1)
    return f"unknown option {name!r}" + (f"; did you mean {suggestions[0]!r}?" if suggestions else "")


def _read_recipe_flags(path: Path, option_types: dict[str, Any]) -> list[str]:
    flags = []
    text_options = {name for name, hint in option_types.items() if _is_text_option(name, hint)}
    for name, value in read_yaml_mapping(path, "recipe", text_options).items():
        if name not in option_types:
            raise InputError(f"{path}: {_describe_unknown_option(name, option_types)}")
        if name in ("dataset_columns", "dataset_winners") and isinstance(value, dict) and _are_scalars(value.values()):
            value = [f"{key}={text or ''}" for key, text in value.items()]
        hint = option_types[name]
        containers = {get_origin(member) or member for member in (hint, *get_args(hint))} & {list, dict}
        if isinstance(value, list) and list in containers and _are_scalars(value):
            flags += [f"--{name}", *map(str, value)] if value else []
        elif isinstance(value, dict) and dict in containers:
            flags.append(f"--{name}={json.dumps(value, default=str)}")
        elif not _are_scalars([value]):
            expected = "a mapping" if dict in containers else "a flat list" if containers else "a single value"
            raise InputError(f"{path}: {name} must be {expected}")
        elif value is False and name.endswith("_strategy"):
            # YAML parses an unquoted `no` as false.
            flags.append(f"--{name}=no")
        elif value is not None:
            flags.append(f"--{name}={value}")
    return flags


def _is_text_option(name: str, hint: Any) -> bool:
    """Return whether the option takes only strings. A strategy also takes false, which means "no"."""
    members = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    return not name.endswith("_strategy") and set(members) <= {str, list[str], NoneType}


def _are_scalars(values: Iterable[Any]) -> bool:
    return not any(isinstance(value, list | dict | set) for value in values)
