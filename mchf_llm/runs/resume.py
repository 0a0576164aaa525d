"""Checks that an output directory is new, or holds the same job and is not locked by a running process."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import MISSING, replace
from datetime import date
from pathlib import Path
from secrets import token_hex
from typing import Any, ClassVar, Generic, TypeVar

from filelock import FileLock, Timeout

from mchf_llm.errors import InputError
from mchf_llm.runs.directory import (
    FORMAT_VERSION,
    LOCK_FILE,
    get_library_versions,
    read_versioned_json,
    require_empty_directory,
)
from mchf_llm.runs.resume_config import ResumeConfig, RunConfig, StoredConfig, get_defaults
from mchf_llm.utils.atomic_io import TEMPORARY_PATTERN, build_write_error, read_json, remove_path, write_json
from mchf_llm.utils.distributed import broadcast_object, wait_for_everyone
from mchf_llm.utils.input_version import LATEST_INPUT_VERSION, get_input_version, use_input_version

logger = logging.getLogger(__name__)

# Changing one of these alters the result, but leaves the stored steps, samples and judgments valid.
CHANGEABLE_FIELDS = (
    "preference_model", "eval_preference_model", "processes", "use_vllm", "learning_rate", "lr_scheduler_type",
    "warmup_steps", "max_grad_norm", "num_train_epochs", "per_device_train_batch_size", "gradient_accumulation_steps",
    "judge_columns",
)  # fmt: skip

Config = TypeVar("Config", bound=RunConfig)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. The OS releases it if the process is killed."""
    lock = FileLock(directory / LOCK_FILE, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"output_dir {directory} is locked by a job that is still running") from None
    except OSError as error:
        raise build_write_error(f"cannot write to output_dir {directory}", error) from error
    try:
        yield
    finally:
        remove_path(directory / LOCK_FILE)
        lock.release()


class ResumeValidator(Generic[Config]):
    """Validates a job against the record at `record_path`. A record without saved progress is ignored.

    `allowed_entries` names the entries that a new output directory may already contain. A subclass with another record
    layout overrides `parse_record` and `build_record`.
    """

    job_type: ClassVar[str] = "run"
    changeable_fields: ClassVar[tuple[str, ...]] = CHANGEABLE_FIELDS

    def __init__(
        self, record_path: Path, args: Config, has_progress: Callable[[], bool], allowed_entries: Collection[str] = ()
    ) -> None:
        self.record_path, self.directory = record_path, record_path.parent
        self.args, self.has_progress, self.allowed_entries = args, has_progress, allowed_entries
        self.input_version = get_input_version()
        if invalid := [name for name in args.allow_changes or [] if name not in CHANGEABLE_FIELDS]:
            raise InputError(f"allow_changes names {invalid[0]}; only {', '.join(CHANGEABLE_FIELDS)} may change")

    def restore_stored_defaults(self) -> Config:
        """Return the config to resume with: `args`, or a copy with the stored values of defaults that have changed."""
        stored = self._read_stored_config()
        outdated = stored.find_outdated_defaults(self.args) if stored else {}
        for name, value in outdated.items():
            logger.warning(
                "Resuming with %s=%r, as when the %s in %s started. The default is now %r.%s",
                *(name, value, self.job_type, self.directory, get_defaults(self.args)[name]),
                f" To use it, pass --allow_changes {name}." if name in self.changeable_fields else "",
            )
        return replace(self.args, **outdated) if outdated else self.args

    def read_previous_record(self) -> dict[str, Any]:
        """Return the record of the job that resumes, or an empty dict for a new job."""
        return read_json(self.record_path) if self._read_stored_config() else {}

    def resolve_template_date(self, requested_date: str | None) -> str:
        """Return the date for the chat template: `requested_date`, or that of the job that resumes, or today."""
        record = self.read_previous_record()
        # A record without the key was last written on the day whose date the stored prompts have.
        default = date.fromtimestamp(self.record_path.stat().st_mtime) if record else date.today()
        return broadcast_object(self.args, requested_date or record.get("template_date") or default.isoformat())

    @contextmanager
    def use_stored_input_version(self) -> Iterator[None]:
        """Read the inputs in this block as the job that resumes did, so that its digests and its results still hold."""
        record = self.read_previous_record()
        self.input_version = record.get("input_version", 1) if record else get_input_version()
        if record and self.input_version != LATEST_INPUT_VERSION:
            logger.warning(
                "The %s in %s has input_version=%d, so it keeps an earlier release's handling of datasets, stop tokens "
                "and chat templates. For the current handling, choose a new output_dir.",
                *(self.job_type, self.directory, self.input_version),
            )
        with use_input_version(self.input_version):
            yield

    def validate_resume_config(self, config: ResumeConfig) -> None:
        """Raise unless the job can start or resume with `config`, which may be partial. Writes nothing."""
        if self.args.process_index == 0 and (self.directory / LOCK_FILE).exists():
            with lock_directory(self.directory):
                pass
        self._find_allowed_changes(self._read_stored_config(), config)

    @contextmanager
    def acquire_directory(
        self, config: ResumeConfig, metadata: dict[str, Any], on_change: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        """Lock the directory and write the record. All processes enter and leave the block together."""
        # Other ranks may still be reading the previous record.
        wait_for_everyone(self.args)
        if self.args.process_index > 0:
            wait_for_everyone(self.args)
            yield
            wait_for_everyone(self.args)
            return
        with lock_directory(self.directory):
            stored = self._read_stored_config()
            previous_values = self._find_allowed_changes(stored, config)
            for path in list(self.directory.rglob(TEMPORARY_PATTERN)):
                remove_path(path)
            if previous_values:
                on_change()
            # Keeping the old defaults lets the next resume restore them too.
            defaults = get_defaults(self.args)
            defaulted = stored.get_defaulted_values() if stored else {}
            defaults = {name: defaulted.get(name, value) for name, value in defaults.items()}
            record = self.build_record(config, stored, previous_values) | {"input_version": self.input_version}
            write_json(self.record_path, {"format_version": FORMAT_VERSION, **metadata, **record, "defaults": defaults})
            try:
                wait_for_everyone(self.args)
                yield
                wait_for_everyone(self.args)
            except BaseException:
                self._remove_record_without_output()
                raise

    def parse_record(self) -> StoredConfig | None:
        """Return the resume config in the record, which exists, or None if the job saved no progress."""
        record = read_json(self.record_path)
        if not (isinstance(record, dict) and {"settings", "versions"} <= record.keys()):
            raise InputError(
                f"output_dir {self.directory} is not empty, and its {self.record_path.name} "
                "was not written by mchf-llm; choose a new output_dir"
            )
        if not self.has_progress():
            return None
        if "format_version" not in record or "plan" not in read_versioned_json(self.record_path):
            raise InputError(
                f"cannot resume from output_dir {self.directory}: {self.record_path.name} has no resume config "
                "('plan'); choose a new output_dir"
            )
        return StoredConfig.parse(record["plan"], record.get("defaults"))

    def build_record(
        self, config: ResumeConfig, stored: StoredConfig | None, previous_values: ResumeConfig
    ) -> dict[str, Any]:
        """Return the keys that describe this attempt. `previous_values` holds what `allow_changes` replaced."""
        previous_record = read_json(self.record_path) if stored else {}
        return {
            "plan": config,
            "id": previous_record.get("id") or token_hex(8),
            "changed_from": previous_record.get("changed_from", []) + ([previous_values] if previous_values else []),
            "versions": get_library_versions(),
        }

    def _read_stored_config(self) -> StoredConfig | None:
        if self.record_path.exists():
            return self.parse_record()
        require_empty_directory(self.directory, self.allowed_entries)
        return None

    def _find_allowed_changes(self, stored: StoredConfig | None, config: ResumeConfig) -> ResumeConfig:
        """Return the stored value of each changed field. Raise if a change is not allowed."""
        if stored is None:
            return {}
        changes = stored.describe_changes(config, self.args)
        prefix = f"cannot resume: output_dir {self.directory} holds a {self.job_type}"
        if forbidden := [change for name, change in changes.items() if name not in self.changeable_fields]:
            raise InputError(f"{prefix} {' and '.join(forbidden)}; use the stored config, or choose a new output_dir")
        if changes.keys() - set(self.args.allow_changes or []):
            raise InputError(
                f"{prefix} {' and '.join(changes.values())}; use the stored config, pass --allow_changes "
                f"{' '.join(changes)}, or choose a new output_dir"
            )
        values = {name: stored.get_value(name, self.args) for name in changes}
        return {name: None if value is MISSING else value for name, value in values.items()}

    def _remove_record_without_output(self) -> None:
        ignored_names = (self.record_path.name, LOCK_FILE, *self.allowed_entries)
        if all(path.name in ignored_names for path in self.directory.iterdir()):
            remove_path(self.record_path)
