"""The accelerator, the prepared model and the optimizer, on one process or under DDP."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs, GradientAccumulationPlugin, TorchDynamoPlugin
from torch import Tensor, nn
from transformers import Trainer, get_scheduler

from mchf_llm.config.accelerate_internals import reset_accelerator_state
from mchf_llm.config.base import OptimizationConfig
from mchf_llm.errors import InputError, summarize_error

OPTIMIZER_FILE = "optimizer.pt"
SCHEDULER_FILE = "scheduler.pt"
ParameterGroup = dict[str, Any]


def create_accelerator(args: OptimizationConfig, deepspeed_plugin: Any = None) -> Accelerator:
    transformers.logging.set_verbosity(args.get_process_log_level())
    ddp_options = {
        name: value
        for name in ("find_unused_parameters", "bucket_cap_mb", "broadcast_buffers", "static_graph")
        if (value := getattr(args, f"ddp_{name}")) is not None
    }
    # accelerate would otherwise keep the precision and the DeepSpeed plugin of this process's previous run.
    reset_accelerator_state()
    return Accelerator(
        mixed_precision=args.mixed_precision,
        deepspeed_plugin=deepspeed_plugin,
        kwargs_handlers=[DistributedDataParallelKwargs(**ddp_options)],
        dynamo_plugin=TorchDynamoPlugin(),
        # Losses are already normalized over the entire update, so `backward` must not divide them again.
        gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),
    )


class Engine:
    """Applies gradient updates to `module`. Forward passes go through `model`, its distributed wrapper."""

    def __init__(self, module: nn.Module, parameter_groups: Sequence[ParameterGroup], args: OptimizationConfig) -> None:
        self.module, self.parameter_groups, self.args = module, parameter_groups, args
        self.accelerator = self._create_accelerator()
        self.model = self._prepare_model()
        self.optimizer: Any = None
        self.scheduler: Any = None
        self._has_synchronized = self._is_synchronizing = False

    def _create_accelerator(self) -> Accelerator:
        return create_accelerator(self.args)

    def _prepare_model(self) -> nn.Module:
        return self.accelerator.prepare(self.module)

    def restore_accelerator(self) -> None:
        """Setting up the devices of any other `TrainingArguments` clears the state that all accelerators share."""
        if not hasattr(self.accelerator.state, "distributed_type"):
            self.accelerator = self._create_accelerator()

    def restart_optimizer(self, update_count: int) -> None:
        """Create an optimizer with no state, and a learning rate schedule that spans `update_count` updates."""
        self.module.zero_grad()
        self.optimizer = self._create_optimizer()
        self.scheduler = get_scheduler(
            self.args.lr_scheduler_type,
            self.optimizer,
            num_warmup_steps=self.args.get_warmup_steps(update_count),
            num_training_steps=update_count,
            scheduler_specific_kwargs=self.args.lr_scheduler_kwargs,
        )

    def _create_optimizer(self) -> Any:
        try:
            optimizer_class, options = Trainer.get_optimizer_cls_and_kwargs(self.args)
        except (ImportError, ValueError) as error:
            raise InputError(f"cannot create optim={self.args.optim.value!r}: {summarize_error(error)}") from error
        # The optimizer and the scheduler write their settings into the groups.
        return optimizer_class([dict(group) for group in self.parameter_groups], **options)

    def release_optimizer(self) -> None:
        """Free the optimizer state and the gradients, so that sampling can use their memory."""
        self.optimizer = self.scheduler = None
        self.module.zero_grad()

    @contextmanager
    def run_micro_batch(self, synchronize: bool) -> Iterator[None]:
        """Wrap a forward and a backward pass. Set `synchronize` for the last micro-batch of an update only."""
        self._is_synchronizing = synchronize
        with nullcontext() if synchronize else self.accelerator.no_sync(self.model):
            yield

    def backpropagate_loss(self, loss: Tensor) -> None:
        self._has_synchronized = self._is_synchronizing
        self.accelerator.backward(loss)

    def start_update(self) -> None:
        """Discard all accumulated gradients."""
        self._has_synchronized = False
        self.model.zero_grad()

    @property
    def can_restart_update(self) -> bool:
        """Whether the update has made no collective call yet, so that this process can repeat it alone."""
        return not self.args.sharding and not (self._has_synchronized and self.args.world_size > 1)

    def clip_gradients(self) -> Tensor | float | None:
        """Return the gradient norm before clipping."""
        max_norm = self.args.max_grad_norm if self.args.max_grad_norm > 0 else torch.inf
        return self.accelerator.clip_grad_norm_(self.module.parameters(), max_norm)

    def save_optimizer(self, checkpoint: Path) -> None:
        if self.args.process_index == 0:
            torch.save(self.optimizer.state_dict(), checkpoint / OPTIMIZER_FILE)
            torch.save(self.scheduler.state_dict(), checkpoint / SCHEDULER_FILE)

    def load_optimizer(self, checkpoint: Path) -> None:
        self.optimizer.load_state_dict(torch.load(checkpoint / OPTIMIZER_FILE, map_location="cpu", weights_only=True))
        self.scheduler.load_state_dict(torch.load(checkpoint / SCHEDULER_FILE, weights_only=True))
