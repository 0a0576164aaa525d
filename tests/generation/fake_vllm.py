"""vLLM 0.36's offline API, backed by a tiny model in unmodified transformers and PEFT.

Names, defaults and restrictions follow vLLM's source. Any other argument raises `TypeError`.
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.generation.vllm_server import sample_completions


class VLLMClientError(Exception):
    pass


@dataclass
class SamplingParams:
    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    watermarking: bool | None = None
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    logprobs: int | None = None
    detokenize: bool = True


@dataclass
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None
    load_inplace: bool = False
    is_3d_lora_weight: bool = False


@dataclass
class EngineArgs:
    skip_tokenizer_init: bool = False
    revision: str | None = None
    tensor_parallel_size: int = 1
    dtype: str = "auto"
    gpu_memory_utilization: float | None = None
    enable_extensible_kv_cache: bool | None = None
    distributed_executor_backend: str | None = None
    enable_sleep_mode: bool = False
    max_model_len: int | None = None
    model_impl: str = "auto"
    generation_config: str = "auto"
    logprobs_mode: str = "raw_logprobs"
    enable_lora: bool | None = None
    max_lora_rank: int = 16
    enable_mixed_moe_lora_format: bool = False


class LLM:
    def __init__(self, model, **options):
        self.model, self.args = model, EngineArgs(**options)
        if self.args.max_lora_rank not in (1, 8, 16, 32, 64, 128, 256, 320, 512):
            raise ValueError("max_lora_rank: Input should be 1, 8, 16, 32, 64, 128, 256, 320 or 512")
        self.is_sleeping, self.adapter_paths = False, {}
        self.models = {None: AutoModelForCausalLM.from_pretrained(model)}
        sys.modules["vllm"].engines.append(self)

    def sleep(self, level=1, mode="abort", reset_connector=True):
        assert self.args.enable_sleep_mode
        assert level == 1, "other levels keep the device memory, or discard the weights"
        self.is_sleeping = True

    def wake_up(self, tags=None):
        self.is_sleeping = tags is not None

    def reset_prefix_cache(self, reset_running_requests=False, reset_connector=False):
        return True

    def generate(self, prompts, sampling_params=None, *, use_tqdm=True, lora_request=None):
        assert not self.is_sleeping
        if self.args.tensor_parallel_size > 1:
            inputs = [None] * torch.distributed.get_world_size()
            torch.distributed.all_gather_object(inputs, (prompts, sampling_params, lora_request))
            assert inputs[0] == inputs[1], "the engines of a tensor-parallel group must get the same requests"
        return [self._run_request(*request) for request in zip(prompts, sampling_params, lora_request, strict=True)]

    def _run_request(self, prompt, parameters, adapter):
        ids = prompt["prompt_token_ids"]
        parameters = vars(parameters) | {"max_tokens": min(parameters.max_tokens, self.args.max_model_len - len(ids))}
        samples = sample_completions(self._load_model(adapter), ids, parameters, self.args.logprobs_mode)
        outputs = [
            SimpleNamespace(
                index=index,
                token_ids=tokens,
                logprobs=[{token: SimpleNamespace(logprob=score)} for token, score in zip(tokens, scores, strict=True)],
            )
            for index, (tokens, scores) in enumerate(samples)
        ]
        return SimpleNamespace(prompt_token_ids=ids, outputs=outputs)

    def _load_model(self, adapter):
        if adapter is None:
            return self.models[None]
        assert self.args.enable_lora
        assert adapter.lora_int_id > 0
        if self.adapter_paths.setdefault(adapter.lora_int_id, adapter.lora_path) != adapter.lora_path:
            raise VLLMClientError(f"lora_int_id {adapter.lora_int_id} is already used")
        if adapter.lora_int_id not in self.models:
            config = json.loads(Path(adapter.lora_path, "adapter_config.json").read_text())
            if (rank := max([config["r"], *config["rank_pattern"].values()])) > self.args.max_lora_rank:
                raise ValueError(f"LoRA rank {rank} is greater than max_lora_rank {self.args.max_lora_rank}.")
            is_3d = adapter.is_3d_lora_weight and self.args.enable_mixed_moe_lora_format
            assert is_3d == bool(config["target_parameters"]), "the adapter's layout is misdeclared"
            model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(self.model), adapter.lora_path)
            self.models = {None: self.models[None], adapter.lora_int_id: model}
        return self.models[adapter.lora_int_id]


def install_fake_vllm(monkeypatch):
    """Return the list to which each new `LLM` is appended."""
    engines = []
    contents = {
        "vllm": {"LLM": LLM, "SamplingParams": SamplingParams, "engines": engines},
        "vllm.exceptions": {"VLLMClientError": VLLMClientError},
        "vllm.lora.request": {"LoRARequest": LoRARequest},
    }
    for name, attributes in contents.items():
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        vars(module).update(attributes)
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    return engines
