"""A client for the four routes of `vllm serve` that sampling uses."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx2
import numpy as np

from mchf_llm.errors import InputError, ServiceUnavailableError
from mchf_llm.generation.vllm_engine import Choice, SamplingRequest, ServedModel
from mchf_llm.modeling.sequences import Completion
from mchf_llm.utils.http import HTTPClient, RetryPolicy, TransientError, map_concurrently, parse_base_url

KEY_VARIABLE = "VLLM_API_KEY"
RETRY_POLICY = RetryPolicy(max_attempts=5, backoff_seconds=(1, 4, 15, 40))
MAX_CONNECTIONS = 64
# A request waits behind all the others in the server's queue.
TIMEOUT = httpx2.Timeout(1800, connect=10)
UNLOAD_TIMEOUT_SECONDS = 10


class VLLMServer:
    """A `VLLMEngine`. Construction queries the base model, so that a wrong address fails before any model loads."""

    def __init__(self, url: str) -> None:
        parse_base_url(url, "vllm_server_base_url", KEY_VARIABLE)
        self.url = url.rstrip("/").removesuffix("/v1")
        self._client = HTTPClient(
            f"{self.url}/v1",
            "vLLM",
            api_key=os.environ.get(KEY_VARIABLE, ""),
            key_variable=KEY_VARIABLE,
            timeout=TIMEOUT,
            max_connections=MAX_CONNECTIONS,
            retry_policy=RETRY_POLICY,
        )
        try:
            models = self._parse_models(self._client.probe_route("models"))
        except TransientError as error:
            raise ServiceUnavailableError(f"{self._client.description} returned {error}") from None
        base = next((model for model in models if "max_model_len" in model and not model.get("parent")), None)
        if base is None:
            raise InputError(f"vllm_server_base_url={self.url!r} is not vLLM: it lists no model with a max_model_len")
        self.base_name, self.context_length = base["id"], base["max_model_len"]
        self.adapter: Path | None = None
        self._model = ServedModel(self.base_name, max_lora_rank=1, has_fused_experts=False)

    def start_serving(self, model: ServedModel, sequence_length: int) -> None:
        if sequence_length > self.context_length:
            raise InputError(
                f"vLLM's max_model_len is {self.context_length}, and a prompt with its completion needs "
                f"{sequence_length}"
            )
        self._model = model

    def replace_adapter(self, directory: Path) -> None:
        self.stop_serving()
        self.load_adapter(directory.name, directory)
        self.adapter = directory

    def sample_choices(self, requests: Sequence[SamplingRequest]) -> list[list[Choice]]:
        results = dict(
            map_concurrently(lambda request, _: self._request_choices(request), list(requests), MAX_CONNECTIONS)
        )
        return [results[index] for index in range(len(requests))]

    def release_memory(self) -> None:
        """The server has its own devices."""

    def stop_serving(self) -> None:
        directory, self.adapter = self.adapter, None
        if directory:
            self.unload_adapter(directory.name)

    def load_adapter(self, name: str, directory: Path) -> None:
        """Load the adapter in `directory` as `name`, unless another process already has."""
        client, path, model = self._client, directory.resolve(), self._model
        hint = (
            f"start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora --max-lora-rank {model.max_lora_rank}"
            f"{' --enable-mixed-moe-lora-format' * model.has_fused_experts}, and read access to {path.parent}"
        )
        request = {"lora_name": name, "lora_path": str(path), "is_3d_lora_weight": model.has_fused_experts}

        def attempt_load() -> None:
            response = client.send_request("load_lora_adapter", request)
            if response.is_success:
                return
            if any(model["id"] == name for model in self._parse_models(client.send_request("models"))):
                return
            # The server has just listed its models, so this status reports the adapter and not an outage.
            if response.status_code == httpx2.codes.INTERNAL_SERVER_ERROR:
                raise client.build_rejection(response, hint)
            client.parse_response(response, hint)

        client.call_with_retries(attempt_load, "load_lora_adapter")

    def unload_adapter(self, name: str) -> None:
        """Unload the adapter `name`. A missing adapter or an unreachable server is ignored."""
        with suppress(TransientError):
            self._client.send_request("unload_lora_adapter", {"lora_name": name}, timeout=UNLOAD_TIMEOUT_SECONDS)

    def create_completions(self, request: dict[str, Any]) -> list[dict[str, Any]]:
        """Return the `choices` for a completions request, in index order."""
        client = self._client
        body = client.call_with_retries(
            lambda: client.parse_response(client.send_request("completions", request)), "completions"
        )
        return sorted(body["choices"], key=lambda choice: choice["index"])

    def _request_choices(self, request: SamplingRequest) -> list[Choice]:
        name = request.adapter.name if request.adapter else self.base_name
        body = {"model": name, "prompt": request.prompt, "return_token_ids": True, **request.parameters}
        return [_parse_choice(choice) for choice in self.create_completions(body)]

    def _parse_models(self, response: httpx2.Response) -> list[dict[str, Any]]:
        """Return no models if a successful response has another format, as at a wrong address."""
        if not response.is_success:
            self._client.parse_response(response)
        with suppress(ValueError, LookupError, TypeError):
            return list(response.json()["data"])
        return []


def _parse_choice(choice: dict[str, Any]) -> Choice:
    """A server that ignores `return_token_ids` gives an empty prompt, which the backend rejects."""
    log_probs = np.array(choice["logprobs"]["token_logprobs"], np.float32)
    return Choice(
        tuple(choice.get("prompt_token_ids") or ()), Completion(tuple(choice.get("token_ids") or ()), log_probs)
    )
