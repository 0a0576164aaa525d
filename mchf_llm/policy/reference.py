"""The reference model, and the one LoRA adapter that is trained on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import CONFIG_NAME

from mchf_llm.data.template_date import pin_template_date
from mchf_llm.errors import InputError
from mchf_llm.modeling.architecture import get_auto_class, is_experts_module
from mchf_llm.modeling.loading import load_tokenizer, wrap_load_errors
from mchf_llm.modeling.quantization import quantize_experts, save_model, silence_bitsandbytes
from mchf_llm.policy.base_model import BaseModelLoader, apply_adapter, copy_processor_files
from mchf_llm.policy.chat_template import TemplateOptions
from mchf_llm.policy.checkpoint import Checkpoint, resolve_checkpoint
from mchf_llm.policy.lora_targets import restrict_lora_targets
from mchf_llm.policy.merging import list_tied_adapted_layers, merge_adapter
from mchf_llm.policy.stop_tokens import merge_adapter_stop_ids
from mchf_llm.runs.fingerprints import compute_digest, digest_weights
from mchf_llm.utils.atomic_io import write_into_directory

# PEFT saves any other adapter in a subdirectory, and TRL looks this name up.
ADAPTER_NAME = "default"
QUANTIZED_MERGE_MESSAGE = (
    "an adapter would be lost if merged into 4-bit weights; `mchf export` it, and start from that model"
)


class ReferenceModel:
    """A complete model, or a model with an adapter from earlier training, such as SFT.

    Such an adapter is merged, and with `quantize_on` a model is loaded on that device in 4 bits. Either result exists
    nowhere else, so the run stores a copy, which its adapters name as their base model. `previous_record` is that of a
    run that resumes.
    """

    def __init__(
        self,
        source: Checkpoint | str | Path | PreTrainedModel | PeftModel,
        dtype: torch.dtype,
        tokenizer: PreTrainedTokenizerBase | None = None,
        quantize_on: torch.device | None = None,
        is_for_training: bool = False,
        previous_record: dict[str, Any] | None = None,
    ) -> None:
        source = resolve_checkpoint(source) if isinstance(source, str | Path) else source
        self.checkpoint = source if isinstance(source, Checkpoint) else None
        self._copy_directory: Path | None = None
        self._is_merged = False
        self._quantize_on = quantize_on
        recorded_class = (previous_record or {}).get("auto_class")
        # Earlier releases recorded no class. Their runs resume with the modules and the LoRA targets that they had.
        self._is_legacy = bool(previous_record) and not recorded_class
        if quantize_on and not self.checkpoint:
            raise InputError("load_in_4bit needs a model's name; a loaded model is used unchanged")
        self._loader: BaseModelLoader | None = None
        if isinstance(source, Checkpoint):
            is_causal_lm = self._is_legacy or recorded_class == "AutoModelForCausalLM"
            self._loader = BaseModelLoader(source.base or source, dtype, is_for_training, is_causal_lm)
            source = self._load_model(source, self._loader)
        self.model = source
        self.base_name = str(self.model.name_or_path)
        self._revision = (self.checkpoint.base or self.checkpoint).revision if self.checkpoint else None
        self.tokenizer = self.original_tokenizer = tokenizer or self._load_tokenizer()

    def _load_model(self, checkpoint: Checkpoint, loader: BaseModelLoader) -> PreTrainedModel | PeftModel:
        if checkpoint.base and self._quantize_on:
            raise InputError(QUANTIZED_MERGE_MESSAGE)
        if self._quantize_on:
            return loader.load_quantized_model(self._quantize_on, self._is_legacy)
        model = loader.load_model()
        merge_adapter_stop_ids(model.generation_config, checkpoint)
        return apply_adapter(model, checkpoint) if checkpoint.base else model

    @property
    def is_quantized(self) -> bool:
        return bool(getattr(self.model, "is_quantized", False))

    @property
    def digest(self) -> str:
        """A digest of a few values of each weight. Read it before `add_adapter`, as merges round differently."""
        # A model that an earlier trainer received still has that trainer's LoRA layers.
        is_new = not isinstance(self.model, PeftModel) or _is_untrained(self.model)
        digest = digest_weights(w for name, w in self.model.named_parameters() if not (is_new and "lora_" in name))
        # Earlier releases merged such an adapter into both tied layers, and their runs have another reference model.
        return digest if is_new or not list_tied_adapted_layers(self.model) else compute_digest([digest, "untied"])

    def compute_base_digest(self, previous_record: dict[str, Any]) -> str | None:
        """Return a digest of the weights under the trained adapter, which is the same in float32 and in bfloat16.

        Return None for quantized or float16 weights, which a checkpoint does not reproduce.
        """
        if previous_record and self._copy_directory:
            # The stored copy is the result of the first merge, and merges round differently.
            return previous_record.get("base_model_digest")
        if self.is_quantized or self.model.dtype == torch.float16:
            return None
        return digest_weights((w for name, w in self.model.named_parameters() if "lora_" not in name), torch.bfloat16)

    def configure_chat_template(self, options: TemplateOptions, iso_date: str | None) -> None:
        """Only `tokenizer` renders `iso_date`. `original_tokenizer` is the one to save: it prints the current date."""
        self.original_tokenizer = options.configure_tokenizer(self.original_tokenizer)
        self.tokenizer = pin_template_date(self.original_tokenizer, iso_date)

    def _load_tokenizer(self) -> PreTrainedTokenizerBase:
        if self.checkpoint:
            return self.checkpoint.load_tokenizer()
        if not self.base_name:
            raise InputError(
                "the model was not loaded from a directory or the Hub, so pass its tokenizer as processing_class"
            )
        return load_tokenizer(self.base_name)

    def add_adapter(self, config: PeftConfig | None, default_config: PeftConfig, copy_directory: Path) -> PeftModel:
        """Add the adapter to train. If `config` is None, an untrained adapter that the model already has is reused."""
        _check_backward_support(self.model)
        if isinstance(self.model, PeftModel) and (config is not None or not _is_untrained(self.model)):
            if self.is_quantized:
                raise InputError(QUANTIZED_MERGE_MESSAGE)
            self.model, self._is_merged = merge_adapter(self.model), True
            if self._loader:
                self.model = self._loader.restore_non_text_modules(self.model)
        if self._is_merged or self._quantize_on:
            self._copy_directory = copy_directory.resolve()
            self.model.name_or_path = str(self._copy_directory)
        if not isinstance(self.model, PeftModel):
            config = config or default_config
            _check_config(config)
            config = config if self._is_legacy else restrict_lora_targets(config, self.model)
            with wrap_load_errors("adapter config for", self.base_name), silence_bitsandbytes():
                self.model = get_peft_model(self.model, config)
        if self.model.active_adapter != ADAPTER_NAME:
            _rename_adapter(self.model)
        if self.checkpoint or self._copy_directory:
            # PEFT loads the base model at this revision.
            self.model.active_peft_config.revision = None if self._copy_directory else self._revision
        _check_trained_weights(self.model)
        if self._quantize_on and not self._is_legacy:
            _check_experts_are_frozen(self.model)
            quantize_experts(self.model, self._quantize_on)
        return self.model

    @property
    def record(self) -> dict[str, Any]:
        adapter = self.checkpoint if self.checkpoint and self.checkpoint.base else None
        return {
            "base_model": self.base_name,
            "base_model_revision": self._revision,
            "auto_class": None if self._is_legacy else get_auto_class(self.model.config).__name__,
            "starting_adapter": adapter.name if adapter else "unnamed" if self._is_merged else None,
            "starting_adapter_revision": adapter.revision if adapter else None,
            "peft_config": self.model.active_peft_config.to_dict(),
        }

    def save_if_new(self) -> None:
        if self._copy_directory and not (self._copy_directory / CONFIG_NAME).exists():
            with (
                _unwrap_adapted_layers(self.model.get_base_model()) as base,
                write_into_directory(self._copy_directory, CONFIG_NAME) as temporary_directory,
            ):
                save_model(base, temporary_directory)
                if self._loader:
                    copy_processor_files(self._loader.checkpoint, base, temporary_directory)
                self.original_tokenizer.save_pretrained(temporary_directory)


@contextmanager
def _unwrap_adapted_layers(model: PreTrainedModel) -> Iterator[PreTrainedModel]:
    """Temporarily replace each adapted layer with its base layer."""
    # PEFT nests one wrapper for each adapted parameter of fused experts. Replacing the outermost removes them all.
    modules = ((name, layer) for name, layer in model.named_modules() if not name.endswith(".base_layer"))
    adapted = {name: layer for name, layer in modules if isinstance(layer, BaseTunerLayer)}
    try:
        for name, layer in adapted.items():
            model.set_submodule(name, layer.get_base_layer())
        yield model
    finally:
        for name, layer in adapted.items():
            model.set_submodule(name, layer)


def _check_backward_support(model: PreTrainedModel | PeftModel) -> None:
    quantizer = getattr(model, "hf_quantizer", None)
    if getattr(model, "is_quantized", False) and quantizer and not quantizer.is_trainable:
        method = quantizer.quantization_config.quant_method
        raise InputError(
            f"the model is quantized with quant_method={getattr(method, 'value', method)!r}, which has no backward "
            "pass; pass the dequantized or the original model"
        )


def _rename_adapter(model: PeftModel) -> None:
    """Rename the model's only adapter to `ADAPTER_NAME`."""
    name = model.active_adapter
    weights = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    model.add_adapter(ADAPTER_NAME, model.peft_config[name])
    set_peft_model_state_dict(model, weights, ADAPTER_NAME)
    model.set_adapter(ADAPTER_NAME)
    model.delete_adapter(name)


def _is_untrained(model: PeftModel) -> bool:
    """Return whether `model` has only one adapter, a trainable LoRA adapter whose update is still zero."""
    lora_b_weights = [weight for name, weight in model.named_parameters() if "lora_B" in name]
    is_single_lora = len(model.peft_config) == 1 and bool(lora_b_weights)
    return is_single_lora and all(weight.requires_grad and not weight.any() for weight in lora_b_weights)


def _check_config(config: PeftConfig) -> None:
    if not isinstance(config, LoraConfig):
        raise InputError(f"peft_config must be a LoraConfig, not a {type(config).__name__}")
    if config.init_lora_weights not in (True, "gaussian"):
        raise InputError("the adapter must start as a zero update: set init_lora_weights to True or 'gaussian'")


def _check_experts_are_frozen(model: PeftModel) -> None:
    """On a quantized parameter, PEFT does not remove its update after a pass, and so adds it again in each pass."""
    for name, layer in model.named_modules():
        if isinstance(layer, BaseTunerLayer) and is_experts_module(layer.get_base_layer()):
            raise InputError(
                f"with load_in_4bit, the fused experts {name.removeprefix('base_model.model.')} cannot be adapted; "
                "remove lora_target_modules, or list only layers outside the experts"
            )


def _check_trained_weights(model: PeftModel) -> None:
    """With the adapter off the model must be the reference model, and the output layer gets no gradient."""
    head = set(model.get_output_embeddings().parameters())
    for name, weight in model.named_parameters():
        if weight.requires_grad and ("lora_" not in name or weight in head):
            raise InputError(f"only LoRA weights below the output layer can be trained, and not {name}")
