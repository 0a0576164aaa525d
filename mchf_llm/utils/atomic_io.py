"""Atomic file writes: after a crash or a power loss, a file is either complete or absent."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex
from typing import Any

from mchf_llm.errors import DiskFullError, InputError, is_disk_full, summarize_error

TEMPORARY_PATTERN = ".*.unfinished"
MIN_FREE_BYTES = 2**20


@contextmanager
def write_atomically(path: Path, error_type: type[Exception] = OSError) -> Iterator[Path]:
    """Yield a temporary path for a file or a directory, and rename it to `path` when the block succeeds.

    An `error_type` raised in the block becomes an `InputError`, or a `DiskFullError`.
    """
    with _reserve_temporary_path(path, error_type) as temporary_path:
        yield temporary_path
        _commit_path(temporary_path, path)


@contextmanager
def write_into_directory(directory: Path, last: str | None = None) -> Iterator[Path]:
    """Yield a temporary directory, then move each entry into `directory`, ending with the one named `last`."""
    # Each library has its own exception type for a full disk. That of tokenizers is `Exception` itself.
    with _reserve_temporary_path(directory / "files", Exception) as temporary_directory:
        temporary_directory.mkdir()
        yield temporary_directory
        for entry in sorted(temporary_directory.iterdir(), key=lambda entry: entry.name == last):
            if entry.is_dir():
                remove_path(directory / entry.name)
            else:
                # safetensors creates files with mode 0600, regardless of the umask.
                with suppress(OSError):
                    entry.chmod(temporary_directory.stat().st_mode & 0o666)
            _commit_path(entry, directory / entry.name)


def build_write_error(context: str, error: Exception, is_full: bool = False) -> InputError:
    """Return the error to raise for a failed write. Its message starts with `context`."""
    message = f"{context}: {getattr(error, 'strerror', None) or summarize_error(error)}"
    if is_full or is_disk_full(error):
        return DiskFullError(f"{message}; free disk space, and run the same command again")
    return InputError(message)


@contextmanager
def _reserve_temporary_path(path: Path, error_type: type[Exception]) -> Iterator[Path]:
    temporary_path = path.with_name(TEMPORARY_PATTERN.replace("*", token_hex(8)))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
    except InputError:
        raise
    except error_type as error:
        # `torch.save` reports a failed write as a RuntimeError without an errno.
        is_full = isinstance(error, RuntimeError) and shutil.disk_usage(path.parent).free < MIN_FREE_BYTES
        raise build_write_error(f"cannot write in {path.parent}", error, is_full) from error
    finally:
        remove_path(temporary_path)


def _commit_path(temporary_path: Path, path: Path) -> None:
    # Without fsync, a power loss can persist the rename but not the content.
    for file in filter(Path.is_file, [temporary_path, *temporary_path.rglob("*")]):
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())
    temporary_path.replace(path)


def remove_path(path: Path) -> None:
    """Delete a temporary file or directory, ignoring errors."""
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="replace")


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2, default=encode_json_value) + "\n")


def encode_json_value(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)


def read_json(path: Path, lines: bool = False) -> Any:
    try:
        content = path.read_bytes()
        return list(map(json.loads, content.splitlines())) if lines else json.loads(content)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {summarize_error(error)}") from error
