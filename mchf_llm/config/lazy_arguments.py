"""`TrainingArguments` whose construction changes no global state."""

from functools import cached_property
from typing import Any

import torch
from accelerate.utils import patch_environment
from transformers import TrainingArguments
from transformers.utils import enable_tf32, is_torch_tf32_available

from mchf_llm.config.launcher import disable_library_fsdp


class LazyTrainingArguments(TrainingArguments):
    """Sets up the devices at the first read of `device`, `n_gpu`, `world_size` or a process index.

    `TrainingArguments` does that at construction, where it resets accelerate's state, joins the process group,
    selects the CUDA device and switches TF32.
    """

    _is_constructing = False
    tf32: bool | None

    def __post_init__(self) -> None:
        if self.tf32 and not is_torch_tf32_available():
            raise ValueError("tf32=True requires an NVIDIA GPU of the Ampere generation or newer; remove the option")
        tf32, self.tf32, self._is_constructing = self.tf32, None, True
        try:
            # The base class would register a DeepSpeed config with transformers.
            with patch_environment(ACCELERATE_USE_DEEPSPEED="false"):
                super().__post_init__()
        finally:
            self.tf32, self._is_constructing = tf32, False

    @cached_property
    def distributed_state(self) -> Any:
        """accelerate's `PartialState`, which the base class assigns while it sets up the devices."""
        disable_library_fsdp()
        if self.tf32 is not None and is_torch_tf32_available():
            enable_tf32(self.tf32)
        try:
            _ = super().device
        except BaseException:
            # The base class leaves None here, which would later read as a single process.
            self.__dict__.pop("distributed_state", None)
            raise
        return self.__dict__["distributed_state"]

    @property
    def device(self) -> torch.device:
        if self._is_constructing:
            return torch.device("cpu")
        _ = self.distributed_state
        return super().device

    @property
    def n_gpu(self) -> int:
        """At most 1: a process uses one GPU, and `transformers.Trainer` would use `DataParallel` with more."""
        _ = self.distributed_state
        return min(super().n_gpu, 1)
