"""Handling of SIGINT (Ctrl-C) and of the SIGTERM that a scheduler sends on preemption."""

import logging
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.1


class StopRequested(BaseException):
    """Ends a `defer_signals` block at a safe point."""


@dataclass
class _Deferral:
    received: list[int] = field(default_factory=list)
    has_timed_out: bool = False


_deferral: ContextVar[_Deferral | None] = ContextVar("deferral", default=None)


@contextmanager
def _install_handler(signals: Collection[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Do nothing outside the main thread. A signal that is ignored, as in a background job, stays ignored."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    active_signals = [number for number in signals if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    previous_handlers = {number: signal.signal(number, handler) for number in active_signals if is_main_thread}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


def _raise_system_exit(signal_number: int, frame: Any) -> None:
    raise SystemExit(128 + signal_number)


@contextmanager
def handle_sigterm(output_directory: Path) -> Iterator[None]:
    """Make SIGTERM unwind the stack as SIGINT does, unless the application has installed a handler."""
    has_default_handler = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    try:
        with _install_handler([signal.SIGTERM] if has_default_handler else [], _raise_system_exit):
            yield
    except (KeyboardInterrupt, SystemExit):
        logger.warning("Stopped. Progress is saved in %s; run the same command to resume.", output_directory)
        raise


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Append SIGINT and SIGTERM to the yielded list, and raise the first of them when the block ends.

    A second SIGINT ends the block at once. A second SIGTERM does not: a scheduler and a launcher may each send one.
    """
    deferral = _Deferral()
    received, token = deferral.received, _deferral.set(deferral)

    def record_signal(signal_number: int, frame: Any) -> None:
        if received and (signal_number == signal.SIGINT or deferral.has_timed_out):
            raise StopRequested
        received.append(signal_number)

    try:
        with _install_handler([signal.SIGINT, signal.SIGTERM], record_signal):
            yield received
    except StopRequested:
        signal.raise_signal(received[0])
        # The application's handler returned, but the block is incomplete, so the caller must not continue.
        _raise_system_exit(received[0], None)
    finally:
        _deferral.reset(token)
    if received:
        signal.raise_signal(received[0])


@contextmanager
def limit_signal_delay(timeout_seconds: float) -> Iterator[None]:
    """Inside `defer_signals`, raise `StopRequested` if this block runs for `timeout_seconds` with a signal pending."""
    deferral, finished, thread_id = _deferral.get(), threading.Event(), threading.get_ident()
    if deferral is None:
        yield
        return

    def interrupt_after_timeout() -> None:
        while not deferral.received:
            if finished.wait(POLL_SECONDS):
                return
        if not finished.wait(timeout_seconds):
            deferral.has_timed_out = True
            signal.pthread_kill(thread_id, deferral.received[0])

    watchdog = threading.Thread(target=interrupt_after_timeout, daemon=True)
    watchdog.start()
    try:
        yield
    finally:
        finished.set()
        watchdog.join()
