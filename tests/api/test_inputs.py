"""Stop tokens, special tokens and held-out prompts, through the trainers."""

import pytest
from transformers import GenerationConfig

from mchf_llm import DataSet, DPOConfig, DPOTrainer, InputError, MCHFTrainer, PreferenceConfig, PreferenceTrainer
from mchf_llm.runs.pool import read_column
from tests.exact import save_adapter
from tests.judges import transitive
from tests.tiny import build_language_model, build_letter_tokenizer

TEMPLATE = "{% for m in messages %}{{ m.content }}{{ '<end>' if m.role == 'assistant' else 'c' }}{% endfor %}"
END_OF_TURN_ID = 4


def save_chat_model(directory, chat_template=TEMPLATE):
    """The EOS token is not the template's end-of-turn token."""
    tokenizer = build_letter_tokenizer("abc", chat_template=chat_template)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<end>", "</think>"]})
    tokenizer.save_pretrained(directory)
    build_language_model(vocabulary=len(tokenizer), initializer_range=0.02).save_pretrained(directory)
    return directory


def build_config(**options):
    return DPOConfig("run", **{"num_markov_steps": 1, "max_completion_length": 6, "disable_tqdm": True} | options)


def test_sampling_stops_at_the_end_of_turn_and_the_judge_receives_special_tokens(tmp_path):
    judged_texts = []

    def record_texts(prompt, completions):
        judged_texts.extend(completions)
        return transitive(prompt, completions)

    trainer = MCHFTrainer(save_chat_model(tmp_path), record_texts, build_config(num_generations=32), ["a"])
    trainer.train()
    [completion_ids] = read_column(trainer.run_directory.get_step_path(1), "completion_ids")
    assert any(ids[-1] == END_OF_TURN_ID for ids in completion_ids)
    assert not any(END_OF_TURN_ID in ids[:-1] for ids in completion_ids)
    assert any("</think>" in text for text in judged_texts)
    assert not any("<end>" in text or "</s>" in text for text in judged_texts)


def test_stop_tokens_of_an_adapters_generation_config_apply(tmp_path):
    adapter = save_adapter(save_chat_model(tmp_path / "model", chat_template=None), tmp_path / "adapter")
    GenerationConfig(eos_token_id=END_OF_TURN_ID).save_pretrained(adapter)
    assert MCHFTrainer(adapter, transitive, build_config(), ["a"]).policy.stop_ids == {0, END_OF_TURN_ID}


def test_offline_dpo_trains_on_the_templates_rendering(tmp_path):
    template = TEMPLATE.replace("{{ m.content }}", "{{ '</think>' if m.role == 'assistant' }}{{ m.content }}")
    pairs = [{"prompt": "a", "chosen": "bb", "rejected": "a<end>"}]
    trainer = DPOTrainer(save_chat_model(tmp_path, template), None, build_config(), pairs)
    trainer.train()
    [completion_ids] = read_column(trainer.run_directory.get_step_path(1), "completion_ids")
    assert trainer.policy.tokenizer.batch_decode(completion_ids) == ["</think>bb<end>", "</think>a<end>"]


def test_trainer_excludes_trained_prompts_from_the_evaluation(enumerable_model, caplog):
    trainer = MCHFTrainer(enumerable_model, transitive, build_config(), ["a", "b"], ["b", "c"])
    assert [prompt.source for prompt in trainer.evaluator.prompts] == ["c"]
    assert "Excluded 1 of 2 records of eval_dataset" in caplog.text


def test_preference_trainer_evaluates_on_held_out_prompts_only(enumerable_model):
    pairs = [{"prompt": "a" * length, "chosen": "b", "rejected": "c"} for length in range(1, 11)]
    args, train_pairs = PreferenceConfig("judge"), DataSet(pairs, "train[:80%]")
    trainer = PreferenceTrainer(enumerable_model, args, train_pairs, DataSet(pairs, "train[50%:]"))
    assert [len(pair.prompt) for pair in trainer.eval_pairs] == [9, 10]
    with pytest.raises(InputError, match="none is held out"):
        PreferenceTrainer(enumerable_model, args, pairs, pairs)
