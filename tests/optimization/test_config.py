import os
from dataclasses import fields, replace

import pytest
from accelerate import Accelerator, PartialState
from transformers import HfArgumentParser
from transformers.integrations import deepspeed_config

from mchf_llm import InputError, MCHFConfig, PreferenceConfig
from mchf_llm.config import accelerate_internals, lazy_arguments


@pytest.fixture
def environment(monkeypatch):
    """Restores the variables that device setup writes."""
    for name in ("ACCELERATE_USE_FSDP", "MCHF_USE_FSDP"):
        monkeypatch.setenv(name, "false")
    return monkeypatch


@pytest.mark.parametrize(
    ("variable", "sharding"), [("ACCELERATE_USE_FSDP", "fsdp"), ("ACCELERATE_USE_DEEPSPEED", "deepspeed")]
)
def test_construction_changes_no_global_state(environment, variable, sharding):
    _ = MCHFConfig("run").device
    accelerator, partial_state = Accelerator(), dict(vars(PartialState()))
    # Joining a process group would fail, because no rendezvous is configured.
    for name, value in {variable: "true", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "3"}.items():
        environment.setenv(name, value)
    variables = dict(os.environ)

    args = MCHFConfig("run")
    args.to_record()

    assert args.sharding == sharding
    assert dict(os.environ) == variables
    assert accelerator.state.distributed_type == "NO"
    assert vars(PartialState()) == partial_state
    assert deepspeed_config() is None


def test_tf32_and_fsdp_variables_are_applied_at_first_device_use(environment):
    tf32_calls = []
    environment.setattr(lazy_arguments, "is_torch_tf32_available", lambda: True)
    environment.setattr(lazy_arguments, "enable_tf32", tf32_calls.append)
    environment.setenv("ACCELERATE_USE_FSDP", "true")
    args = MCHFConfig("run", tf32=True)
    record = args.to_record()
    assert not tf32_calls
    assert args.world_size == 1
    assert tf32_calls == [True]
    assert os.environ["ACCELERATE_USE_FSDP"] == "false"
    assert args.to_record() == record


@pytest.mark.parametrize(
    "options",
    [
        {"fp16": True},
        {"eval_on_start": True},
        {"skip_memory_metrics": False},
        {"torch_compile_backend": "inductor"},
        {"activation_checkpointing_kwargs": {"offload": True}},
        {"accelerator_config": {"split_batches": True}},
        {"optim": "galore_adamw"},
        {"max_steps": 0},
    ],
)
def test_option_that_training_would_ignore_is_rejected(options):
    with pytest.raises(InputError, match=f"^{next(iter(options))}"):
        MCHFConfig("run", **options)


def test_harmless_options_from_a_trl_config_are_accepted():
    options = {"dataloader_num_workers": 2, "per_device_eval_batch_size": 4, "eval_steps": 50, "do_eval": True}
    assert options.items() <= MCHFConfig("run", **options).to_record().items()


@pytest.mark.parametrize("config_class", [MCHFConfig, PreferenceConfig])
def test_config_can_be_copied(config_class):
    args = config_class("run", weight_decay=0.1)
    _ = args.device
    for copy in (replace(args), config_class(**args.to_record())):
        assert copy.to_record() == args.to_record()


def test_options_name_their_help_group_without_breaking_hf_argument_parser():
    groups = {spec.name: spec.metadata.get("group") for spec in fields(MCHFConfig)}
    assert (groups["beta"], groups["report_to"]) == ("Kernel", "Logging and Hub")
    [args] = HfArgumentParser(PreferenceConfig).parse_args_into_dataclasses(["--output_dir=run", "--lora_r=2"])
    assert args.lora_r == 2


def test_missing_private_accelerate_api_fails_loudly(monkeypatch):
    monkeypatch.delattr(accelerate_internals.AcceleratorState, "_reset_state")
    with pytest.raises(RuntimeError, match="_reset_state"):
        accelerate_internals.reset_accelerator_state()
