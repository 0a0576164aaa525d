"""The layout of output directories, and the check that prevents overwriting earlier output."""

import json
from collections.abc import Collection, Sequence
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from mchf_llm.errors import InputError
from mchf_llm.utils.atomic_io import TEMPORARY_PATTERN, build_write_error, read_json, remove_path, write_text

FORMAT_VERSION = 1
EVALUATION_FILE = "evaluation.json"
COMPARISON_FILE = "comparison.json"
COMPARISON_CONFIG_FILE = "plan.json"
TRAINING_FILE = "training.json"
LOCK_FILE = ".lock"
# Holds shards and checkpoints, and is deleted when their step or job is complete.
TEMPORARY_DIRECTORY = ".work"
LIBRARIES = ("mchf-llm", "torch", "transformers", "peft", "accelerate", "datasets", "trl")


def require_empty_directory(path: Path, allowed: Collection[str] = ()) -> None:
    """Raise if `path` has entries other than `allowed`, or is not writable."""
    entries = path.iterdir() if path.is_dir() else []
    if any(entry.name not in (*allowed, LOCK_FILE) and not entry.match(TEMPORARY_PATTERN) for entry in entries):
        raise InputError(f"output_dir {path} is not empty; choose a new output_dir, so that nothing is overwritten")
    try:
        TemporaryFile(dir=next(parent for parent in [path, *path.absolute().parents] if parent.exists())).close()
    except OSError as error:
        raise build_write_error(f"cannot write to output_dir {path}", error) from error


def read_versioned_json(path: Path) -> dict[str, Any]:
    content = read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        raise InputError(f"{path} has no format_version, so it was not written by mchf-llm")
    if content["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path} has format_version {content['format_version']}; it needs a newer mchf-llm")
    return content


def get_library_versions() -> dict[str, str]:
    return {name: version(name) for name in LIBRARIES}


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.record_path = self.path / "run.json"
        self.metrics_path = self.path / "metrics.jsonl"
        self.report_path = self.path / "report.html"
        self.preference_path = self.path / "preference"
        self.reference_model_path = self.path / "starting-model"

    def has_progress(self) -> bool:
        has_results = self.metrics_path.exists() or (self.path / "adapter_config.json").exists()
        return has_results or any(self.path.glob("step-*/**/[!.]*.*"))

    def get_step_path(self, number: int) -> Path:
        return self.path / f"step-{number}"

    def list_finished_steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self.path.glob("step-*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def get_completions_path(self, step: int) -> Path:
        """Return the path of a step's evaluation completions. Step 0 is the reference model."""
        return self.get_step_path(step) / "answers.json" if step else self.path / "reference-answers.json"

    def get_training_path(self, step: int) -> Path:
        return self.get_step_path(step) / TRAINING_FILE

    def read_history(self, step: int) -> list[dict[str, Any]]:
        """Return the updates that a step logged, or an empty list if its directory has been deleted."""
        path = self.get_training_path(step)
        return read_json(path)["history"] if path.exists() else []

    def read_metrics(self) -> list[dict[str, Any]]:
        return read_json(self.metrics_path, lines=True) if self.metrics_path.exists() else []

    def write_metrics(self, rows: Sequence[dict[str, Any]]) -> None:
        write_text(self.metrics_path, "".join(json.dumps(row) + "\n" for row in rows))

    def get_unfinished_step_path(self, number: int) -> Path:
        """Return the directory of a step in progress, which `finish_step` renames."""
        return self.path / f"step-{number}.unfinished"

    def finish_step(self, number: int) -> None:
        if not self.get_step_path(number).exists():
            self.get_unfinished_step_path(number).rename(self.get_step_path(number))
        remove_path(self.get_step_path(number) / TEMPORARY_DIRECTORY)
