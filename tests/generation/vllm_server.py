"""vLLM 0.36's routes for completions and LoRA adapters, backed by a tiny model in unmodified transformers and PEFT.

As in vLLM, fields that a request omits come from the checkpoint's defaults.
"""

import json

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests import loopback

DEFAULT_CONFIG = {
    "logprobs_mode": "processed_logprobs",
    "max_model_len": 64,
    "allows_lora": True,
    "checkpoint_defaults": {"top_k": 2, "temperature": 0.1},
    # Misconfigurations that a request cannot override.
    "forced": {},
    "max_top_k": 0,
    "ignores_lora": False,
    "prompt_tokens": None,
}


def start_vllm_server(model_directory, **overrides):
    models = {"base": AutoModelForCausalLM.from_pretrained(model_directory)}
    return loopback.start_server(
        Handler, model_directory=model_directory, models=models, requests=[], **DEFAULT_CONFIG | overrides
    )


class Handler(loopback.Handler):
    def do_GET(self):
        base = {"id": "base", "max_model_len": self.server.max_model_len, "parent": None}
        adapters = [{"id": name, "max_model_len": None, "parent": "base"} for name in list(self.server.models)[1:]]
        self.send_reply(200, {"data": [base, *adapters]})

    def do_POST(self):
        route, request = self.path.removeprefix("/v1/"), json.loads(self.read_body())
        if route != "completions" and not self.server.allows_lora:
            return self.send_reply(404, {"detail": "Not Found"})
        with self.server.lock:
            self.server.requests.append((route, request))
            self.send_reply(*getattr(self, f"handle_{route}")(request))

    def handle_load_lora_adapter(self, request):
        if request["lora_name"] in self.server.models:
            return 400, {"error": {"message": "The lora adapter has already been loaded."}}
        base = AutoModelForCausalLM.from_pretrained(self.server.model_directory)
        adapted = base if self.server.ignores_lora else PeftModel.from_pretrained(base, request["lora_path"])
        self.server.models[request["lora_name"]] = adapted
        return 200, "Success"

    def handle_unload_lora_adapter(self, request):
        return (200, "Success") if self.server.models.pop(request["lora_name"], None) else (404, {"error": {}})

    def handle_completions(self, request):
        request = self.server.checkpoint_defaults | request | self.server.forced
        if request["model"] not in self.server.models or not 0 <= request["seed"] < 2**63 - request["n"]:
            return 404, {"error": {"message": "no such model, or a bad seed"}}
        prompt = request["prompt"][-(self.server.prompt_tokens or 0) :]
        top_k = request["top_k"] or self.server.max_top_k
        samples = sample_completions(
            self.server.models[request["model"]], prompt, request | {"top_k": top_k}, self.server.logprobs_mode
        )
        choices = []
        for index, (ids, scores) in enumerate(samples):
            token_fields = {"token_ids": ids, "prompt_token_ids": prompt} if request.get("return_token_ids") else {}
            choices.append({"index": index, "text": "", "logprobs": {"token_logprobs": scores}, **token_fields})
        return 200, {"choices": choices}


@torch.no_grad()
def sample_completions(model, prompt, parameters, logprobs_mode):
    """Return the token ids and the log-probabilities of each of `parameters["n"]` completions."""
    ids, scores = torch.tensor([prompt] * parameters["n"]), []
    generator = torch.Generator().manual_seed(parameters["seed"])
    for _ in range(parameters["max_tokens"]):
        raw_logits = model(input_ids=ids).logits[:, -1]
        logits = raw_logits / parameters["temperature"]
        if top_k := parameters["top_k"]:
            logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
        tokens = torch.multinomial(logits.softmax(-1), 1, generator=generator)
        reported_logits = logits if logprobs_mode == "processed_logprobs" else raw_logits
        scores.append(reported_logits.log_softmax(-1).gather(1, tokens))
        ids = torch.cat([ids, tokens], 1)
    samples = []
    for row, score in zip(ids[:, len(prompt) :].tolist(), torch.cat(scores, 1).tolist(), strict=True):
        end = next((index + 1 for index, token in enumerate(row) if token in parameters["stop_token_ids"]), len(row))
        samples.append((row[:end], score[:end]))
    return samples
