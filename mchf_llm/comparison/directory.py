"""The layout of a comparison's output directory and of its resume config, `plan.json`."""

import itertools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mchf_llm.api.method_trainers import TRAINERS
from mchf_llm.baselines.config import TrainConfig
from mchf_llm.runs.config_history import UNCHECKED
from mchf_llm.runs.directory import COMPARISON_CONFIG_FILE, RunDirectory, read_versioned_json
from mchf_llm.runs.resume import ResumeValidator
from mchf_llm.runs.resume_config import ResumeConfig, StoredConfig, build_resume_config

logger = logging.getLogger(__name__)

# Each run's name contains its learning rate, so another rate adds runs and invalidates none.
RUN_NAME_FIELDS = ("learning_rate",)
METHOD_KEY_PREFIX = "method_settings for "
TEMPLATE_DATE_KEY = "date of the chat template"


class ComparisonDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config_path = self.path / COMPARISON_CONFIG_FILE

    def has_progress(self, run_pattern: str = "*") -> bool:
        """Return whether a run whose name matches the glob `run_pattern` has finished a step."""
        return any(self.path.glob(f"*/{run_pattern}/metrics.jsonl"))

    def get_run(self, method: str, beta: float, learning_rate: float, seed: int) -> RunDirectory:
        return RunDirectory(self.path / "runs" / f"{method}-beta-{beta}-rate-{learning_rate}-seed-{seed}")

    def get_tuning_run(self, method: str, beta: float, learning_rate: float) -> RunDirectory:
        return RunDirectory(self.path / "tuning" / f"{method}-beta-{beta}-rate-{learning_rate}")


class ComparisonResumeValidator(ResumeValidator[TrainConfig]):
    """Adapts `ResumeValidator` to `plan.json`, which holds the resume config at its top level."""

    job_type = "comparison"
    changeable_fields = ()

    def __init__(self, comparison: ComparisonDirectory, args: TrainConfig) -> None:
        super().__init__(comparison.config_path, args, comparison.has_progress)
        self.comparison = comparison

    def parse_record(self) -> StoredConfig | None:
        record = read_versioned_json(self.record_path)
        if not self.has_progress():
            return None
        values = {name: value for name, value in record.items() if name not in ("format_version", "defaults")}
        stored = StoredConfig.parse(values, record.get("defaults"))
        # A method without runs may start with any options.
        for method in TRAINERS:
            if not self.comparison.has_progress(f"{method}-*"):
                stored.values[METHOD_KEY_PREFIX + method] = UNCHECKED
        # Earlier releases did not record the date.
        stored.values.setdefault(TEMPLATE_DATE_KEY, UNCHECKED)
        default_rate = stored.defaults["learning_rate"]
        if self.comparison.has_progress(f"*-rate-{default_rate}-seed-*"):
            stored.values["learning_rate"] = default_rate
        return stored

    def build_record(
        self, config: ResumeConfig, stored: StoredConfig | None, previous_values: ResumeConfig
    ) -> dict[str, Any]:
        # Methods that this command omits keep their entries, since their runs remain.
        return {
            name: value
            for name, value in (stored.values if stored else {}).items()
            if name.startswith(METHOD_KEY_PREFIX) and value is not UNCHECKED
        } | config


def build_comparison_config(values: Mapping[str, Any], method_options: Mapping[str, dict[str, Any]]) -> ResumeConfig:
    """Return the resume config for the shared `values` and each method's own options."""
    return build_resume_config(values, RUN_NAME_FIELDS) | {
        METHOD_KEY_PREFIX + method: build_resume_config(options, RUN_NAME_FIELDS)
        for method, options in method_options.items()
    }


def archive_interrupted_run(run: RunDirectory) -> None:
    """Rename an interrupted run. It restarts instead of resuming, because its duration is a result."""
    if run.path.exists():
        paths = (run.path.with_name(f"{run.path.name}.interrupted-{number}") for number in itertools.count(1))
        archive_path = run.path.rename(next(path for path in paths if not path.exists()))
        logger.info("Moved the unfinished run to %s.", archive_path)
