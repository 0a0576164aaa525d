"""accelerate's real DeepSpeed integration, on a single-process stand-in for the `deepspeed` package."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import accelerate.accelerator
import accelerate.utils.deepspeed
import pytest
import torch
from torch import nn

from mchf_llm import InputError
from tests.optimization.regression import ActionCallback, build_loop, fit_items, get_weight, raise_interrupt


class FakeDeepSpeedEngine(nn.Module):
    def __init__(self, model, config, optimizer):
        super().__init__()
        self.module, self.config, self.basic_optimizer, self.is_destroyed = model, config, optimizer, False

    def forward(self, **inputs):
        return self.module(**inputs)

    def set_gradient_accumulation_boundary(self, is_boundary):
        self.is_boundary = is_boundary

    def backward(self, loss, scale_wrt_gas=True):
        (loss / self.config["gradient_accumulation_steps"] if scale_wrt_gas else loss).backward()

    def step(self):
        self.gradient_norm = nn.utils.clip_grad_norm_(self.parameters(), self.config["gradient_clipping"])
        self.basic_optimizer.step()
        self.basic_optimizer.zero_grad()

    def get_global_grad_norm(self):
        return self.gradient_norm

    def destroy(self):
        self.is_destroyed = True


@pytest.fixture
def deepspeed_engines(monkeypatch):
    """The engines that `deepspeed.initialize` has created."""
    engines = []

    def initialize(model, config_params, optimizer):
        engines.append(FakeDeepSpeedEngine(model, config_params, optimizer))
        return engines[-1], optimizer, None, None

    runtime = SimpleNamespace(lr_schedules=SimpleNamespace(VALID_LR_SCHEDULES=[]))
    monkeypatch.setitem(sys.modules, "deepspeed", SimpleNamespace(initialize=initialize, runtime=runtime))
    monkeypatch.setattr(accelerate.accelerator, "is_deepspeed_available", lambda: True)
    monkeypatch.setattr(accelerate.accelerator, "compare_versions", lambda name, operator, version: operator != "<")
    monkeypatch.setattr(accelerate.DeepSpeedPlugin, "set_deepspeed_weakref", lambda self: None)
    # accelerate imports these only if DeepSpeed is installed.
    for name in ("DummyOptim", "DummyScheduler", "DeepSpeedEngineWrapper", "DeepSpeedOptimizerWrapper"):
        monkeypatch.setattr(accelerate.accelerator, name, getattr(accelerate.utils.deepspeed, name), raising=False)
    yield engines
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_deepspeed_matches_the_default_engine_across_fits_and_a_resume(deepspeed_engines, monkeypatch):
    options = {"gradient_accumulation_steps": 2, "max_grad_norm": 0.5, "save_steps": 1}
    default_loop = build_loop(**options)
    expected = [fit_items(default_loop, directory) for directory in ("default-1", "default-2")]

    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(KeyboardInterrupt):
        fit_items(build_loop(**options), "first", callbacks=[ActionCallback(3, raise_interrupt)])
    loop = build_loop(**options, bf16=True)
    assert [fit_items(loop, directory) for directory in ("first", "second")] == expected
    assert torch.equal(get_weight(loop), get_weight(default_loop))
    assert [engine.is_destroyed for engine in deepspeed_engines] == [True] * 3
    config = deepspeed_engines[-1].config
    assert (config["train_batch_size"], config["bf16"]) == (4, {"enabled": False})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"zero_optimization": {"stage": 3}}, "ZeRO stage 3"),
        ({"optimizer": {"type": "AdamW"}}, "set optim instead"),
        ({"gradient_clipping": 5.0}, "gradient_clipping=5.0"),
    ],
)
def test_conflicting_deepspeed_config_is_rejected(monkeypatch, config, message):
    Path("deepspeed.json").write_text(json.dumps({"zero_optimization": {"stage": 2}} | config))
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_CONFIG_FILE", "deepspeed.json")
    with pytest.raises(InputError, match=message):
        fit_items(build_loop())
