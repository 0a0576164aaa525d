"""The on-disk cache of evaluation completions."""

from collections.abc import Callable, Sequence
from pathlib import Path

from mchf_llm.data.records import Prompt, get_prompt_key
from mchf_llm.runs.completions import CompletionSet, attach_tokens
from mchf_llm.utils.distributed import Process, broadcast_object


def load_or_sample(path: Path, sample: Callable[[], CompletionSet], args: Process) -> CompletionSet:
    """Return the completions at `path`, or call `sample` on every rank and save its result. Rank 0 does the I/O."""
    is_main_process = args.process_index == 0
    completions = broadcast_object(args, CompletionSet.read(path) if is_main_process and path.exists() else None)
    if completions is None:
        completions = sample()
        if is_main_process:
            completions.write(path)
    return completions


def restore_judge_inputs(completions: CompletionSet, prompts: Sequence[Prompt]) -> CompletionSet:
    """Attach what JSON does not keep: each text's tokens, and each prompt's columns.

    `prompts` have the columns, and may include some that were too long to sample.
    """
    sampled_keys = set(map(get_prompt_key, completions.prompts))
    groups = [
        [sample._replace(text=attach_tokens(sample.text, sample.ids, sample.finished)) for sample in group]
        for group in completions.groups
    ]
    sampled_prompts = [prompt for prompt in prompts if get_prompt_key(prompt) in sampled_keys]
    return completions._replace(prompts=sampled_prompts, groups=groups)
