"""Resolves the models to evaluate: runs, steps, adapters or full models."""

from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from mchf_llm.config.base import KernelConfig, SamplerConfig
from mchf_llm.data.records import Prompt, get_prompt_key
from mchf_llm.errors import InputError
from mchf_llm.policy.checkpoint import Checkpoint, resolve_checkpoint
from mchf_llm.runs.directory import RunDirectory
from mchf_llm.runs.pool import read_column
from mchf_llm.runs.selection import find_result_step

# These define a model's distribution over completions.
DISTRIBUTION_FIELDS = ("temperature", "max_completion_length")


class CandidateModel(NamedTuple):
    """`name` labels the model in results. `step` is its number in `run`, or 0 if it is not a step of a run."""

    name: str
    checkpoint: Checkpoint
    step: int = 0

    @property
    def run(self) -> RunDirectory | None:
        return self.checkpoint.run if self.step else None

    def count_trained_prompts(self, prompts: Sequence[Prompt]) -> int | None:
        """Return how many of `prompts` occur in the run's pools, or None if the model is not from a run."""
        return count_trained_prompts(self.run, self.step, prompts) if self.run else None


def count_trained_prompts(run: RunDirectory, last_step: int, prompts: Sequence[Prompt]) -> int:
    pools = (read_column(run.get_step_path(step), "prompt") for step in range(1, last_step + 1))
    trained_keys = {get_prompt_key(prompt) for pool in pools for prompt in pool}
    return sum(get_prompt_key(prompt) in trained_keys for prompt in prompts)


def resolve_candidate(
    source: str | Path, name: str | None = None, revision: str | None = None, base_model: str | Path | None = None
) -> CandidateModel:
    """Resolve `source` without loading weights, so that an invalid name fails before any sampling."""
    checkpoint = resolve_checkpoint(source, revision, base_model)
    run = checkpoint.run
    steps = {str(run.get_step_path(step)): step for step in run.list_finished_steps()} if run else {}
    return CandidateModel(name or str(source), checkpoint, steps.get(checkpoint.name, 0))


def resolve_candidates(
    sources: Sequence[str | Path], all_steps: bool, revision: str | None = None, base_model: str | Path | None = None
) -> list[CandidateModel]:
    paths: dict[str, str | Path] = {}
    for source in map(str, sources):
        run = RunDirectory(source)
        if not (run.record_path.exists() and (steps := run.list_finished_steps())):
            paths[source] = source
        elif all_steps:
            paths |= {str(path): path for path in map(run.get_step_path, steps)}
        else:
            paths[source] = run.get_step_path(find_result_step(run))
    return [resolve_candidate(path, name, revision, base_model) for name, path in paths.items()]


def get_trained_options(candidates: Sequence[CandidateModel], args: SamplerConfig) -> dict[str, Any]:
    """Return the `DISTRIBUTION_FIELDS` and `template_date`: those of `args`, or else those that runs were trained with.

    Adapters take precedence over exported models, which may be their base models.
    """
    checkpoints = [candidate.checkpoint for candidate in candidates if candidate.checkpoint.provenance]
    trained = [checkpoint for checkpoint in checkpoints if checkpoint.base] or checkpoints
    provenances = [checkpoint.provenance for checkpoint in trained if checkpoint.provenance]
    options = {}
    for name in DISTRIBUTION_FIELDS:
        values = [getattr(args, name)] if getattr(args, name) else sorted({getattr(each, name) for each in provenances})
        if len(values) > 1:
            raise InputError(f"the runs differ in {name} ({', '.join(map(str, values))}); set {name} explicitly")
        options[name] = values[0] if values else getattr(KernelConfig, name)
    # All models must receive the same prompts, so the first run's date applies to the others too.
    dates = [args.template_date, *(each.template_date for each in provenances), date.today().isoformat()]
    return options | {"template_date": next(filter(None, dates))}


def get_shared_template_kwargs(candidates: Sequence[CandidateModel]) -> dict[str, Any] | None:
    """Return the `chat_template_kwargs` of the trained models, or None unless they are all the same."""
    provenances = [candidate.checkpoint.provenance for candidate in candidates]
    values = [provenance.chat_template_kwargs for provenance in provenances if provenance]
    return values[0] if values and values.count(values[0]) == len(values) else None
