"""Generate docs/api.md from the docstrings and config fields of `mchf_llm.__all__`."""

import argparse
import ast
import inspect
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, Field, fields, is_dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import mchf_llm

OUTPUT_PATH = Path(__file__).parents[1] / "docs/api.md"
MAX_LINE_LENGTH = 110
INTRODUCTION = """# API reference

Every name on this page can be imported from `mchf_llm`. The page is generated from the docstrings and config fields by
`python scripts/build_api_reference.py`."""
# The docstring sections that list `name: description` entries, and the header of each one's first column.
TABLE_SECTIONS = {"Args": "Parameter", "Attributes": "Attribute", "Raises": "Exception"}
SECTION_PATTERN = re.compile(r"^([A-Z][a-z]+):\n((?:(?: {4}.*)?\n)+)", re.MULTILINE)


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) for row in (header, *rows)]
    return "\n".join([f"| {lines[0]} |", "|" + "---|" * len(header), *(f"| {line} |" for line in lines[1:])])


def format_docstring_section(match: re.Match[str]) -> str:
    title, body = match[1], textwrap.dedent(match[2]).strip()
    if title not in TABLE_SECTIONS:
        return f"\n**{title}:** {body}\n\n"
    entries = (entry.partition(":") for entry in re.split(r"\n(?=\S)", body))
    rows = [(f"`{name}`", description) for name, _, description in entries]
    return f"\n{format_table((TABLE_SECTIONS[title], 'Description'), rows)}\n\n"


def format_docstring(definition: Any) -> str:
    """Convert the Google-style docstring of `definition` to Markdown. Inherited docstrings are not used."""
    docstring = inspect.cleandoc(definition.__doc__ or "")
    # Dataclasses and named tuples without a docstring get their signature as one.
    if inspect.isclass(definition) and docstring.startswith(f"{definition.__name__}("):
        return ""
    return re.sub(r"\n{3,}", "\n\n", SECTION_PATTERN.sub(format_docstring_section, docstring + "\n")).strip()


def parse_definition(definition: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(definition))).body[0]


def format_signature(name: str, function: Any) -> str:
    """Take annotations from the source, since their runtime `repr` varies between library versions."""
    node, signature = parse_definition(function), inspect.signature(function)
    arguments = (argument for argument in ast.walk(node.args) if isinstance(argument, ast.arg))
    annotations = {argument.arg: ast.unparse(argument.annotation) for argument in arguments if argument.annotation}
    parameters: list[str] = []
    for parameter in signature.parameters.values():
        if parameter.name in ("self", "cls"):
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and not any(text.startswith("*") for text in parameters):
            parameters.append("*")
        stars = "*" * (parameter.kind is parameter.VAR_POSITIONAL) + "**" * (parameter.kind is parameter.VAR_KEYWORD)
        annotation = f": {annotations[parameter.name]}" if parameter.name in annotations else ""
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        parameters.append(f"{stars}{parameter.name}{annotation}{default}")
    returns = " -> " + ast.unparse(node.returns).strip("'") if node.returns and node.name != "__init__" else ""
    text = f"{name}({', '.join(parameters)}){returns}"
    if len(text) > MAX_LINE_LENGTH:
        text = "\n".join([f"{name}(", *(f"    {parameter}," for parameter in parameters), f"){returns}"])
    return f"```python\n{text}\n```"


def format_generated_constructor(cls: type) -> str:
    """Format the constructor of a dataclass or named tuple, which has no source to take annotations from."""
    parameters = inspect.signature(cls).parameters.values()
    text = ", ".join(str(parameter.replace(annotation=parameter.empty)) for parameter in parameters)
    return f"```python\n{cls.__name__}({text.replace('<factory>', '...')})\n```"


def format_link(name: str) -> str:
    return f"[`{name}`](#{name.lower()})"


def is_project_class(cls: type) -> bool:
    return cls.__module__.startswith("mchf_llm.")


def is_config(definition: Any) -> bool:
    return is_dataclass(definition) and definition.__name__.endswith("Config")  # type: ignore[union-attr]


def find_documented_bases(cls: type) -> list[type]:
    """Return the nearest bases of `cls` that are public or belong to another library, which document their members."""
    bases = [base for base in cls.__mro__[1:] if base.__name__ in mchf_llm.__all__ or not is_project_class(base)]
    nearest = [base for base in bases if not any(base in other.__mro__[1:] for other in bases)]
    return [base for base in nearest if base is not object]


def format_bases(cls: type) -> str:
    names = [
        format_link(base.__name__) if is_project_class(base) else f"`{base.__name__}`"
        for base in find_documented_bases(cls)
        if base.__name__ not in ("ABC", "tuple")
    ]
    return f"Extends {' and '.join(names)}." if names else ""


def format_config_field(field: Field[Any]) -> tuple[str, str, str]:
    default = field.default if field.default_factory is MISSING else field.default_factory()
    description = field.metadata.get("help", "As in the base class.")
    if get_origin(field.type) is Literal:
        description += f" Choices: {', '.join(f'`{choice}`' for choice in get_args(field.type))}."
    return f"`{field.name}`", "required" if default is MISSING else f"`{default!r}`", description


def format_config_fields(cls: type) -> str:
    """List the fields that `cls` adds to its documented bases or overrides."""
    inherited = [field for base in find_documented_bases(cls) if is_dataclass(base) for field in fields(base)]
    rows = [format_config_field(field) for field in fields(cls) if field.init and field not in inherited]
    return format_table(("Field", "Default", "Description"), rows) if rows else ""


def list_documented_attributes(cls: type) -> list[tuple[str, str]]:
    """Return the name and docstring of each annotated attribute that a string literal follows."""
    return [
        (f"`{ast.unparse(statement.target)}`", str(following.value.value))
        for statement, following in pairwise(parse_definition(cls).body)
        if isinstance(statement, ast.AnnAssign)
        and isinstance(following, ast.Expr)
        and isinstance(following.value, ast.Constant)
    ]


def format_members(cls: type) -> list[str]:
    """Document the properties and methods that have a docstring and no leading underscore."""
    attributes, methods = list_documented_attributes(cls), []
    inherited = {base for documented in find_documented_bases(cls) for base in documented.__mro__}
    owners = [owner for owner in cls.__mro__ if is_project_class(owner) and owner not in inherited]
    # In reverse order, so that an override replaces the member of an undocumented base.
    for name, member in {name: value for owner in reversed(owners) for name, value in vars(owner).items()}.items():
        member = getattr(member, "__func__", member)
        if name.startswith("_") or not member.__doc__:
            continue
        if isinstance(member, property | cached_property):
            attributes.append((f"`{name}`", format_docstring(member)))
        elif inspect.isfunction(member):
            methods += [f"#### `{cls.__name__}.{name}`", format_signature(name, member), format_docstring(member)]
    return [format_table(("Attribute", "Description"), attributes) if attributes else "", *methods]


def format_entry(name: str, definition: Any) -> list[str]:
    heading, docstring = f"### `{name}`", format_docstring(definition)
    if not inspect.isclass(definition):
        return [heading, format_signature(name, definition), docstring]
    if is_config(definition):
        return [heading, format_bases(definition), docstring, format_config_fields(definition)]
    constructor, signature, constructor_docstring = vars(definition).get("__init__"), "", ""
    if is_dataclass(definition) or issubclass(definition, tuple):
        signature = format_generated_constructor(definition)
    elif constructor:
        signature, constructor_docstring = format_signature(name, constructor), format_docstring(constructor)
    return [heading, signature, format_bases(definition), docstring, constructor_docstring, *format_members(definition)]


def get_section_title(name: str, definition: Any) -> str:
    if not inspect.isclass(definition):
        return "Functions"
    if is_config(definition):
        return "Configs"
    if issubclass(definition, Exception):
        return "Exceptions"
    return "Trainers" if name.endswith("Trainer") else "Other classes"


def build_api_reference() -> str:
    """Return the text of docs/api.md."""
    sections: dict[str, list[str]] = {
        title: [] for title in ("Trainers", "Configs", "Functions", "Other classes", "Exceptions")
    }
    for name in sorted(mchf_llm.__all__):
        sections[get_section_title(name, getattr(mchf_llm, name))].append(name)
    index_rows = [(title, ", ".join(map(format_link, names))) for title, names in sections.items()]
    blocks = [INTRODUCTION, format_table(("Section", "Names"), index_rows)]
    for title, names in sections.items():
        blocks += [f"## {title}", *(block for name in names for block in format_entry(name, getattr(mchf_llm, name)))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=OUTPUT_PATH, help="The file to write. Default: docs/api.md.")
    parser.parse_args().output.write_text(build_api_reference(), encoding="utf-8")


if __name__ == "__main__":
    main()
