"""Loading models and tokenizers. Remote code is never run, and no weight is left randomly initialized."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError, HFValidationError
from peft import PeftModel
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors import SafetensorError, safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import CONFIG_NAME, cached_file

from mchf_llm.errors import InputError, summarize_error
from mchf_llm.modeling.quantization import silence_bitsandbytes
from mchf_llm.modeling.transformers_internals import find_optional_file


class MissingWeightsError(InputError):
    """A checkpoint lacks weights of the class that loads it."""


@contextmanager
def wrap_load_errors(description: str, name: str | Path) -> Iterator[None]:
    """Report a failure to load `name` in one line."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"cannot load the {description} {name}: {_describe_load_error(error)}") from error


def _describe_load_error(error: Exception) -> str:
    if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
        return "it is gated; accept its terms on the Hub, and run `hf auth login` or set HF_TOKEN"
    if isinstance(error, HFValidationError) or isinstance(error.__cause__, HFValidationError):
        return "there is no such directory, and it is not a Hub id"
    if "trust_remote_code" in str(error):
        return "it needs code of its own, which is never run; in Python you can load it yourself and pass the model"
    return summarize_error(error)


def load_config(name: str | Path, description: str = "model", revision: str | None = None) -> PreTrainedConfig:
    with wrap_load_errors(description, name):
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)


def load_tokenizer(name: str | Path, revision: str | None = None) -> PreTrainedTokenizerBase:
    with wrap_load_errors("tokenizer of", name):
        return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)


def load_model(
    auto_class: Any, name: str | Path, dtype: torch.dtype, unused: str | None = None, **options: Any
) -> PreTrainedModel:
    """Every weight must be in the checkpoint, except those of the submodule named `unused`."""
    with wrap_load_errors("model", name):
        model, report = auto_class.from_pretrained(
            name, dtype=dtype, output_loading_info=True, trust_remote_code=False, **options
        )
    if missing := sorted(key for key in report["missing_keys"] if key.split(".")[0] != unused):
        raise MissingWeightsError(
            f"{name} lacks {len(missing)} of the weights of a {type(model).__name__}, such as {missing[0]}"
        )
    for layer in model.modules():
        # On a CPU, bitsandbytes would repack a layer in its first pass, into a form that has no backward pass.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return model


def require_adapter_file(name: str | Path, revision: str | None = None) -> str:
    """Return the local path of the adapter's weights."""
    if not (file := find_optional_file(name, SAFETENSORS_WEIGHTS_NAME, revision)):
        raise InputError(f"the adapter {name} has no {SAFETENSORS_WEIGHTS_NAME}; weights are never unpickled")
    return file


def read_adapter_shapes(name: str | Path, revision: str | None = None) -> dict[str, list[int]]:
    """Return the shape of each weight that the adapter has saved, without loading the weights."""
    with wrap_load_errors("adapter", name), safe_open(require_adapter_file(name, revision), "pt") as weights:
        return {key: weights.get_slice(key).get_shape() for key in weights.keys()}  # noqa: SIM118


def load_peft_model(model: PreTrainedModel, name: str | Path, revision: str | None = None) -> PeftModel:
    """PEFT only warns of weights that the file lacks, and drops those that the model lacks."""
    options: dict[str, Any] = {"revision": revision, "torch_device": "cpu", "strict_adapter_check": "ignore"}
    message = f"the adapter {name} is for another base than {model.name_or_path}"
    with wrap_load_errors("adapter", name), silence_bitsandbytes():
        require_adapter_file(name, revision)
        try:
            adapted = PeftModel.from_pretrained(model, str(name), **options)
            # Only this call reports keys, after converting those of transformers 4. The strict check is no substitute:
            # it rejects the duplicate keys that PEFT itself saves for resized embeddings.
            report = adapted.load_adapter(str(name), adapted.active_adapter, **options)
        except (RuntimeError, ValueError, KeyError) as error:
            raise InputError(f"{message}: {' '.join(str(error).split())[:300]}") from error
    if mismatched := sorted(key for key in (*report.missing_keys, *report.unexpected_keys) if "lora_" in key):
        raise InputError(f"{message}: only one has {mismatched[0]}")
    return adapted


def is_decoder(config: PreTrainedConfig) -> bool:
    return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and type(config) not in MODEL_FOR_MASKED_LM_MAPPING


def get_revision(name: str, file: str = CONFIG_NAME, revision: str | None = None) -> str | None:
    """Return the commit of a Hub model, or None for a directory."""
    return None if Path(name).is_dir() else Path(cached_file(name, file, revision=revision)).parent.name


def fingerprint_model(name: str, file: str = CONFIG_NAME) -> list[Any]:
    """Return a value that changes with the model: its Hub revision, or its files' sizes and modification times."""
    if not Path(name).is_dir():
        return [name, get_revision(name, file)]
    files = sorted(path for path in Path(name).resolve().iterdir() if path.is_file())
    return [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
