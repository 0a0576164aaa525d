"""Resolution of a judge source, with any YAML files that it names, into a tree of judges and their options."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from mchf_llm.config.yaml import read_yaml_mapping
from mchf_llm.errors import InputError

MAX_NESTING_DEPTH = 32
URL_PREFIXES = ("http://", "https://")


class JudgeName(NamedTuple):
    """`location` is a file, a directory, a Hub id or a URL."""

    scheme: Literal["yaml", "python", "url", "listwise", "llm", "rlhflow", "checkpoint"]
    location: str
    function: str = ""

    @property
    def is_server(self) -> bool:
        return self.scheme in ("url", "listwise")


class JudgeSpec(NamedTuple):
    """`source` is a `JudgeName` of any scheme but "yaml", or a Python object."""

    source: object
    options: dict[str, Any]


class PanelSpec(NamedTuple):
    members: list["JudgeSpec | PanelSpec"]
    weights: list[Any]
    combine: Any
    names: list[str | None]


def parse_judge_name(name: str) -> JudgeName:
    (file, _, function), (prefix, _, rest) = name.rpartition(":"), name.partition(":")
    if name.lower().endswith((".yaml", ".yml")):
        parsed = JudgeName("yaml", name)
    elif name.endswith(".py"):
        parsed = JudgeName("python", name)
    elif file.endswith(".py"):
        parsed = JudgeName("python", file, function)
    elif name.lower().startswith(URL_PREFIXES):
        parsed = JudgeName("url", name)
    elif prefix == "listwise":
        if not rest.lower().startswith(URL_PREFIXES):
            raise InputError("a listwise judge needs a server; write listwise:URL, starting with http:// or https://")
        parsed = JudgeName("listwise", rest)
    elif prefix == "llm":
        parsed = JudgeName("llm", rest)
    elif prefix == "rlhflow":
        parsed = JudgeName("rlhflow", rest)
    else:
        parsed = JudgeName("checkpoint", name)
    # Unlike pathlib, os.path accepts any string, such as a template that is too long to be a path.
    return parsed._replace(location=os.path.expanduser(parsed.location))  # noqa: PTH111


def resolve_judge_spec(
    source: object, options: Mapping[str, Any], parent_files: tuple[str, ...] = (), depth: int = 0
) -> JudgeSpec | PanelSpec:
    """`options` override those in `source`. `parent_files` are the YAML files that include `source`."""
    # A YAML anchor or a Python dict can contain itself without naming a file.
    if depth > MAX_NESTING_DEPTH:
        raise InputError(f"the judge config includes itself, or is nested more than {MAX_NESTING_DEPTH} levels deep")
    if isinstance(source, str | Path):
        name = parse_judge_name(str(source))
        if name.scheme != "yaml":
            return JudgeSpec(name, dict(options))
        if os.path.realpath(name.location) in map(os.path.realpath, parent_files):
            raise InputError(f"the judge file {source} includes itself: {' -> '.join([*parent_files, name.location])}")
        source, parent_files = read_yaml_mapping(Path(name.location), "judge's file"), (*parent_files, name.location)
    if not isinstance(source, Mapping):
        return JudgeSpec(source, dict(options))

    config = {**source, **options}
    if "judge" in config:
        return resolve_judge_spec(config.pop("judge"), config, parent_files, depth + 1)
    shared = {"include_reasoning": config.pop("include_reasoning")} if "include_reasoning" in config else {}
    if not isinstance(config.get("panel"), list) or config.keys() - {"panel", "combine"}:
        raise InputError("a judge config must contain either `judge` and its options, or a `panel` list and `combine`")
    entries = [dict(entry) if isinstance(entry, Mapping) else {"judge": entry} for entry in config["panel"]]
    weights = [entry.pop("weight", 1) for entry in entries]
    given_names = [entry.pop("name", None) for entry in entries]
    members = [resolve_judge_spec(entry, shared, parent_files, depth + 1) for entry in entries]
    names = [
        _get_member_name(member) if name is None else str(name)
        for name, member in zip(given_names, members, strict=True)
    ]
    return PanelSpec(members, weights, config.get("combine", "mean"), names)


def _get_member_name(member: JudgeSpec | PanelSpec) -> str | None:
    """The name is sent to loggers, so it contains no parent directory and no URL."""
    if isinstance(member, PanelSpec) or not isinstance(name := member.source, JudgeName) or name.is_server:
        return None
    return name.function or Path(name.location).name
