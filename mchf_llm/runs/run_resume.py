"""The resume validator of a training run, which also records the step at which a judge changed."""

from typing import Any

from mchf_llm.runs.directory import RunDirectory
from mchf_llm.runs.resume import Config, ResumeValidator
from mchf_llm.runs.resume_config import ResumeConfig, StoredConfig


class RunResumeValidator(ResumeValidator[Config]):
    def __init__(self, run: RunDirectory, args: Config) -> None:
        super().__init__(run.record_path, args, run.has_progress, [run.preference_path.name])
        self.run = run

    def build_record(
        self, config: ResumeConfig, stored: StoredConfig | None, previous_values: ResumeConfig
    ) -> dict[str, Any]:
        previous_record = self.read_previous_record()
        replaced_judges = previous_record.get("replaced_judges", []) + self._list_replaced_judges(
            previous_record, previous_values
        )
        return super().build_record(config, stored, previous_values) | {"replaced_judges": replaced_judges}

    def _list_replaced_judges(self, record: dict[str, Any], previous_values: ResumeConfig) -> list[dict[str, Any]]:
        """A step up to `last_step` has judgments of the replaced judge. If `is_partial`, the last has both judges'."""
        replaced = []
        if "preference_model" in previous_values:
            step_count = max(self.run.list_finished_steps(), default=0)
            unfinished_step = self.run.get_unfinished_step_path(step_count + 1)
            is_partial = any(unfinished_step.rglob("*.parquet"))
            replaced.append(("preference_model", step_count + is_partial, is_partial))
        if "eval_preference_model" in previous_values or (
            replaced and record.get("eval_preference_model") == record.get("preference_model")
        ):
            replaced.append(("eval_preference_model", len(self.run.read_metrics()), False))
        return [
            {"option": key, "name": record.get(key), "hub_ids": record.get("hub_ids", [])}
            | {"last_step": last_step, "is_partial": is_partial}
            for key, last_step, is_partial in replaced
        ]
