"""vLLM's offline engine in the training process, on the training device."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils.memory import clear_device_cache

from mchf_llm.errors import InputError, summarize_error
from mchf_llm.generation.vllm_engine import Choice, SamplingRequest, ServedModel
from mchf_llm.modeling.sequences import Completion
from mchf_llm.utils.distributed import Process, all_gather_objects


@dataclass
class ColocatedEngine:
    """A `VLLMEngine` with its own copy of the reference model, split over `tensor_parallel_size` consecutive ranks."""

    process: Process
    bf16: bool
    gpu_memory_utilization: float
    tensor_parallel_size: int
    enable_sleep_mode: bool
    max_model_length: int | None
    model_impl: str

    def __post_init__(self) -> None:
        if self.process.world_size % self.tensor_parallel_size:
            raise InputError(
                f"vllm_tensor_parallel_size is {self.tensor_parallel_size}; "
                f"it must divide the number of processes, which is {self.process.world_size}"
            )
        try:
            import vllm  # noqa: F401
        except ImportError as error:
            raise InputError(
                f"vllm_mode='colocate' cannot import vLLM ({summarize_error(error)}); run `pip install vllm`"
            ) from error
        self.adapter: Path | None = None
        self._llm: Any = None
        self._is_sleeping = False
        self._adapter_ids: dict[Path, int] = {}

    def start_serving(self, model: ServedModel, sequence_length: int) -> None:
        from vllm import LLM
        from vllm.exceptions import VLLMClientError

        if self._llm is not None:
            return
        if not model.name_or_path:
            raise InputError("vllm_mode='colocate' loads the model by name; save the model, and pass its directory")
        if (self.max_model_length or sequence_length) < sequence_length:
            raise InputError(
                f"vllm_max_model_length is {self.max_model_length}, and a prompt with its completion needs "
                f"{sequence_length}; raise or remove it"
            )
        self._model = model
        # vLLM would otherwise start a child process, which imports the user's script again.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        clear_device_cache()
        try:
            self._llm = LLM(model.name_or_path, **self._build_engine_options(sequence_length))
        except (ValueError, VLLMClientError) as error:
            raise InputError(
                f"cannot start vLLM with vllm_gpu_memory_utilization={self.gpu_memory_utilization} and "
                f"vllm_tensor_parallel_size={self.tensor_parallel_size}: {summarize_error(error)}"
            ) from error

    def replace_adapter(self, directory: Path) -> None:
        """vLLM loads an adapter at the first request that names it, and evicts the previous one."""
        self.adapter = directory

    def sample_choices(self, requests: Sequence[SamplingRequest]) -> list[list[Choice]]:
        size, rank = self.tensor_parallel_size, self.process.process_index
        if size == 1:
            return self._run_requests(requests)
        # The engines of a group do not share a scheduler, so each must receive the same requests.
        group = all_gather_objects(self.process, [requests])[rank - rank % size :][:size]
        results = self._run_requests([request for rank_requests in group for request in rank_requests])
        return results[sum(map(len, group[: rank % size])) :][: len(requests)]

    def release_memory(self) -> None:
        if self.enable_sleep_mode and self._llm is not None and not self._is_sleeping:
            # Level 1 keeps the weights in CPU memory. Level 2 would discard them, although they never change.
            self._llm.sleep(level=1)
            self._is_sleeping = True

    def stop_serving(self) -> None:
        self.adapter = None

    def _build_engine_options(self, sequence_length: int) -> dict[str, Any]:
        return {
            "distributed_executor_backend": "external_launcher" if self.process.world_size > 1 else "uni",
            "revision": self._model.revision,
            "tensor_parallel_size": self.tensor_parallel_size,
            "gpu_memory_utilization": self.gpu_memory_utilization,
            "enable_sleep_mode": self.enable_sleep_mode,
            "max_model_len": self.max_model_length or sequence_length,
            "model_impl": self.model_impl,
            # vLLM's LoRA kernels need half precision, which "auto" selects on a GPU.
            "dtype": "bfloat16" if self.bf16 else "auto",
            "skip_tokenizer_init": True,
            "generation_config": "vllm",
            "logprobs_mode": "processed_logprobs",
            "enable_lora": True,
            "max_lora_rank": self._model.max_lora_rank,
            # Without this, vLLM ignores `is_3d_lora_weight`.
            "enable_mixed_moe_lora_format": self._model.has_fused_experts,
            # An extensible cache caps torch's allocator for the entire process, also while the engine sleeps.
            "enable_extensible_kv_cache": False,
        }

    def _run_requests(self, requests: Sequence[SamplingRequest]) -> list[list[Choice]]:
        from vllm import SamplingParams

        if not requests:
            return []
        if self._is_sleeping:
            # vLLM maps its memory outside torch's allocator, so it cannot reuse the blocks that torch caches.
            clear_device_cache()
            self._llm.wake_up()
            self._is_sleeping = False
        if self.tensor_parallel_size > 1:
            # Sleeping clears this cache. If only some ranks have slept, their schedules would diverge.
            self._llm.reset_prefix_cache()
        outputs = self._llm.generate(
            [{"prompt_token_ids": list(request.prompt)} for request in requests],
            [SamplingParams(**request.parameters, detokenize=False) for request in requests],
            lora_request=[self._build_lora_request(request.adapter) for request in requests],
            use_tqdm=False,
        )
        return [_parse_output(output) for output in outputs]

    def _build_lora_request(self, directory: Path | None) -> Any:
        from vllm.lora.request import LoRARequest

        if directory is None:
            return None
        adapter_id = self._adapter_ids.setdefault(directory, len(self._adapter_ids) + 1)
        return LoRARequest(directory.name, adapter_id, str(directory), is_3d_lora_weight=self._model.has_fused_experts)


def _parse_output(output: Any) -> list[Choice]:
    prompt, choices = tuple(output.prompt_token_ids), []
    for sample in sorted(output.outputs, key=lambda sample: sample.index):
        log_probs = [entries[token].logprob for token, entries in zip(sample.token_ids, sample.logprobs, strict=True)]
        choices.append(Choice(prompt, Completion(tuple(sample.token_ids), np.array(log_probs, np.float32))))
    return choices
