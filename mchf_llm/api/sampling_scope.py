"""The scope in which a trainer samples: its temporary files, the saved reference model and vLLM."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from mchf_llm.generation.vllm_engine import VLLMEngine
from mchf_llm.policy.policy import Policy
from mchf_llm.policy.reference import ReferenceModel
from mchf_llm.runs.directory import TEMPORARY_DIRECTORY, RunDirectory
from mchf_llm.runs.resume import lock_directory
from mchf_llm.training.config import MCHFConfig
from mchf_llm.utils.atomic_io import remove_path
from mchf_llm.utils.distributed import wait_for_everyone


class SamplingScope:
    def __init__(self, policy: Policy, reference: ReferenceModel, engine: VLLMEngine | None, args: MCHFConfig) -> None:
        self.policy, self.reference, self.engine, self.args = policy, reference, engine, args
        self.run, self._is_open = RunDirectory(args.output_dir), False

    @contextmanager
    def open_sampler(self, prompt_ids: Sequence[tuple[int, ...]], holds_lock: bool) -> Iterator[None]:
        """Without the run's lock, only vLLM uses the directory. A callback that evaluates nests these blocks."""
        if self._is_open:
            yield
            return
        with ExitStack() as stack:
            self._is_open = True
            stack.callback(setattr, self, "_is_open", False)
            if self.args.process_index == 0 and (holds_lock or self.engine):
                if not holds_lock:
                    stack.enter_context(lock_directory(self.run.path))
                self._remove_temporary_files()
                stack.callback(self._remove_temporary_files)
                self.reference.save_if_new()
            if self.engine:
                stack.callback(self.engine.stop_serving)
                # Other ranks write adapters to the temporary directory, and may load the saved reference model.
                wait_for_everyone(self.args)
            self.policy.validate_sampling(prompt_ids)
            yield

    def _remove_temporary_files(self) -> None:
        remove_path(self.run.path / TEMPORARY_DIRECTORY)
        if not self.run.has_progress():
            remove_path(self.run.reference_model_path)
