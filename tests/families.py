"""Tiny checkpoints of current model families, each in the class that its publisher saves."""

from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers import AutoConfig

from tests.tiny import LLAMA_LIKE, build_letter_tokenizer

TEXT = LLAMA_LIKE | {"vocab_size": 8, "eos_token_id": 0, "pad_token_id": 0, "bos_token_id": None}
SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
TIED = {"tie_word_embeddings": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SHARED_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_shared_experts": 1}
SHARED_EXPERTS |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LATENT_ATTENTION = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
ROPE_PARAMETERS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
MROPE = {"rope_parameters": ROPE_PARAMETERS}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4,
}  # fmt: skip
# Per-layer embeddings, and two layers that reuse the keys and values of earlier ones.
GEMMA4 = TIED | {
    "num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 4, "layer_types": 2 * SLIDING["layer_types"],
    "global_head_dim": 16, "vocab_size_per_layer_input": 8, "hidden_size_per_layer_input": 4,
    "final_logit_softcapping": 30.0,
}  # fmt: skip
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = {"image_size": 8, "patch_size": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4}
LLAMA4_PROJECTOR = {
    "intermediate_size": 64,
    "vision_output_dim": 16,
    "projector_input_dim": 16,
    "projector_output_dim": 16,
}


class Family(NamedTuple):
    """`has_fast_paths` is whether it uses variable-length attention and static-shape decoding on a GPU."""

    class_name: str
    has_fast_paths: bool
    text_config: dict = {}  # noqa: RUF012
    vision_config: dict | None = None

    @property
    def model_class(self):
        return getattr(transformers, self.class_name)


FAMILIES = {
    "Llama 3": Family("LlamaForCausalLM", True),
    "Qwen3": Family("Qwen3ForCausalLM", True, TIED),
    "Qwen3-MoE": Family("Qwen3MoeForCausalLM", True, EXPERTS),
    "GLM-4.5": Family("Glm4MoeForCausalLM", True, SHARED_EXPERTS),
    "DeepSeek-V3": Family(
        "DeepseekV3ForCausalLM", False, SHARED_EXPERTS | LATENT_ATTENTION | {"num_key_value_heads": 4}
    ),
    "gpt-oss": Family("GptOssForCausalLM", False, LOCAL_EXPERTS | SLIDING),
    "Gemma 3": Family("Gemma3ForConditionalGeneration", True, SLIDING | TIED, VISION | PATCHES),
    "Gemma 4": Family(
        "Gemma4ForConditionalGeneration",
        True,
        GEMMA4,
        VISION | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4},
    ),
    "Mistral 3": Family(
        "Mistral3ForConditionalGeneration", True, {"model_type": "mistral"}, VISION | PATCHES | {"head_dim": 8}
    ),
    "Qwen3-VL": Family("Qwen3VLForConditionalGeneration", True, MROPE, QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "Qwen3.5": Family("Qwen3_5ForConditionalGeneration", False, MROPE | LINEAR_ATTENTION | TIED, QWEN_VISION),
    "Qwen3.5-MoE": Family(
        "Qwen3_5MoeForConditionalGeneration",
        False,
        MROPE | LINEAR_ATTENTION | EXPERTS | {"shared_expert_intermediate_size": 32},
        QWEN_VISION,
    ),
    "Llama 4": Family(
        "Llama4ForConditionalGeneration",
        False,
        LOCAL_EXPERTS | {"intermediate_size_mlp": 64, "attention_chunk_size": 4},
        VISION | PATCHES | LLAMA4_PROJECTOR,
    ),
}


def build_family_model(name):
    family = FAMILIES[name]
    options = TEXT | family.text_config
    if family.vision_config:
        parts = {"text_config": options, "vision_config": dict(family.vision_config)}
        options = parts | {"tie_word_embeddings": options["tie_word_embeddings"]}
    torch.manual_seed(0)
    return family.model_class(AutoConfig.for_model(family.model_class.config_class.model_type, **options)).eval()


def save_family_checkpoint(name, directory="base"):
    """Return the checkpoint's model, as its own class loads it."""
    build_family_model(name).save_pretrained(directory)
    build_letter_tokenizer().save_pretrained(directory)
    if FAMILIES[name].vision_config:
        Path(directory, "preprocessor_config.json").write_text("{}")
    return FAMILIES[name].model_class.from_pretrained(directory)
