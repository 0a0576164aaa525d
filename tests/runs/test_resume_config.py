"""Resuming across releases that add, rename or remove a config field, or change a default."""

import json
import shutil
from dataclasses import fields, make_dataclass
from pathlib import Path

import pytest

from mchf_llm import InputError, MCHFConfig, PreferenceConfig, TrainConfig
from mchf_llm.comparison.directory import ComparisonDirectory, ComparisonResumeValidator, build_comparison_config
from mchf_llm.runs.config_history import (
    IMPLIED_VALUES,
    INITIAL_PREFERENCE_DEFAULTS,
    INITIAL_TRAINING_DEFAULTS,
    RENAMED_FIELDS,
    UNCHECKED,
)
from mchf_llm.runs.resume import ResumeValidator
from mchf_llm.runs.resume_config import TRANSFORMERS_FIELDS, UNCHECKED_FIELD_PATTERN, build_resume_config

RECORD_PATH = Path("run/run.json")
# Listed by name, so that a new field cannot escape the check by matching a prefix such as `log_`.
FIELDS_WITHOUT_EFFECT_ON_RESULTS = {
    "allow_changes", "cache_tokens", "checkpoint_seconds", "compile_layers", "hub_include_pools", "offload_judge",
    "run_group", "tokens_per_pass", "vllm_enable_sleep_mode", "vllm_gpu_memory_utilization", "vllm_max_model_length",
    "vllm_mode", "vllm_model_impl", "vllm_server_base_url", "vllm_tensor_parallel_size",
    "model_revision", "base_model", "template_date", "chat_template_path",
}  # fmt: skip


@pytest.mark.parametrize(
    ("config_class", "initial_defaults"),
    [(TrainConfig, INITIAL_TRAINING_DEFAULTS), (PreferenceConfig, INITIAL_PREFERENCE_DEFAULTS)],
)
def test_config_history_accounts_for_every_field(config_class, initial_defaults):
    current = {spec.name for spec in fields(config_class)}
    initial = {RENAMED_FIELDS.get(name, name) for name in initial_defaults}
    unchecked = {name for name in current - TRANSFORMERS_FIELDS if UNCHECKED_FIELD_PATTERN.fullmatch(name)}
    assert unchecked <= FIELDS_WITHOUT_EFFECT_ON_RESULTS, "confirm that the new field cannot affect a result"
    added = current - TRANSFORMERS_FIELDS - unchecked - initial
    assert added <= IMPLIED_VALUES.keys(), "add the value of older runs to IMPLIED_VALUES, or update RENAMED_FIELDS"
    removed = initial - current
    assert removed <= IMPLIED_VALUES.keys(), "add the value now in effect to IMPLIED_VALUES, or update RENAMED_FIELDS"


def build_later_config(base=TrainConfig, **defaults):
    """Return the config class of a release that adds the fields in `defaults`, or changes their defaults."""
    return make_dataclass("LaterConfig", [(name, object, value) for name, value in defaults.items()], bases=(base,))


def start_run(config_class=TrainConfig, digests=None, **options):
    """Validate and write the record as a trainer does, and return the config that it would train with."""
    validator = ResumeValidator(RECORD_PATH, config_class("run", **options), has_progress=lambda: True)
    args = validator.restore_stored_defaults()
    config = build_resume_config(args.to_record(), ("num_markov_steps", "stop_kl")) | (digests or {})
    validator.validate_resume_config(config)
    with validator.acquire_directory(config, {"settings": args.to_record()}):
        return args


def edit_stored_config(edit):
    record = json.loads(RECORD_PATH.read_text())
    for key in ("plan", "defaults"):
        edit(record[key])
    RECORD_PATH.write_text(json.dumps(record))


def test_added_field_without_history_is_rejected():
    start_run()
    with pytest.raises(InputError, match="does not record later_option"):
        start_run(build_later_config(later_option=None))


def test_added_field_takes_the_value_of_older_runs(monkeypatch):
    start_run()
    monkeypatch.setitem(IMPLIED_VALUES, "estimator", "single")
    config_class = build_later_config(estimator="mixture")
    with pytest.raises(InputError, match="whose estimator is 'single', not 'other'"):
        start_run(config_class, estimator="other")
    assert [start_run(config_class).estimator for _ in range(2)] == ["single", "single"]


def test_added_digest_is_checked_once_it_is_stored(monkeypatch):
    start_run()
    with pytest.raises(InputError, match="does not record template"):
        start_run(digests={"template": "a" * 16})
    monkeypatch.setitem(IMPLIED_VALUES, "template", UNCHECKED)
    start_run(digests={"template": "a" * 16})
    with pytest.raises(InputError, match="with another template"):
        start_run(digests={"template": "b" * 16})


def test_renamed_field_is_compared_under_its_new_name(monkeypatch):
    start_run(beta=2.0)
    edit_stored_config(lambda values: values.update(old_beta=values.pop("beta")))
    with pytest.raises(InputError, match="does not record beta"):
        start_run(beta=2.0)
    monkeypatch.setitem(RENAMED_FIELDS, "old_beta", "beta")
    with pytest.raises(InputError, match=r"whose beta is 2\.0, not 3\.0"):
        start_run(beta=3.0)
    start_run(beta=2.0)


def test_removed_field_is_rejected_if_the_run_set_it():
    start_run(build_later_config(removed=1), removed=2)
    with pytest.raises(InputError, match="whose removed is 2, which TrainConfig cannot set"):
        start_run()


def test_field_of_another_config_class_has_its_implied_value():
    start_run(MCHFConfig)
    with pytest.raises(InputError, match="whose dpo_labels is 'soft', not 'hard'"):
        start_run(dpo_labels="hard")
    start_run()
    start_run(MCHFConfig)


def test_field_added_by_transformers_must_have_its_default():
    start_run()
    edit_stored_config(lambda values: [values.pop(name) for name in ("adam_beta1", "accelerator_config")])
    with pytest.raises(InputError, match=r"whose adam_beta1 is 0\.9, not 0\.5"):
        start_run(adam_beta1=0.5)
    start_run()


def test_changed_default_is_restored_on_every_resume(caplog):
    original = start_run()
    config_class = build_later_config(beta=0.125, learning_rate=0.25)
    for _ in range(2):
        caplog.clear()
        args = start_run(config_class)
        assert (args.beta, args.learning_rate) == (original.beta, original.learning_rate)
        assert f"Resuming with beta={original.beta}" in caplog.text
    assert json.loads(RECORD_PATH.read_text())["changed_from"] == []


def test_restoring_defaults_does_not_modify_the_given_config():
    start_run()
    args = build_later_config(beta=0.125)("run")
    assert ResumeValidator(RECORD_PATH, args, lambda: True).restore_stored_defaults().beta == TrainConfig.beta
    assert args.beta == 0.125


def test_explicit_value_is_not_restored():
    start_run(beta=2.0)
    with pytest.raises(InputError, match=r"whose beta is 2\.0, not 0\.125"):
        start_run(build_later_config(beta=0.125))


def test_allow_changes_selects_the_new_default():
    start_run()
    config_class = build_later_config(learning_rate=0.25)
    assert start_run(config_class, allow_changes=["learning_rate"]).learning_rate == 0.25
    assert start_run(config_class).learning_rate == 0.25


@pytest.mark.parametrize(
    ("stored_path", "base", "name", "expected"),
    [
        ("interrupted/run.json", TrainConfig, "proposal", "policy"),
        ("interrupted/run.json", TrainConfig, "warmup_steps", 0),
        ("interrupted-preference/training.json", PreferenceConfig, "warmup_steps", 0.1),
    ],
)
def test_record_without_defaults_uses_those_of_the_first_release(stored_path, base, name, expected):
    path = Path(shutil.copy(Path(__file__).parents[1] / "stored/format-1" / stored_path, "."))
    args = build_later_config(base, **{name: 7})(".")
    assert getattr(ResumeValidator(path, args, lambda: True).restore_stored_defaults(), name) == expected


def start_comparison(config_class=TrainConfig, method_options=None):
    directory = ComparisonDirectory("comparison")
    validator = ComparisonResumeValidator(directory, config_class("comparison"))
    args = validator.restore_stored_defaults()
    config = build_comparison_config(args.to_record(), method_options or {"mchf": {}})
    with validator.acquire_directory(config, {}):
        directory.get_run("mchf", args.beta, args.learning_rate, seed=1).write_metrics([{}])
    return args


@pytest.mark.parametrize("has_stored_defaults", [True, False])
def test_comparison_restores_changed_defaults(has_stored_defaults):
    stored = {name: INITIAL_TRAINING_DEFAULTS[name] for name in ("loss", "learning_rate", "num_markov_steps")}
    start_comparison(build_later_config(**stored))
    if not has_stored_defaults:
        record = json.loads(Path("comparison/plan.json").read_text())
        del record["defaults"]
        Path("comparison/plan.json").write_text(json.dumps(record))
    for _ in range(2):
        args = start_comparison(build_later_config(loss="resample", learning_rate=0.25, num_markov_steps=9))
        assert {name: getattr(args, name) for name in stored} == stored


def test_comparison_rejects_an_added_field_without_history():
    start_comparison()
    with pytest.raises(InputError, match="holds a comparison that does not record later_option"):
        start_comparison(build_later_config(later_option=None))


def test_comparison_checks_the_options_of_methods_that_have_runs():
    start_comparison(method_options={"mchf": {}, "dpo": {}})
    start_comparison(method_options={"dpo": {"dpo_labels": "hard"}, "rloo": {}})
    with pytest.raises(InputError, match="whose method_settings for mchf is"):
        start_comparison(method_options={"mchf": {"loss": "resample"}})
