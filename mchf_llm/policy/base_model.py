"""Loads the model under an adapter, in the class and with the vocabulary that the adapter was made for."""

import shutil
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, Mxfp4Config, PreTrainedModel
from transformers.utils import IMAGE_PROCESSOR_NAME, PROCESSOR_NAME, VIDEO_PROCESSOR_NAME

from mchf_llm.errors import InputError
from mchf_llm.modeling.architecture import (
    build_meta_model,
    get_auto_class,
    get_module_name,
    get_text_decoder,
    has_text_only_class,
    list_fused_experts,
    list_non_text_modules,
)
from mchf_llm.modeling.loading import (
    MissingWeightsError,
    load_config,
    load_model,
    load_peft_model,
    read_adapter_shapes,
    wrap_load_errors,
)
from mchf_llm.modeling.quantization import build_quantization_options, require_bitsandbytes
from mchf_llm.policy.checkpoint import Checkpoint
from mchf_llm.policy.vocabulary import resize_for_adapter
from mchf_llm.runs.fingerprints import digest_weights


class BaseModelLoader:
    """Loads `checkpoint` in its own class, so that adapters and exports keep the module names of the checkpoint.

    With `is_causal_lm`, or for an adapter that was made on a text-only class, it uses `AutoModelForCausalLM`.
    """

    def __init__(
        self, checkpoint: Checkpoint, dtype: torch.dtype, is_for_training: bool = False, is_causal_lm: bool = False
    ) -> None:
        self.checkpoint, self.dtype = checkpoint, dtype
        self.config = load_config(checkpoint.name, revision=checkpoint.revision)
        self._has_text_only_class = has_text_only_class(self.config)
        self._auto_class = AutoModelForCausalLM if is_causal_lm else get_auto_class(self.config)
        self._is_split = not is_causal_lm and self._has_text_only_adapter()
        # MXFP4 kernels have no backward pass, so adapters are trained and used on the dequantized weights.
        is_mxfp4 = (getattr(self.config, "quantization_config", None) or {}).get("quant_method") == "mxfp4"
        dequantizes = is_mxfp4 and (is_for_training or checkpoint.adapter)
        self._options = {"quantization_config": Mxfp4Config(dequantize=True)} if dequantizes else {}

    def load_model(self) -> PreTrainedModel:
        model = self._load_weights(AutoModelForCausalLM if self._is_split else self._auto_class, self._options)
        _check_base_digest(model, self.checkpoint, self.dtype)
        return model

    def load_quantized_model(self, device: torch.device, is_legacy: bool = False) -> PreTrainedModel:
        """Quantize the decoder's linear layers. A model with fused experts stays on the CPU, for `quantize_experts`.

        `is_legacy` quantizes a vision tower too, and always loads on `device`.
        """
        require_bitsandbytes()
        if is_legacy:
            return self._load_weights(self._auto_class, build_quantization_options(self.dtype, device, []))
        meta_model = self._build_meta_model()
        load_device = torch.device("cpu") if list_fused_experts(meta_model) else device
        options = build_quantization_options(self.dtype, load_device, list_non_text_modules(meta_model))
        return self._load_weights(self._auto_class, options)

    def restore_non_text_modules(self, model: PreTrainedModel) -> PreTrainedModel:
        """Return `model`, whose adapter has been merged, in the checkpoint's own class."""
        if not self._is_split:
            return model
        complete = self._load_weights(self._auto_class, self._options)
        if type(complete) is type(model):
            return model
        if getattr(complete, "is_quantized", False):
            complete = complete.dequantize(self.dtype)
        complete.set_submodule(get_module_name(complete, get_text_decoder(complete)), get_text_decoder(model))
        complete.set_output_embeddings(model.get_output_embeddings())
        complete.config.text_config = model.config
        complete.config.tie_word_embeddings = model.config.tie_word_embeddings
        return complete

    def _load_weights(self, auto_class: Any, options: dict[str, Any]) -> PreTrainedModel:
        try:
            return load_model(
                auto_class, self.checkpoint.name, self.dtype, revision=self.checkpoint.revision, **options
            )
        except MissingWeightsError:
            if auto_class is AutoModelForCausalLM or not self._has_text_only_class:
                raise
        # Some text fine-tunes keep the multimodal config, but not the vision tower's weights.
        return self._load_weights(AutoModelForCausalLM, options)

    def _build_meta_model(self) -> PreTrainedModel:
        with wrap_load_errors("model", self.checkpoint.name):
            return build_meta_model(self.config)

    def _has_text_only_adapter(self) -> bool:
        if not (self._has_text_only_class and (adapter := self.checkpoint.adapter)):
            return False
        meta_model = self._build_meta_model()
        decoder_name = get_module_name(meta_model, get_text_decoder(meta_model))
        # transformers 4 nested these names in another order, which PEFT converts.
        components = set(decoder_name.split(".")) - {"model"}
        return not any(components & set(key.split(".")) for key in read_adapter_shapes(adapter.name, adapter.revision))


def apply_adapter(model: PreTrainedModel, adapter: Checkpoint) -> PeftModel:
    resize_for_adapter(model, adapter)
    return load_peft_model(model, adapter.name, adapter.revision)


def copy_processor_files(source: Checkpoint, model: PreTrainedModel, directory: Path) -> None:
    """A server cannot load a multimodal `model` without the configs of its image and video processors."""
    for filename in (
        (PROCESSOR_NAME, IMAGE_PROCESSOR_NAME, VIDEO_PROCESSOR_NAME) if list_non_text_modules(model) else ()
    ):
        if path := source.find_file(filename):
            shutil.copyfile(path, directory / filename)


def _check_base_digest(model: PreTrainedModel, base: Checkpoint, dtype: torch.dtype) -> None:
    """Raise unless `model` has the weights that the adapter of `base` was trained on."""
    if not (base.adapter and (provenance := base.adapter.provenance) and provenance.base_model_digest):
        return
    if provenance.digest_dtype == "float32" and dtype != torch.float32:
        return
    # A run of an earlier release digested the weights in whichever dtype they had.
    dtypes = (torch.bfloat16, None, torch.float16)
    if not any(digest_weights(model.parameters(), dtype) == provenance.base_model_digest for dtype in dtypes):
        raise InputError(
            f"the weights of {base.name} are not those that {base.adapter.name} was trained on; "
            "set base_model to a copy of the original model"
        )
