"""The errors that the command line prints as one line, and the exit status of each."""

import errno


class InputError(ValueError):
    """An invalid option, file, model or judge. A retry fails in the same way.

    The command line prints the message without a traceback, so the message must name the cause.
    """

    exit_status = 2


class DivergenceError(InputError):
    """Training produced a non-finite loss, gradient or log-probability. A retry needs other hyperparameters."""

    exit_status = 3


class DiskFullError(InputError):
    """A write failed for lack of disk space or quota. A retry resumes once space is available."""

    exit_status = 74  # EX_IOERR in sysexits.h


class ServiceUnavailableError(InputError):
    """A judge server, a vLLM server or the Hub did not respond. A later retry may succeed unchanged."""

    exit_status = 75  # EX_TEMPFAIL in sysexits.h


def is_disk_full(error: BaseException) -> bool:
    """Return whether `error` reports a full disk or an exceeded quota."""
    codes = (errno.ENOSPC, errno.EDQUOT)
    # safetensors and tokenizers raise Rust errors, which carry the errno only in their message.
    return getattr(error, "errno", None) in codes or any(f"(os error {code})" in str(error) for code in codes)


def summarize_error(error: BaseException) -> str:
    """Return the first line of `error`'s message, or its class name if the message is empty."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
