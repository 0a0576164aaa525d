"""Places a trainer's model on its devices, and connects it to vLLM."""

import logging
from functools import partial

import torch

from mchf_llm.generation.vllm import VLLMBackend
from mchf_llm.generation.vllm_colocate import ColocatedEngine
from mchf_llm.generation.vllm_engine import ServedModel, VLLMEngine
from mchf_llm.generation.vllm_server import VLLMServer
from mchf_llm.modeling.architecture import get_text_decoder
from mchf_llm.modeling.memory import choose_tokens_per_pass, measure_free_bytes
from mchf_llm.optimization.sharding import apply_fsdp
from mchf_llm.policy.policy import Policy
from mchf_llm.policy.reference import ReferenceModel
from mchf_llm.runs.directory import TEMPORARY_DIRECTORY, RunDirectory
from mchf_llm.training.config import MCHFConfig

logger = logging.getLogger(__name__)


def create_vllm_engine(args: MCHFConfig) -> VLLMEngine | None:
    """Raise if vLLM is unreachable or not installed. No weights are loaded yet."""
    if not args.use_vllm:
        return None
    if args.vllm_mode == "server":
        return VLLMServer(args.vllm_server_base_url)
    return ColocatedEngine(
        args,
        bf16=bool(args.bf16),
        gpu_memory_utilization=args.vllm_gpu_memory_utilization,
        tensor_parallel_size=args.vllm_tensor_parallel_size,
        enable_sleep_mode=args.vllm_enable_sleep_mode,
        max_model_length=args.vllm_max_model_length,
        model_impl=args.vllm_model_impl,
    )


def measure_vllm_bytes(args: MCHFConfig) -> int:
    """Return the accelerator memory that colocated vLLM takes while it is awake."""
    if not args.colocates_vllm or args.device.type == "cpu":
        return 0
    return int(args.vllm_gpu_memory_utilization * torch.accelerator.get_memory_info(args.device)[1])


def create_policy(reference: ReferenceModel, engine: VLLMEngine | None, args: MCHFConfig) -> Policy:
    """`reference` must have its adapter. Under FSDP2 with vLLM, its frozen layers are sharded from here on."""
    model = reference.model
    if engine is None:
        return Policy.from_config(model.to(args.device), reference.tokenizer, args, args.tokens_per_pass)
    is_sharded = args.sharding == "fsdp"
    if is_sharded and reference.record["starting_adapter"]:
        logger.warning(
            "The run must save its merged reference model, so FSDP2 shards it only during distillation. "
            "To shard it throughout, `mchf export` the adapter and start from that model."
        )
        is_sharded = False
    if is_sharded:
        # The weights still map the checkpoint's files. FSDP2 reads one layer at a time, and keeps this rank's shard.
        apply_fsdp(get_text_decoder(model.get_base_model()), args.device)
    model.to(args.device)
    free_bytes = measure_free_bytes(args.device)
    if free_bytes is not None and not args.vllm_enable_sleep_mode:
        free_bytes -= measure_vllm_bytes(args)
    tokens_per_pass = args.tokens_per_pass or choose_tokens_per_pass(
        model.config.get_text_config(), args.dtype, free_bytes
    )
    create_backend = partial(
        VLLMBackend, engine, ServedModel.from_model(model), RunDirectory(args.output_dir).path / TEMPORARY_DIRECTORY
    )
    policy = Policy.from_config(model, reference.tokenizer, args, tokens_per_pass, create_backend)
    if is_sharded:
        policy.scorer.synchronize_passes(policy.lockstep)
    if is_sharded or (args.colocates_vllm and args.vllm_tensor_parallel_size > 1):
        # With a lower priority than scoring, all ranks sample at the same time, and none waits for another's samples.
        policy.lockstep.register_operation(VLLMBackend.OPERATION, partial(engine.sample_choices, []))
    return policy
