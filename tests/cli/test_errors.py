"""Each class of error gets one line on stderr and its own exit status."""

import errno
import logging
from unittest.mock import Mock

import pytest
import torch
from safetensors import SafetensorError

from mchf_llm.cli.main import main
from mchf_llm.errors import DiskFullError, DivergenceError, InputError, ServiceUnavailableError


def patch_command(monkeypatch, side_effect):
    monkeypatch.setattr("mchf_llm.cli.report.run_command", Mock(side_effect=side_effect))


@pytest.mark.parametrize(
    ("error", "exit_status", "message"),
    [
        (InputError("beta is 0"), 2, "error: beta is 0"),
        (DivergenceError("the loss is nan"), 3, "error: the loss is nan"),
        (DiskFullError("cannot write step-1"), 74, "error: cannot write step-1"),
        (OSError(errno.ENOSPC, "No space left on device"), 74, "error: the disk is full"),
        (OSError(errno.EDQUOT, "Disk quota exceeded"), 74, "error: the disk is full"),
        (SafetensorError(f"I/O error (os error {errno.ENOSPC})"), 74, "error: the disk is full"),
        (ServiceUnavailableError("status 503"), 75, "error: status 503"),
        (torch.OutOfMemoryError("CUDA out of memory"), 1, "error: the GPU is out of memory"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_exit_status_identifies_the_error_class(monkeypatch, capsys, error, exit_status, message):
    patch_command(monkeypatch, error)
    assert main(["report"]) == exit_status
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"mchf report: {message}")


@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), RuntimeError("bug"), KeyError("bug")])
def test_unexpected_error_keeps_its_traceback(monkeypatch, error):
    patch_command(monkeypatch, error)
    with pytest.raises(type(error)):
        main(["report"])


def test_traceback_variable_reraises_expected_errors(monkeypatch):
    patch_command(monkeypatch, DivergenceError("the loss is nan"))
    monkeypatch.setenv("MCHF_TRACEBACK", "1")
    with pytest.raises(DivergenceError):
        main(["report"])


def test_control_characters_in_an_error_are_escaped(capsys):
    assert main(["data", "red\x1b[31m\n\x9b.jsonl"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.isprintable()
    assert r"red\x1b[31m\n\x9b.jsonl" in line


def test_control_characters_in_a_log_record_are_escaped(monkeypatch, capsys):
    patch_command(monkeypatch, lambda flags: logging.getLogger("mchf_llm.data").warning("first\x1b[2J\nsecond"))
    assert main(["report"]) == 0
    assert capsys.readouterr().err == "first\\x1b[2J\nsecond\n"
