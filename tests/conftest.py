import gc
import os
from tempfile import mkdtemp

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
# The tolerances outside tests/gpu are those of float32 on a CPU.
if not os.environ.get("MCHF_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest
import torch
from hypothesis import settings

from tests import exact

torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Exclude imported objects from garbage collection, which `Trainer` and `compare` run for every job."""
    gc.freeze()
    # At the default of 700 allocations, the pools' many small lists make collections take 3% of the suite's time.
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def isolated_directories(tmp_path_factory, monkeypatch):
    # `mktemp` lists all earlier directories to choose a number, which is quadratic in the test count.
    monkeypatch.chdir(mkdtemp(prefix="cwd-", dir=tmp_path_factory.getbasetemp()))
    monkeypatch.setenv("MCHF_CACHE", mkdtemp(prefix="cache-", dir=tmp_path_factory.getbasetemp()))


@pytest.fixture(scope="session")
def enumerable_model(tmp_path_factory):
    """The directory of a model whose completions can be enumerated."""
    return exact.save_model(tmp_path_factory.mktemp("enumerable"))


@pytest.fixture(autouse=True, scope="module")
def report_plots(request):
    """Plotting takes a fifth of a tiny run's time, so only the report's own tests do it.

    The scope is the module, so that this also covers the runs of module-scoped fixtures.
    """
    with pytest.MonkeyPatch.context() as monkeypatch:
        if request.path.parent.name != "report":
            monkeypatch.setattr("mchf_llm.report.html.PLOTTED_METRICS", {})
        yield
