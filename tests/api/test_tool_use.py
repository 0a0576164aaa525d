"""Tool definitions, calls and results, through the commands and every type of judge."""

import json
from pathlib import Path

import pytest
import torch
from markupsafe import escape
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from mchf_llm import load_preference_model
from mchf_llm.cli.main import main
from mchf_llm.data.chat import encode_prompts
from mchf_llm.data.chat_markers import find_end_of_turn_id
from mchf_llm.data.records import attach_tools
from mchf_llm.policy.chat_template import TemplateOptions
from mchf_llm.policy.decoding import GroupDecoder
from mchf_llm.preference.judges.language_model import LanguageModelJudge, RLHFlowPairModel
from mchf_llm.preference.learned.encoding import TextEncoder
from mchf_llm.preference.truncation import Truncator
from mchf_llm.runs.pool import Pool
from tests.data.test_chat import build_chat_tokenizer
from tests.data.test_chat_tools import PROMPT, TOOL, TURNS, build_call, build_completion
from tests.preference.server import start_judge_server
from tests.tiny import build_language_model, compute_reference_log_probs

CHOSEN, REJECTED = (build_completion(tool_calls=[build_call(harbour)]) for harbour in ("Northquay", "Southport"))
CALL_TEXT = json.dumps(build_call("Eastwick")["function"])


def save_chat_model(directory, template_name):
    tokenizer = build_chat_tokenizer(template_name)
    tokenizer.save_pretrained(directory)
    model = build_language_model(vocabulary=len(tokenizer), eos_token_id=tokenizer.eos_token_id, num_hidden_layers=1)
    model.save_pretrained(directory)
    return str(directory)


def record_judge_inputs(monkeypatch, judge_class=Truncator):
    """Return a list that receives the decoded tokens of each input of a local judge."""
    texts, encode_truncated = [], Truncator.encode_truncated

    def encode_and_record(truncator, *arguments):
        encoded = encode_truncated(truncator, *arguments)
        texts.append(truncator.tokenizer.decode(encoded.ids))
        return encoded

    monkeypatch.setattr(judge_class, "encode_truncated", encode_and_record)
    return texts


def test_calls_are_intact_from_train_preference_through_train_to_export(monkeypatch):
    conversations = [[{"role": "user", "content": f"Day {day}?"}, *TURNS[1:]] for day in range(3)]
    completions = {"chosen": [CHOSEN.message], "rejected": [REJECTED.message]}
    rows = [{"prompt": turns, "tools": [TOOL], **completions} for turns in conversations]
    Path("pairs.json").write_text(json.dumps(rows))
    tokenizer, judge_inputs = build_chat_tokenizer("qwen2_5"), record_judge_inputs(monkeypatch, TextEncoder)
    options = {"tools": [TOOL], "tokenize": False, "add_generation_prompt": True}
    renderings = [tokenizer.apply_chat_template(turns, **options) for turns in conversations]
    assert all(CALL_TEXT in rendering for rendering in renderings)
    flags = [f"--model_name_or_path={save_chat_model('model', 'qwen2_5')}", "--dataset_name=pairs.json"]
    flags += ["--num_train_epochs=1", "--learning_rate=1e-2", "--disable_tqdm"]

    assert main(["train-preference", *flags, "--output_dir=judge", "--max_length=2048", "--warmup_steps=0"]) == 0
    assert set(judge_inputs) == {f"{text}{call}</s>" for text in renderings for call in (CHOSEN, REJECTED)}

    judge_inputs.clear()
    flags += ["--num_markov_steps=1", "--num_generations=2", "--num_eval_generations=1"]
    assert main(["train", *flags, "--output_dir=run", "--preference_model=judge", "--max_completion_length=3"]) == 0
    pool = sorted(Pool.read(Path("run/step-1")).decode_if_small(), key=lambda row: row.prompt[0]["content"])
    assert [row.prompt for row in pool] == [attach_tools(turns, [TOOL]) for turns in conversations]
    assert [tokenizer.decode(row.prompt_ids) for row in pool] == renderings
    assert {text[: len(renderings[0])] for text in judge_inputs} == set(renderings)
    assert escape(CALL_TEXT) in Path("run/report.html").read_text()

    assert main(["export", "run", "--output_dir=exported"]) == 0
    exported_tokenizer = AutoTokenizer.from_pretrained("exported")
    assert [exported_tokenizer.apply_chat_template(turns, **options) for turns in conversations] == renderings
    stored = json.loads(Path("run/step-1/answers.json").read_text())
    [prompt_ids], [completion] = encode_prompts(exported_tokenizer, stored["prompts"][:1]), stored["groups"][0]
    exported, base = (
        compute_reference_log_probs(AutoModelForCausalLM.from_pretrained(name), list(prompt_ids), completion["ids"])
        for name in ("exported", "model")
    )
    assert abs(completion["log_ratio"]) > 1e-2
    assert float((exported - base).sum().detach()) == pytest.approx(completion["log_ratio"], abs=1e-3)


def test_offline_dpo_trains_on_calls_in_the_templates_format():
    row = {"prompt": TURNS[:1], "tools": [TOOL], "chosen": [CHOSEN.message], "rejected": "No."}
    Path("pairs.json").write_text(json.dumps([row]))
    flags = [f"--model_name_or_path={save_chat_model('model', 'llama3_1')}", "--dataset_name=pairs.json"]
    flags += ["--num_markov_steps=1", "--num_eval_generations=1", "--max_completion_length=70", "--disable_tqdm"]
    assert main(["train", "--method=dpo", "--output_dir=run", *flags]) == 0
    stored = Pool.read(Path("run/step-1"))[0]
    expected = '{"name": "get_tide", "parameters": {"harbour": "Northquay"}}<|eot_id|>'
    assert build_chat_tokenizer("llama3_1").decode(stored.completion_ids[0]) == expected
    assert stored.completions == [CHOSEN, "No."]


@pytest.mark.parametrize(
    ("template_name", "judge_class", "call_text"),
    [
        ("llama3_1", None, '"parameters": {"harbour": "Northquay"}'),
        ("gemma3", None, CHOSEN),
        (None, None, CHOSEN),
        ("gemma3", LanguageModelJudge, CHOSEN),
        ("gemma3", RLHFlowPairModel, CHOSEN),
    ],
    ids=["reward with tool support", "reward without it", "reward without a template", "llm", "rlhflow"],
)
def test_local_judge_reads_tools_calls_and_results(monkeypatch, template_name, judge_class, call_text):
    save_chat_model("judge", template_name)
    if judge_class is None:
        model = build_language_model(vocabulary=400, num_labels=1)
        AutoModelForSequenceClassification.from_config(model.config).save_pretrained("judge")
    judge = judge_class("judge", torch.device("cpu"), torch.float32) if judge_class else load_preference_model("judge")
    judge_inputs = record_judge_inputs(monkeypatch)
    # A pool stores only the text of a completion.
    judge.utilities(PROMPT, [CHOSEN[:], "No."])
    assert [text for text in ("Next tide.", "Eastwick", "At 14:05.", call_text) if text not in judge_inputs[0]] == []


def test_server_reads_tools_calls_and_results():
    with start_judge_server() as server:
        load_preference_model(server.url).utilities(PROMPT, [CHOSEN, "No."])
    question = server.requests[0]["messages"][0]["content"]
    assert [text for text in (json.dumps(TOOL), CALL_TEXT, "At 14:05.", CHOSEN) if text not in question] == []


def test_function_receives_the_messages():
    received = []

    def record_messages(prompt, completions):
        received.extend([prompt, completions[0].message])
        return [[0.0]]

    load_preference_model(record_messages).utilities(PROMPT, [f"<think>Which?</think>\n{CHOSEN}"])
    assert received == [PROMPT, CHOSEN.message]


QWEN_CALL = "<tool_call>\n<function=get_tide>\n<parameter=harbour>\nNorthquay\n</parameter>\n</function>\n</tool_call>"
LLAMA_CALL = '{"name": "get_tide", "parameters": {"harbour": "Northquay"}}'


@pytest.mark.parametrize(
    ("template_name", "sampled", "expected"),
    [
        ("llama3_1", LLAMA_CALL, CHOSEN),
        ("llama3_1", LLAMA_CALL[:-3], None),
        ("qwen3_5_think", f"Which?\n</think>\n\n{QWEN_CALL}", f"<think>\nWhich?\n</think>\n\n{CHOSEN}"),
        ("qwen3_5_nothink", QWEN_CALL.replace("</function>", "Stray text.</function>"), None),
    ],
    ids=["json", "malformed json", "xml", "text that the parser drops"],
)
def test_sampled_call_gets_the_datasets_format_only_if_it_is_well_formed(template_name, sampled, expected):
    tokenizer = TemplateOptions(kwargs={"unused": 1}).apply_to(build_chat_tokenizer(template_name))
    stop_id, [prompt_ids] = find_end_of_turn_id(tokenizer), encode_prompts(tokenizer, [PROMPT])
    completion_ids = [*tokenizer.encode(sampled, add_special_tokens=False), stop_id]
    decoded = GroupDecoder(tokenizer, {stop_id}, 256).decode_group(PROMPT, prompt_ids, [completion_ids])
    assert decoded == ([expected or sampled], [True])
