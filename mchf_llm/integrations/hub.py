"""Upload to the Hub. Only the files listed here are uploaded, so nothing else in an output directory can leak."""

import logging
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any

import httpx2
from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.errors import HfHubHTTPError
from transformers.utils import ADAPTER_CONFIG_NAME

from mchf_llm.config.base import check_hub_access
from mchf_llm.errors import DiskFullError, InputError, ServiceUnavailableError, is_disk_full, summarize_error
from mchf_llm.generation.config import restore_generation_config
from mchf_llm.integrations.hub_ids import resolve_hub_ids
from mchf_llm.integrations.model_card import render_adapter_card, render_preference_card
from mchf_llm.modeling.loading import load_tokenizer
from mchf_llm.preference.learned.model import CONFIG_FILE, HEAD_FILE
from mchf_llm.report.provenance import count_trained_eval_prompts
from mchf_llm.runs.directory import TRAINING_FILE, RunDirectory, read_versioned_json
from mchf_llm.runs.pool import POOL_FILE
from mchf_llm.runs.provenance import get_recorded_revisions
from mchf_llm.runs.selection import find_best_step
from mchf_llm.utils.atomic_io import read_json, write_json, write_text

logger = logging.getLogger(__name__)

ADAPTER_FILES = ("adapter_model.safetensors",)
MODEL_FILES = ("config.json", "model*.safetensors", "model.safetensors.index.json")
PREFERENCE_FILES = (*MODEL_FILES, CONFIG_FILE, HEAD_FILE, "metrics.json")


class HubUnavailableError(ServiceUnavailableError):
    """The Hub did not respond. A later retry of the push may succeed."""


def push_to_hub(
    folder: str | Path,
    hub_model_id: str | None = None,
    private: bool = True,
    token: str | None = None,
    include_pools: bool = False,
) -> str:
    """Upload a preference model, or each step of a run that is not yet on the Hub under the tag `step-N`.

    The branch `main` gets the run's result: its last step or, with `load_best_model_at_end`, its best.

    Args:
        folder: The output directory of a run, finished or not, or of a preference model.
        hub_model_id: The repository, as `NAME` or `ACCOUNT/NAME`. Default: the directory's name.
        private: Whether the repository is private. If true, an existing public repository is rejected.
        token: A Hub token with write access. Default: that of `hf auth login` or `HF_TOKEN`.
        include_pools: Whether to upload each step's pool, which contains the training prompts.

    Returns:
        The URL of the repository.

    Raises:
        InputError: If the Hub rejects the push, or the repository contains files from another source.
        ServiceUnavailableError: If the Hub does not respond. A retry uploads only what is missing.
    """
    return Publisher(Path(folder), hub_model_id, private, token, include_pools).push_directory()


class Publisher:
    """Uploads an output directory, and records its commits in `hub.json` so that nothing is uploaded twice."""

    def __init__(
        self, directory: Path, repo_id: str | None, private: bool, token: str | None, include_pools: bool
    ) -> None:
        self.run, self.private, self.include_pools = RunDirectory(directory), private, include_pools
        self.repo_id = check_hub_access(repo_id or directory.resolve().name, token)
        self.api, self.commit_log_path = HfApi(token=token), directory / "hub.json"
        self._is_open, self._tags = False, set[str]()
        self._commits: dict[str, str] = {}
        self._thread: Thread | None = None

    def prepare_repository(self) -> None:
        """Check the repository before training starts. A rejection raises, but an outage is only a warning."""
        with self._warn_on_error(HubUnavailableError), self._wrap_hub_errors():
            self._open_repository()

    def push_in_background(self) -> None:
        """Upload in a thread, because the other ranks would time out at a barrier during a large upload."""

        def upload_steps() -> None:
            with self._warn_on_error(InputError):
                self._upload_missing()

        if not (self._thread and self._thread.is_alive()):
            # `HfApi.run_as_future` would delay exit on Ctrl-C or SIGTERM: Python joins executor threads.
            self._thread = Thread(target=upload_steps, daemon=True)
            self._thread.start()

    def push_directory(self) -> str:
        if self._thread:
            self._thread.join()
        self._upload_missing()
        return f"{self.api.endpoint}/{self.repo_id}"

    def _upload_missing(self) -> None:
        directory, rows = self.run.path, self.run.read_metrics()
        is_preference_model = (directory / CONFIG_FILE).exists() and (directory / TRAINING_FILE).exists()
        if not (rows or is_preference_model):
            raise InputError(f"{directory} contains neither a finished step of a run nor a preference model")
        with self._wrap_hub_errors(), TemporaryDirectory() as temporary_directory:
            self._open_repository()
            staging_directory, tokenizer = Path(temporary_directory), load_tokenizer(directory)
            tokenizer.save_pretrained(staging_directory)
            if is_preference_model:
                self._upload_preference_model(staging_directory)
            else:
                self._upload_steps(rows, staging_directory, has_chat_template=bool(tokenizer.chat_template))

    def _upload_preference_model(self, staging_directory: Path) -> None:
        directory = self.run.path
        record, metrics = read_json(directory / TRAINING_FILE), read_json(directory / "metrics.json")
        record["hub_ids"] = resolve_hub_ids(record, self.api)
        write_text(staging_directory / "README.md", render_preference_card(self.repo_id, record, metrics))
        files = _find_files(staging_directory, ["**/*"]) | _find_files(directory, PREFERENCE_FILES)
        self._create_commit("the preference model", files)

    def _upload_steps(self, rows: list[dict[str, Any]], staging_directory: Path, has_chat_template: bool) -> None:
        record = read_versioned_json(self.run.record_path)
        record["hub_ids"] = resolve_hub_ids(record, self.api)
        steps = [step for step in self.run.list_finished_steps() if step <= len(rows)]
        restore_generation_config(record).save_pretrained(staging_directory)
        reference_files = _find_files(
            self.run.path, [f"{self.run.reference_model_path.name}/{name}" for name in MODEL_FILES]
        )

        def commit_step(description: str, step: int, reported_rows: list[dict[str, Any]]) -> None:
            trained_count = count_trained_eval_prompts(self.run, record, step)
            card = render_adapter_card(
                self.repo_id, record, reported_rows, bool(reference_files), has_chat_template, trained_count, step
            )
            write_text(staging_directory / "README.md", card)
            RunDirectory(staging_directory).write_metrics(reported_rows)
            _stage_adapter_config(self.run.get_step_path(step), staging_directory, record)
            files = _find_files(staging_directory, ["**/*"]) | _find_files(self.run.get_step_path(step), ADAPTER_FILES)
            self._create_commit(description, files | ({} if self._commits else reference_files))

        for step in steps:
            if (tag := f"step-{step}") not in self._commits:
                commit_step(tag, step, rows[:step])
            if tag not in self._tags:
                self.api.create_tag(self.repo_id, tag=tag, revision=self._commits[tag], exist_ok=True)
                self._tags.add(tag)
        if steps and (result_step := find_best_step(record, rows) or steps[-1]) != self._get_step_on_main():
            commit_step(f"step-{result_step} as the result (commit {len(self._commits) + 1})", result_step, rows)
        for step in steps if self.include_pools else []:
            if (pool := self.run.get_step_path(step) / POOL_FILE).exists():
                self._create_commit(f"the pool of step-{step}", {f"pools/step-{step}.parquet": pool})

    def _get_step_on_main(self) -> int:
        """The commit log is in chronological order, and the description of an adapter's commit starts with its step."""
        return [int(match[1]) for description in self._commits if (match := re.match(r"step-(\d+)", description))][-1]

    def _open_repository(self) -> None:
        """Create the repository, or validate the existing one."""
        if self._is_open:
            return
        try:
            self.repo_id = self.api.create_repo(self.repo_id, private=self.private).repo_id
        except HfHubHTTPError as error:
            if error.response.status_code not in (httpx2.codes.CONFLICT, httpx2.codes.FORBIDDEN):
                raise
            self._validate_repository()
        self._write_commit_log()
        self._is_open = True

    def _validate_repository(self) -> None:
        self.repo_id = self.api.create_repo(self.repo_id, private=self.private, exist_ok=True).repo_id
        info, recorded_commits = self.api.model_info(self.repo_id), self._read_commit_log().get(self.repo_id)
        if self.private and not info.private:
            raise InputError(f"{self.repo_id} is public; set --hub_private_repo false to publish there")
        self._tags = {tag.name for tag in self.api.list_repo_refs(self.repo_id).tags}
        files = {file.rfilename for file in info.siblings or []} - {".gitattributes", "README.md", "LICENSE"}
        unknown_tags = {tag for tag in self._tags if tag.startswith("step-")} - (recorded_commits or {}).keys()
        if unknown_tags or (files and recorded_commits is None):
            raise InputError(
                f"{self.repo_id} contains {min(unknown_tags or files)} from another source; choose another hub_model_id"
            )
        # An empty repository was deleted and recreated, so the recorded commits no longer exist.
        self._commits = recorded_commits if recorded_commits and files else {}

    def _create_commit(self, description: str, files: dict[str, Path]) -> None:
        if description not in self._commits:
            additions = [CommitOperationAdd(name, str(path)) for name, path in sorted(files.items())]
            self._commits[description] = self.api.create_commit(
                self.repo_id, additions, commit_message=f"Add {description}"
            ).oid
            self._write_commit_log()
            logger.info("Uploaded %s to %s%s.", description, self.repo_id, " (private)" * self.private)

    def _read_commit_log(self) -> dict[str, dict[str, str]]:
        return read_json(self.commit_log_path) if self.commit_log_path.exists() else {}

    def _write_commit_log(self) -> None:
        write_json(self.commit_log_path, self._read_commit_log() | {self.repo_id: self._commits})

    @contextmanager
    def _wrap_hub_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (OSError, ValueError, RuntimeError, httpx2.HTTPError) as error:
            if is_disk_full(error):
                raise DiskFullError(f"cannot stage the upload to {self.repo_id}: the disk is full") from error
            status = error.response.status_code if isinstance(error, HfHubHTTPError) else 0
            message = getattr(error, "server_message", None) or summarize_error(error)
            if 400 <= status < 500 and status not in (408, 429):
                message += "; run `hf auth login` with a write token" * (status in (401, 403))
                raise InputError(
                    f"the Hub rejected the push to {self.repo_id} with status {status}: {message}"
                ) from None
            command = f"mchf push {shlex.quote(str(self.run.path))} --hub_model_id {self.repo_id}"
            command += " --hub_private_repo false" * (not self.private) + " --hub_include_pools" * self.include_pools
            raise HubUnavailableError(
                f"cannot push to {self.repo_id}: {message}. The local files are intact; retry with `{command}`"
            ) from None

    @contextmanager
    def _warn_on_error(self, error_class: type[Exception]) -> Iterator[None]:
        try:
            yield
        except error_class as error:
            logger.warning("Training continues after an upload error: %s.", error)


def _stage_adapter_config(step_directory: Path, staging_directory: Path, record: dict[str, Any]) -> None:
    """Omit a local base model's path, even in a private repository, which can be made public with its history."""
    config = read_json(step_directory / ADAPTER_CONFIG_NAME)
    if (base := config["base_model_name_or_path"]) and base not in record["hub_ids"]:
        # The `./` prevents the name from resolving to a model on the Hub.
        config["base_model_name_or_path"] = f"./{Path(base).name}"
    else:
        config["revision"] = config.get("revision") or get_recorded_revisions(record).get(base)
    write_json(staging_directory / ADAPTER_CONFIG_NAME, config)


def _find_files(directory: Path, patterns: Iterable[str]) -> dict[str, Path]:
    paths = (path for pattern in patterns for path in directory.glob(pattern) if path.is_file())
    return {path.relative_to(directory).as_posix(): path for path in paths}
