import logging

import pytest
from peft.tuners.lora import model as lora_model

from mchf_llm.cli.main import main
from tests.commands import build_preference_command, build_train_command
from tests.exact import save_adapter


@pytest.fixture
def import_notices(monkeypatch):
    """bitsandbytes logs when PEFT first imports it, so log at every check that would import it."""
    notices, logger = [], logging.getLogger("bitsandbytes.backends.cpu.ops")
    monkeypatch.setattr(lora_model, "is_bnb_available", lambda: logger.warning("Failed to load a kernel"))
    monkeypatch.setattr(logger, "handle", notices.append)
    return notices


def test_commands_that_do_not_quantize_show_no_bitsandbytes_notice(enumerable_model, tmp_path, import_notices):
    adapter = save_adapter(enumerable_model, tmp_path / "sft")
    assert import_notices
    import_notices.clear()
    train_command = build_train_command(adapter, "--num_markov_steps=1", prompts=["a"])
    for command in (train_command, build_preference_command("--lora_r=2", "--max_steps=1")):
        assert main([*command, "--dry_run"]) == 0
        assert main(command) == 0
    assert not import_notices
