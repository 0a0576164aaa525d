"""The trained adapter on disk. The frozen weights are never accessed, as they may be sharded."""

from pathlib import Path

from peft import PeftModel, get_peft_model_state_dict
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file
from torch import Tensor
from transformers import GenerationConfig

from mchf_llm.errors import InputError
from mchf_llm.modeling.loading import wrap_load_errors
from mchf_llm.modeling.patching import override_attributes


def _get_lora_parameters(model: PeftModel) -> dict[str, Tensor]:
    return {name: weight.detach() for name, weight in model.named_parameters() if "lora_" in name}


def get_adapter_weights(model: PeftModel) -> dict[str, Tensor]:
    """Return views of the adapter's weights, keyed by their names in a saved adapter."""
    return dict(
        get_peft_model_state_dict(model, _get_lora_parameters(model), model.active_adapter, save_embedding_layers=False)
    )


def save_adapter(model: PeftModel, generation_config: GenerationConfig, directory: Path) -> None:
    """`directory` should be temporary, as from `write_into_directory`: the files are not written atomically."""
    # safetensors rejects weights that share a buffer, as they do under DeepSpeed.
    copies = {name: weight.to("cpu", copy=True) for name, weight in _get_lora_parameters(model).items()}
    # PEFT's model card is an empty template, and compiling it takes two thirds of a small adapter's save time.
    with override_attributes(model, create_or_update_model_card=lambda output_dir: None):
        model.save_pretrained(str(directory), save_embedding_layers=False, state_dict=copies)
    # Another PEFT version may still write it.
    (directory / "README.md").unlink(missing_ok=True)
    generation_config.save_pretrained(directory)


def load_adapter(model: PeftModel, directory: Path) -> None:
    with wrap_load_errors("adapter", directory):
        saved, weights = load_file(directory / SAFETENSORS_WEIGHTS_NAME), get_adapter_weights(model)
    if {name: weight.shape for name, weight in saved.items()} != {name: w.shape for name, w in weights.items()}:
        raise InputError(f"{directory} holds an adapter of another shape than this run's")
    for name, weight in weights.items():
        weight.copy_(saved[name])
