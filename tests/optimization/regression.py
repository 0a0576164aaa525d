"""A least-squares objective, small enough to test the optimization loop without a language model."""

from pathlib import Path

import torch
from torch import nn
from transformers import TrainerCallback

from mchf_llm.config.base import OptimizationConfig
from mchf_llm.optimization.loop import OptimizationLoop

INPUTS = torch.randn(10, 3, generator=torch.Generator().manual_seed(0))
ITEMS = [{"inputs": inputs, "labels": inputs.sum()} for inputs in INPUTS]


class RegressionModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([0.5, -1.0, 2.0]))

    def forward(self, inputs, labels):
        return {"loss": (inputs @ self.weight - labels).square().mean()}


class RegressionObjective:
    def __init__(self, args):
        self.module, self.batch_size, self.args = RegressionModel(), args.per_device_train_batch_size, args

    def build_parameter_groups(self):
        return [{"params": [self.module.weight], "weight_decay": self.args.weight_decay}]

    def accumulate_gradients(self, engine, batch, normalizer, synchronize):
        with engine.run_micro_batch(synchronize):
            loss = sum(engine.model(**item)["loss"] for item in batch) / normalizer
            engine.backpropagate_loss(loss)
        return loss.detach()


class ActionCallback(TrainerCallback):
    def __init__(self, global_step, action):
        self.global_step, self.action = global_step, action

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.global_step:
            self.action(control)


def raise_interrupt(control):
    raise KeyboardInterrupt


def build_loop(**options):
    defaults = {"per_device_train_batch_size": 2, "num_train_epochs": 2, "learning_rate": 0.1, "disable_tqdm": True}
    args = OptimizationConfig("run", **defaults | options)
    return OptimizationLoop(RegressionObjective(args), args)


def fit_items(loop, directory="checkpoints", items=ITEMS, **arguments):
    return loop.fit(items, checkpoint_directory=Path(directory), seed=0, description="Fitting", **arguments)


def get_weight(loop):
    return loop.objective.module.weight.detach()
