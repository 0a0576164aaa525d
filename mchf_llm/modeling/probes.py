"""Start-up checks that disable a fast path, with a log line, if it fails or disagrees with the standard path."""

import logging
from collections.abc import Callable

from mchf_llm.errors import summarize_error

logger = logging.getLogger(__name__)


def run_probe(fast_path: str, verify: Callable[[], object]) -> bool:
    """Return whether `verify` runs without an error. Kernels, compilers and models raise many exception classes."""
    try:
        verify()
    except Exception as error:
        logger.warning("Disabled %s: %s", fast_path, summarize_error(error))
        logger.debug("The probe of %s failed.", fast_path, exc_info=True)
        return False
    return True


def require_agreement(error: float, tolerance: float) -> None:
    if not error < tolerance:
        raise AssertionError(f"its results differ from the standard path's by {error:.2g}, over {tolerance:.2g}")
