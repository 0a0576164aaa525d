"""Estimate a run's memory use in bytes, from a model on the meta device."""

from transformers import PreTrainedModel

from mchf_llm.api.policy_setup import measure_vllm_bytes
from mchf_llm.modeling import memory
from mchf_llm.modeling.patching import find_transformer_layers
from mchf_llm.preference.config import PreferenceConfig
from mchf_llm.training.config import MCHFConfig

# A float32 weight, its gradient and Adam's two moments.
TRAINABLE_PARAMETER_BYTES = 16
# 4 bits, plus the block's scale amortized over its weights.
QUANTIZED_PARAMETER_BYTES = 0.52
# FSDP2 gathers the layer that it runs, and prefetches the next.
GATHERED_LAYER_COUNT = 2

MemoryBreakdown = list[tuple[str, float]]


def estimate_policy_memory(model: PreTrainedModel, args: MCHFConfig, max_prompt_length: int) -> MemoryBreakdown:
    config, item_size = model.config.get_text_config(), args.dtype.itemsize
    sequence_length = max_prompt_length + args.max_completion_length
    trainable_count, frozen_count = _count_parameters(model)
    embeddings = {layer.weight for layer in (model.get_input_embeddings(), model.get_output_embeddings())}
    decoder_parameter_count = frozen_count - sum(weight.numel() for weight in embeddings)
    quantization_saving = decoder_parameter_count * (item_size - QUANTIZED_PARAMETER_BYTES) if args.load_in_4bit else 0
    unsharded_bytes = frozen_count * item_size - quantization_saving
    sharded_bytes = unsharded_bytes
    if args.sharding == "fsdp":
        gathered_fraction = GATHERED_LAYER_COUNT / max(1, len(find_transformer_layers(model)))
        sharded_bytes -= decoder_parameter_count * item_size * max(0, 1 - 1 / args.world_size - gathered_fraction)
    weight_bytes = sharded_bytes if args.use_vllm else unsharded_bytes
    adapter_bytes = trainable_count * TRAINABLE_PARAMETER_BYTES

    # A colocated engine needs at least its part of the weights, also where the device's size is unknown.
    vllm_bytes = max(measure_vllm_bytes(args), unsharded_bytes / args.vllm_tensor_parallel_size)
    vllm_bytes = vllm_bytes if args.colocates_vllm else 0
    resident_vllm_bytes = 0 if args.vllm_enable_sleep_mode else vllm_bytes

    free_bytes = memory.measure_free_bytes(args.device)
    free_bytes = None if free_bytes is None else int(free_bytes - weight_bytes - resident_vllm_bytes)
    cache_tokens = args.cache_tokens or memory.choose_cache_tokens(config, args.dtype, free_bytes)
    cache_bytes = max(cache_tokens, sequence_length) * memory.estimate_cache_bytes(config, args.dtype)
    sampling_bytes = vllm_bytes if args.use_vllm else cache_bytes

    token_count = args.tokens_per_pass or memory.choose_tokens_per_pass(config, args.dtype, free_bytes)
    token_bytes = memory.estimate_activation_bytes(config, args.dtype, args.activation_checkpointing)
    activation_bytes = max(token_count, sequence_length * 3 // 2) * token_bytes
    training_bytes = sharded_bytes + resident_vllm_bytes + activation_bytes
    return [
        ("frozen weights" if weight_bytes == unsharded_bytes else "frozen weights, sharded", weight_bytes),
        ("adapter and optimizer", adapter_bytes),
        ("colocated vLLM, at least" if args.colocates_vllm else "KV cache, during sampling", sampling_bytes),
        ("activations, during training", activation_bytes),
        ("peak", adapter_bytes + max(weight_bytes + sampling_bytes, training_bytes)),
    ]


def estimate_preference_memory(model: PreTrainedModel, args: PreferenceConfig, mean_length: int) -> MemoryBreakdown:
    trainable_count, frozen_count = _count_parameters(model)
    token_count = args.per_device_train_batch_size * mean_length
    config = model.config.get_text_config()
    activation_bytes = token_count * memory.estimate_activation_bytes(config, args.dtype, args.activation_checkpointing)
    breakdown = [
        ("frozen weights", float(frozen_count * args.dtype.itemsize)),
        ("trainable weights and optimizer", trainable_count * TRAINABLE_PARAMETER_BYTES),
        ("activations of an average batch", activation_bytes),
    ]
    return [*breakdown, ("peak", sum(size for _, size in breakdown))]


def _count_parameters(model: PreTrainedModel) -> tuple[int, int]:
    """Return the numbers of trainable and frozen parameters."""
    trainable_count = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    return trainable_count, sum(weight.numel() for weight in model.parameters()) - trainable_count
