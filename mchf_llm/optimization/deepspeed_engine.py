"""DeepSpeed ZeRO stages 1 and 2, through accelerate."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from mchf_llm.config.base import OptimizationConfig
from mchf_llm.config.launcher import build_deepspeed_plugin
from mchf_llm.errors import InputError
from mchf_llm.optimization.engine import Engine, ParameterGroup, create_accelerator


class DeepSpeedEngine(Engine):
    """DeepSpeed wraps the model and the optimizer together, so each optimizer restart wraps the model again.

    It also clips the gradients and updates the weights inside the update's last backward pass.
    """

    def __init__(
        self, module: nn.Module, parameter_groups: Sequence[ParameterGroup], args: OptimizationConfig, batch_size: int
    ) -> None:
        self.batch_size = batch_size
        super().__init__(module, parameter_groups, args)

    def _create_accelerator(self) -> Accelerator:
        args, plugin = self.args, build_deepspeed_plugin()
        expected_values = {
            "train_micro_batch_size_per_gpu": self.batch_size,
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
            "train_batch_size": self.batch_size * args.gradient_accumulation_steps * args.world_size,
            "gradient_clipping": args.max_grad_norm,
        }
        for name, expected in expected_values.items():
            if (actual := plugin.deepspeed_config.get(name, "auto")) not in ("auto", expected):
                raise InputError(
                    f"the DeepSpeed config has {name}={actual!r}, but the training options imply {expected!r}; "
                    "set it to 'auto'"
                )
        plugin.deepspeed_config.update(expected_values)
        return create_accelerator(args, plugin)

    def _prepare_model(self) -> nn.Module:
        return self.module

    def _create_optimizer(self) -> Any:
        self.model, optimizer = self.accelerator.prepare(self.module, super()._create_optimizer())
        return optimizer

    def release_optimizer(self) -> None:
        # This destroys the DeepSpeed engine, whose hooks would otherwise stay on the weights.
        self.accelerator.free_memory()
        self.model = self.module
        super().release_optimizer()

    @contextmanager
    def run_micro_batch(self, synchronize: bool) -> Iterator[None]:
        self.accelerator.sync_gradients = synchronize
        try:
            yield
        finally:
            self.accelerator.sync_gradients = True

    def backpropagate_loss(self, loss: Tensor) -> None:
        self.accelerator.backward(loss, scale_wrt_gas=False)

    def _get_shard_path(self, checkpoint: Path) -> Path:
        return checkpoint / f"share-{self.args.process_index}.pt"

    def _list_stateful_components(self) -> list[Any]:
        return [self.model.basic_optimizer, self.scheduler]

    def save_optimizer(self, checkpoint: Path) -> None:
        """DeepSpeed's own checkpoints need unrestricted unpickling, so each process saves its shard's torch state."""
        states = [component.state_dict() for component in self._list_stateful_components()]
        torch.save(states, self._get_shard_path(checkpoint))

    def load_optimizer(self, checkpoint: Path) -> None:
        states = torch.load(self._get_shard_path(checkpoint), map_location="cpu", weights_only=True)
        for component, state in zip(self._list_stateful_components(), states, strict=True):
            component.load_state_dict(state)
