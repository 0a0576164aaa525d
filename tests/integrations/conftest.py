import pytest
from huggingface_hub import constants, hf_api

from tests import loopback
from tests.integrations.hub_server import TOKEN, Handler


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with loopback.start_server(Handler, repos={}, failing_paths=[]) as server:
        overrides = {"ENDPOINT": server.url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}
        overrides |= {"HF_HUB_CACHE": str(tmp_path / "downloads"), "HF_HUB_DISABLE_TELEMETRY": True}
        overrides["HUGGINGFACE_CO_URL_TEMPLATE"] = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in overrides.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.delenv("HF_HUB_OFFLINE")
        yield server
