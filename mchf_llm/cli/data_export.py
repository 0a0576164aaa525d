"""Write the JSON Lines file of `mchf data --output`."""

import gzip
import json
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mchf_llm.data.records import OPTIONAL_MESSAGE_KEYS, Comparison
from mchf_llm.data.sources import get_file_format
from mchf_llm.data.summary import format_json_line
from mchf_llm.errors import InputError
from mchf_llm.utils.atomic_io import write_atomically

EXPORT_FORMATS = (".jsonl", ".ndjson", ".json")


def write_export(rows: Iterable[dict[str, Any]], path: Path, sources: list[Path]) -> None:
    """Write `rows` atomically, replacing nothing but an earlier export that is not part of `sources`."""
    if not _is_writable(path, sources):
        raise InputError(f"{path} exists, and is not an earlier export; choose another --output")
    if get_file_format(path) not in EXPORT_FORMATS:
        raise InputError(f"--output is {str(path)!r}, but the format is JSON Lines; end it in .jsonl or .jsonl.gz")
    open_file = gzip.open if _is_compressed(path) else open
    with write_atomically(path) as temporary_path, open_file(temporary_path, "wt", encoding="utf-8") as file:
        file.writelines(map(format_json_line, rows))


def _is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _is_writable(path: Path, sources: list[Path]) -> bool:
    try:
        if not path.exists():
            return True
        ancestors = [path, *path.resolve().parents]
        if not path.is_file() or any(source.exists() and any(map(source.samefile, ancestors)) for source in sources):
            return False
        with (gzip.open if _is_compressed(path) else open)(path, "rt", encoding="utf-8") as file:
            return all(map(_is_exported_line, file))
    except (gzip.BadGzipFile, zlib.error, EOFError, ValueError, RecursionError):
        return False
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def _is_exported_line(line: str) -> bool:
    """Only labelled pairs qualify: an export of prompts cannot be distinguished from a user's prompt file."""
    row = json.loads(line)
    return (
        isinstance(row, dict)
        and tuple(row) in (Comparison._fields, (*Comparison._fields, "tools"))
        and isinstance(row["prompt"], list)
        and all(map(_is_exported_message, row["prompt"]))
    )


def _is_exported_message(message: Any) -> bool:
    keys = list(message) if isinstance(message, dict) else []
    return keys[:2] == ["role", "content"] and set(keys[2:]) <= set(OPTIONAL_MESSAGE_KEYS)
