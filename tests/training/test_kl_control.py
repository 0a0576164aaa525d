"""`target_kl`, against the exact KL of the enumerable model."""

from types import SimpleNamespace

import pytest
import torch

from mchf_llm import InputError, MCHFConfig
from mchf_llm.training.kl_control import KLController
from tests.exact import measure_step_kl, train_on_copies
from tests.judges import five_voters


@pytest.mark.parametrize(("method", "target_kl"), [("mchf", 1.0), ("dpo", 0.2)])
def test_run_ends_within_a_fifth_of_target_kl(enumerable_model, tmp_path, method, target_kl):
    """At the configured beta the policy would not move, and rescaling can at most double its update."""
    options = {"target_kl": target_kl, "beta": 1000, "num_markov_steps": 2, "num_train_epochs": 1}
    rows = train_on_copies(enumerable_model, tmp_path, five_voters, 32, method, **options)
    for step, row in enumerate(rows, start=1):
        assert row["train_kl"] == pytest.approx(measure_step_kl(enumerable_model, tmp_path / "run", step), rel=0.1)
    assert (rows[1]["beta"] < rows[0]["beta"]) == (rows[0]["train_kl"] < target_kl)
    assert measure_step_kl(enumerable_model, tmp_path / "run", 2) == pytest.approx(target_kl, rel=0.2)


def test_rescaling_keeps_the_best_scale_if_the_kl_falls_with_it(monkeypatch):
    weight = torch.ones(())
    policy = SimpleNamespace(get_adapter_weights=lambda: {"lora_B": weight})
    controller = KLController(policy, None, [SimpleNamespace(ids=(1,))], MCHFConfig("run", target_kl=1.0))
    monkeypatch.setattr(controller, "_measure_kl", lambda step: 0.9 / float(weight))
    assert controller.finish_step(3, 0.5) == {"beta": 0.5, "train_kl": 0.9, "adapter_scale": 1.0}
    assert float(weight) == pytest.approx(1)


@pytest.mark.parametrize(
    "options",
    [{"target_kl": 0.0}, {"target_kl": 1.0, "stop_kl": 0.01}, {"max_fit_rounds": 0}, {"fit_validation_fraction": 1.0}],
)
def test_invalid_option_is_rejected_by_name(options):
    with pytest.raises(InputError, match=next(iter(options))):
        MCHFConfig("run", **options)
