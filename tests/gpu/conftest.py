import pytest
import torch


@pytest.fixture(autouse=True)
def require_gpu(caplog):
    """A fast path that falls back would pass every other check."""
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU and MCHF_TEST_GPU=1")
    yield
    assert not [record.message for record in caplog.get_records("call") if record.message.startswith("Disabled")]
