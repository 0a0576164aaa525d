import errno
from pathlib import Path
from types import SimpleNamespace

import pytest

from mchf_llm.errors import DiskFullError, InputError
from mchf_llm.utils.atomic_io import write_atomically, write_text


@pytest.mark.parametrize(
    ("error", "free_bytes", "expected_type"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), 2**30, DiskFullError),
        (OSError(errno.EDQUOT, "Disk quota exceeded"), 2**30, DiskFullError),
        (Exception(f"No space left on device (os error {errno.ENOSPC})"), 2**30, DiskFullError),
        (RuntimeError("file write failed"), 0, DiskFullError),
        (RuntimeError("file write failed"), 2**30, InputError),
        (OSError(errno.EACCES, "Permission denied"), 0, InputError),
    ],
)
def test_failed_write_is_classified_and_keeps_the_previous_file(monkeypatch, error, free_bytes, expected_type):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=free_bytes))
    write_text(path := Path("file"), "previous")
    with pytest.raises(InputError, match="cannot write in") as error_info, write_atomically(path, Exception) as target:
        target.write_text("partial")
        raise error
    assert error_info.type is expected_type
    assert list(Path().iterdir()) == [path]
    assert path.read_text() == "previous"
