"""What surrounds every training job: the directory lock, signal handling, logging and publishing."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from transformers import TrainerCallback

from mchf_llm.config.base import OptimizationConfig
from mchf_llm.integrations.hub import Publisher
from mchf_llm.integrations.hub_ids import list_hub_ids
from mchf_llm.integrations.loggers import Loggers
from mchf_llm.optimization.checkpointing import discard_checkpoints
from mchf_llm.policy.chat_template import TemplateOptions, read_template
from mchf_llm.runs.directory import TEMPORARY_DIRECTORY
from mchf_llm.runs.resume import ResumeValidator
from mchf_llm.runs.resume_config import ResumeConfig, build_resume_config
from mchf_llm.utils.input_version import use_input_version
from mchf_llm.utils.signals import handle_sigterm

logger = logging.getLogger(__name__)


class RunContext:
    """Collects a job's resume config while its inputs load. `length_fields` only set when the run ends.

    `derived_values` are further entries of the resume config that follow from `args`.
    """

    def __init__(
        self,
        args: OptimizationConfig,
        validator: ResumeValidator,
        length_fields: Sequence[str] = (),
        **derived_values: Any,
    ) -> None:
        self.args, self.validator, self.directory = args, validator, validator.directory
        self.resume_config = ResumeConfig()
        record = args.to_record()
        self.template_options = TemplateOptions(
            read_template(record["chat_template_path"]), record["chat_template_kwargs"]
        )
        self.extend_resume_config(
            **build_resume_config(record, length_fields),
            **derived_values,
            processes=args.world_size,
            chat_template=self.template_options.template_digest,
        )
        self.publisher = self._create_publisher() if args.push_to_hub and args.process_index == 0 else None

    def extend_resume_config(self, **values: Any) -> None:
        """Add `values` to the resume config, and raise at once if the stored run has others."""
        self.resume_config |= values
        self.validator.validate_resume_config(self.resume_config)

    @contextmanager
    def open_run(self, record: dict[str, Any], model: Any, callbacks: Sequence[TrainerCallback]) -> Iterator[Loggers]:
        """Lock the output directory, write `record` and open the loggers. Publish if the block succeeds."""
        metadata = {**record, "processes": self.args.world_size, "settings": self.args.to_record()}
        metadata["hub_ids"] = list_hub_ids(record)
        loggers = Loggers(self.args, model, callbacks)
        with (
            handle_sigterm(self.directory),
            use_input_version(self.validator.input_version),
            self.validator.acquire_directory(self.resume_config, metadata, on_change=self._discard_checkpoints),
        ):
            if self.publisher:
                self.publisher.prepare_repository()
            with loggers.open_integrations(self.validator.record_path):
                yield loggers
        if self.publisher:
            logger.info("Published at %s", self.publisher.push_directory())

    def push_to_hub(self) -> str | None:
        return (self.publisher or self._create_publisher()).push_directory() if self.args.process_index == 0 else None

    def _create_publisher(self) -> Publisher:
        args = self.args
        is_private = args.hub_private_repo is not False
        return Publisher(self.directory, args.hub_model_id, is_private, args.hub_token, args.hub_include_pools)

    def _discard_checkpoints(self) -> None:
        """A checkpoint's optimizer and scheduler states would restore the previous hyperparameters."""
        for path in [self.directory / TEMPORARY_DIRECTORY, *self.directory.glob(f"step-*/{TEMPORARY_DIRECTORY}")]:
            discard_checkpoints(path)
