"""One reward function, called as TRL's `GRPOTrainer` calls it."""

import asyncio
import inspect
import math
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from threading import Thread
from typing import Any

from mchf_llm.data.column_selection import ColumnRequest
from mchf_llm.data.records import Prompt, StructuredCompletion, restore_structure, split_tools
from mchf_llm.data.row_columns import get_columns
from mchf_llm.errors import InputError, ServiceUnavailableError, summarize_error
from mchf_llm.runs.completions import SampledCompletion

# These are not read from the dataset, even if it has columns with their names.
RESERVED_ARGUMENTS = frozenset({"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"})
MESSAGES_ANNOTATION = re.compile(r"(typing\.)?list\[(typing\.)?list\[[^|]*\]", re.IGNORECASE)


class RewardFunction:
    """`identity` changes with the function's code and parameters, and is part of a run's digest."""

    def __init__(self, function: Callable[..., Any], name: str, identity: object) -> None:
        self.function, self.name, self.identity = function, name, identity
        self._parameters = request = ColumnRequest.from_signature(function)
        self.column_request = replace(
            request, required=request.required - RESERVED_ARGUMENTS, optional=request.optional - RESERVED_ARGUMENTS
        )
        self._needs_messages = False
        with suppress(KeyError, TypeError, ValueError):
            annotation = inspect.signature(function).parameters["completions"].annotation
            self._needs_messages = bool(MESSAGES_ANNOTATION.fullmatch(str(annotation)))
        if not ("completions" in request or "completion_ids" in request):
            raise InputError(
                f"the reward function {name} takes neither `completions` nor `completion_ids`; "
                "define it as f(prompts, completions, **kwargs)"
            )

    def start_call(
        self, prompts: Sequence[Prompt], completions: Sequence[SampledCompletion], context: Mapping[str, Any]
    ) -> Callable[[], list[float]]:
        """Call the function, and return a callable that waits for its rewards. A reward of None becomes NaN."""
        arguments = self._build_arguments(prompts, completions) | dict(context)
        with self._wrap_errors(arguments):
            result = self.function(**self._parameters.filter_columns(arguments))
        is_async = inspect.isawaitable(result)
        future = asyncio.run_coroutine_threadsafe(_await_result(result), _start_event_loop()) if is_async else None

        def wait_for_rewards() -> list[float]:
            with self._wrap_errors(arguments):
                values = future.result() if future else result
            return self._validate_rewards(values, len(completions))

        return wait_for_rewards

    def _build_arguments(self, prompts: Sequence[Prompt], completions: Sequence[SampledCompletion]) -> dict[str, Any]:
        """Every list is new, so that a function that modifies one does not affect the next."""
        rows = list(map(get_columns, prompts))
        # `trl.rewards` accepts only messages, and a string prompt is a user's message here.
        are_texts = [isinstance(prompt, str) and not self._needs_messages for prompt in prompts]
        return {name: [row.get(name) for row in rows] for name in rows[0] if name in self.column_request} | {
            "prompts": [
                str(prompt) if is_text else list(map(dict, split_tools(prompt)[0]))
                for prompt, is_text in zip(prompts, are_texts, strict=True)
            ],
            "completions": [
                str(text) if is_text else [_build_message(text)]
                for text, is_text in zip(completions, are_texts, strict=True)
            ],
            "completion_ids": [list(completion.ids) for completion in completions],
        }

    @contextmanager
    def _wrap_errors(self, arguments: Mapping[str, Any]) -> Iterator[None]:
        try:
            yield
        except ServiceUnavailableError:
            raise
        except Exception as error:
            hint = ""
            if isinstance(error, TypeError | AttributeError):
                form = "a string" if isinstance(arguments["completions"][0], str) else "a list of one message"
                hint = f" (each completion is {form}, because of the format of the dataset's prompts)"
            raise InputError(
                f"the reward function {self.name} raised {type(error).__name__}: {summarize_error(error)}{hint}"
            ) from error

    def _validate_rewards(self, values: Any, count: int) -> list[float]:
        try:
            rewards = [math.nan if value is None else float(value) for value in values]
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                f"the reward function {self.name} returned {values!r:.60}; it must return a list of numbers or None"
            ) from None
        if len(rewards) != count:
            raise InputError(f"the reward function {self.name} returned {len(rewards)} rewards for {count} completions")
        if any(map(math.isinf, rewards)):
            raise InputError(f"the reward function {self.name} returned infinity; return a finite number or None")
        return rewards


def _build_message(completion: str) -> dict[str, Any]:
    """Reasoning stays in the content, where format rewards look for its tags, unless there are tool calls."""
    parsed = restore_structure(completion)
    if isinstance(parsed, StructuredCompletion) and "tool_calls" in parsed.message:
        return parsed.message
    return {"role": "assistant", "content": str(completion)}


async def _await_result(result: Awaitable[Any]) -> Any:
    return await result


@cache
def _start_event_loop() -> asyncio.AbstractEventLoop:
    """One loop serves the process: clients and semaphores bind to their first loop, and a notebook runs its own."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="reward functions", daemon=True).start()
    return loop
