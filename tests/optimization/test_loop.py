import math

import pytest
import torch
from transformers import Trainer, TrainingArguments

from mchf_llm.errors import DivergenceError, InputError
from mchf_llm.optimization.checkpointing import list_checkpoints
from tests.optimization.regression import (
    ITEMS,
    ActionCallback,
    RegressionModel,
    build_loop,
    fit_items,
    get_weight,
    raise_interrupt,
)


class EventRecorder:
    """Records every callback event."""

    def __init__(self):
        self.events = []

    def __getattr__(self, event):
        return lambda args, state, control, **_: self.events.append((event, state.global_step, state.epoch))


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_accumulation_steps": 2, "warmup_steps": 2, "weight_decay": 0.1, "logging_first_step": True},
        {"optim": "sgd", "optim_args": "momentum=0.9", "max_grad_norm": 0, "lr_scheduler_type": "cosine"},
        {"optim": "adafactor", "max_steps": 10, "logging_strategy": "epoch", "torch_empty_cache_steps": 5},
    ],
)
def test_weights_history_and_events_match_transformers_trainer(options):
    # Identical items make the shuffle irrelevant.
    items, options = ITEMS[:1] * 10, {"logging_steps": 2, **options}
    loop, actual, expected = build_loop(**options), EventRecorder(), EventRecorder()
    result = fit_items(loop, items=items, callbacks=[actual])
    options |= {"per_device_train_batch_size": 2, "num_train_epochs": 2, "learning_rate": 0.1}
    args = TrainingArguments("expected", use_cpu=True, disable_tqdm=True, save_strategy="no", **options)
    trainer = Trainer(RegressionModel(), args, train_dataset=items, callbacks=[expected])
    output = trainer.train()

    torch.testing.assert_close(get_weight(loop), trainer.model.weight.detach())
    assert result.history == [pytest.approx(row, rel=1e-4) for row in trainer.state.log_history[:-1]]
    assert (result.update_count, result.mean_loss) == pytest.approx(output[:2], rel=1e-4)
    # The loop always logs and saves its last update, before the epoch ends.
    assert [event for event in actual.events if event[0] not in ("on_save", "on_log")] == [
        event for event in expected.events if event[0] != "on_log"
    ]


def test_second_fit_reuses_the_accelerator_and_restarts_the_optimizer():
    loop, fresh_loop = build_loop(), build_loop()
    fit_items(loop, "first")
    accelerator, model = loop.engine.accelerator, loop.engine.model
    get_weight(fresh_loop).copy_(get_weight(loop))
    result = fit_items(loop, "second", update_offset=10)
    assert loop.engine.accelerator is accelerator
    assert loop.engine.model is model
    assert loop.engine.optimizer is None
    assert [row["step"] for row in result.history] == [20]
    assert fit_items(fresh_loop).mean_loss == result.mean_loss
    assert torch.equal(get_weight(fresh_loop), get_weight(loop))


def test_loops_with_different_precisions_can_alternate():
    first, second = build_loop(bf16=True), build_loop(bf16=False)
    fit_items(first, "first")
    fit_items(second, "second")
    _ = build_loop().args.device
    assert fit_items(first, "third").update_count == 10


@pytest.mark.parametrize("interrupted_step", [2, 4, 5])
def test_resumed_fit_equals_uninterrupted_fit(interrupted_step):
    options = {"gradient_accumulation_steps": 2, "save_steps": 1, "warmup_steps": 2}
    uninterrupted, resumed, finished = (build_loop(**options) for _ in range(3))
    expected = fit_items(uninterrupted, "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        fit_items(build_loop(**options), callbacks=[ActionCallback(interrupted_step, raise_interrupt)])
    for loop in (resumed, finished):
        assert fit_items(loop) == expected
        assert torch.equal(get_weight(loop), get_weight(uninterrupted))


@pytest.mark.parametrize(("flag", "update_count"), [("should_training_stop", 2), ("should_epoch_stop", 7)])
def test_callback_can_stop_training_or_an_epoch(flag, update_count):
    result = fit_items(build_loop(), callbacks=[ActionCallback(2, lambda control: setattr(control, flag, True))])
    assert result.update_count == update_count
    assert result.history[-1]["step"] == update_count


def test_non_finite_loss_raises_even_if_gradients_are_finite(tmp_path, monkeypatch):
    loop = build_loop(logging_steps=3)
    accumulate_gradients = loop.objective.accumulate_gradients
    monkeypatch.setattr(loop.objective, "accumulate_gradients", lambda *args: accumulate_gradients(*args) + math.inf)
    with pytest.raises(DivergenceError, match=r"in updates 1 to 3.*learning_rate=0.1"):
        fit_items(loop, tmp_path)


def test_non_finite_weights_are_never_checkpointed(tmp_path):
    loop = build_loop(logging_strategy="no")

    def corrupt_and_save(control):
        get_weight(loop).fill_(math.nan)
        control.should_save = True

    with pytest.raises(DivergenceError):
        fit_items(loop, tmp_path, callbacks=[ActionCallback(1, corrupt_and_save)])
    assert not list_checkpoints(tmp_path)


def test_optimizer_from_a_missing_package_raises_input_error():
    with pytest.raises(InputError, match="cannot create optim='grokadamw'"):
        fit_items(build_loop(optim="grokadamw"))
