"""Reading recipes and judge files, with limits on their size and without YAML's surprising implicit types."""

import re
from collections.abc import Container
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import ComposerError

from mchf_llm.errors import InputError

MAX_DEPTH = 100
MAX_EXPANDED_NODES = 100_000
STRING_TAG, INTEGER_TAG, NULL_TAG, TIMESTAMP_TAG = (
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "null", "timestamp")
)


class _StrictLoader(yaml.SafeLoader):
    """Rejects duplicate keys, deep nesting, and aliases that are recursive or expand to too many nodes."""

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._depth = 0
        self._expanded_sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, mark = self.check_event(yaml.AliasEvent), self.peek_event().start_mark
        if self._depth == MAX_DEPTH:
            raise ComposerError(None, None, f"a value is nested too deeply (over {MAX_DEPTH} levels)", mark)
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            _reject_duplicate_keys(node)
            self._expanded_sizes[node] = 1 + sum(self._expanded_sizes[child] for child in _list_children(node))
        if node not in self._expanded_sizes:
            raise ComposerError(None, None, "an anchored value includes itself", mark)
        if self._expanded_sizes[node] > MAX_EXPANDED_NODES:
            raise ComposerError(None, None, f"a value expands to over {MAX_EXPANDED_NODES:,} elements", mark)
        return node

    def resolve(self, node_class: Any, value: Any, implicit: Any) -> str:
        """No option is a date or a base-60 number, so `2027-02-30` and `12:30` are strings."""
        tag = str(super().resolve(node_class, value, implicit))
        return STRING_TAG if tag == TIMESTAMP_TAG or (node_class is yaml.ScalarNode and ":" in value) else tag

    def construct_decimal(self, node: Any) -> int:
        """YAML 1.1 reads `010` as 8."""
        return int(node.value) if re.fullmatch(r"[+-]?\d+", node.value) else self.construct_yaml_int(node)


_StrictLoader.add_constructor(INTEGER_TAG, _StrictLoader.construct_decimal)


class _TextLoader(_StrictLoader):
    def resolve(self, node_class: Any, value: Any, implicit: Any) -> str:
        return STRING_TAG if node_class is yaml.ScalarNode else super().resolve(node_class, value, implicit)


def _list_children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for item in node.value for child in item]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _reject_duplicate_keys(node: yaml.Node) -> None:
    lines: dict[str, int] = {}
    for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
        if isinstance(key, yaml.ScalarNode):
            if key.value in lines:
                problem = f"the key {key.value!r} is a duplicate of the one on line {lines[key.value]}"
                raise ComposerError(None, None, problem, key.start_mark)
            lines[key.value] = key.start_mark.line + 1


def _copy_as_text(node: yaml.Node) -> yaml.Node:
    """Return `node` with every scalar but null as a string. An alias may share the original."""
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, list(map(_copy_as_text, node.value)))
    if isinstance(node, yaml.MappingNode):
        return yaml.MappingNode(node.tag, [(key, _copy_as_text(value)) for key, value in node.value])
    return node if node.tag == NULL_TAG else yaml.ScalarNode(STRING_TAG, node.value)


def _load_document(loader_class: type[_StrictLoader], source: str | bytes, text_keys: Container[str] = ()) -> Any:
    try:
        loader = loader_class(source)
        root = loader.get_single_node()
        if isinstance(root, yaml.MappingNode):
            loader.flatten_mapping(root)
            root.value = [
                (key, _copy_as_text(value) if isinstance(key, yaml.ScalarNode) and key.value in text_keys else value)
                for key, value in root.value
            ]
        return root and loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise InputError(line + ", ".join(filter(None, (error.context, error.problem)))) from error
    # A constructor raises one of the built-in errors for a value that contradicts its tag, as in `!!bool maybe`.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError) as error:
        raise InputError(f"cannot parse a value ({' '.join(str(error).split())})") from error


def parse_yaml(source: str) -> Any:
    return _load_document(_StrictLoader, source)


def parse_yaml_as_text(source: str) -> Any:
    """Parse `source`, and keep each scalar as a string, as on a command line."""
    return _load_document(_TextLoader, source)


def read_yaml_mapping(path: Path, description: str, text_keys: Container[str] = ()) -> dict[str, Any]:
    """Return the top-level mapping in `path`. `description` names the file's role in error messages.

    The scalars under `text_keys` stay as written, so `007`, `1.10` and `no` do not become 7, 1.1 and False.
    """
    try:
        content = _load_document(_StrictLoader, path.read_bytes(), text_keys)
    except OSError as error:
        raise InputError(f"cannot read the {description} {path}: {error.strerror}") from error
    except InputError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must contain a YAML mapping, with one `name: value` on each line")
    return {str(name): value for name, value in content.items()}
