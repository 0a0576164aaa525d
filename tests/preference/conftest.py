import pytest

from mchf_llm.preference.judges import server as judge_client
from tests.preference.server import start_judge_server


@pytest.fixture
def judge_server(monkeypatch):
    monkeypatch.setattr(judge_client, "BACKOFF_SECONDS", [0.001])
    for name in (judge_client.KEY_VARIABLE, "OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    with start_judge_server() as server:
        yield server
