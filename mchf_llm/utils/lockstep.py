"""Matching collective operations across ranks that have unequal amounts of work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import accelerate.utils


class Lockstep:
    """Inside `synchronize_ranks`, all ranks agree on the next operation, and those that do not need it run padding.

    Until an operation is registered, no method communicates.
    """

    def __init__(self) -> None:
        self._paddings: dict[str, Callable[[], object]] = {}
        self._is_active = False

    def register_operation(self, name: str, run_padding: Callable[[], object]) -> None:
        """`run_padding` must make the operation's collective calls. Earlier operations take priority."""
        self._paddings[name] = run_padding

    @contextmanager
    def synchronize_ranks(self) -> Iterator[None]:
        """Every rank must enter the block. After its first `wait_for_turn`, it must make no other collective call."""
        self._is_active = bool(self._paddings)
        try:
            yield
            self.wait_for_turn(None)
        finally:
            self._is_active = False

    def wait_for_turn(self, name: str | None) -> None:
        """Return when all ranks run the operation `name` next, or for None, when all have finished the block."""
        if name in self._paddings and not self._is_active:
            raise RuntimeError(f"{name} is a collective operation, and must run inside synchronize_ranks")
        while self._is_active:
            requested = accelerate.utils.gather_object([name])
            selected = next((candidate for candidate in self._paddings if candidate in requested), None)
            if selected is None or selected == name:
                return
            self._paddings[selected]()
