"""Tools and reasoning, under the chat templates that TRL bundles."""

import pytest

from mchf_llm.data.chat import encode_prompts, render_chat
from mchf_llm.data.chat_markers import find_end_of_turn_id
from mchf_llm.data.completions import CompletionEncoder
from mchf_llm.data.reasoning import find_open_tag, remove_reasoning, split_reasoning
from mchf_llm.data.records import StructuredCompletion, attach_tools, restore_structure
from mchf_llm.preference.learned.encoding import TextEncoder
from mchf_llm.runs.pool import Pool, SampledGroup, read_column
from mchf_llm.training.shards import Shards, write_pool
from mchf_llm.utils.input_version import use_input_version
from tests.data.test_chat import build_chat_tokenizer

PARAMETERS = {"type": "object", "properties": {"harbour": {"type": "string", "description": "Its name."}}}
TOOL = {"type": "function", "function": {"name": "get_tide", "description": "Next tide.", "parameters": PARAMETERS}}
TEMPLATE_NAMES = (
    "qwen2_5", "qwen3", "qwen3_5_think", "llama3", "llama3_1", "gemma3", "gemma4", "gptoss", "phi3", "deepseekv3",
    "deepseek_r1_distill", "glm4moe", "mistral", "mistral_nemo",
)  # fmt: skip


def build_call(harbour):
    return {"type": "function", "function": {"name": "get_tide", "arguments": {"harbour": harbour}}}


def build_completion(content="", **fields):
    return StructuredCompletion({"role": "assistant", "content": content, **fields})


TURNS = [
    {"role": "user", "content": "When?"},
    build_completion(tool_calls=[build_call("Eastwick")]).message,
    {"role": "tool", "content": "At 14:05."},
]
PROMPT = attach_tools(TURNS, [TOOL])


def encode_chosen(tokenizer, prompt, chosen, stop_tokens=()):
    """Return the texts of the prompt and of the completion that offline DPO trains on."""
    stop_ids = {tokenizer.eos_token_id, find_end_of_turn_id(tokenizer), *tokenizer.convert_tokens_to_ids(stop_tokens)}
    [prompt_ids] = encode_prompts(tokenizer, [prompt])
    encoded = CompletionEncoder(tokenizer, stop_ids, 999).encode_completions(prompt, prompt_ids, [chosen, "No."])
    return tokenizer.decode(encoded.prompt_ids), tokenizer.decode(encoded.completion_ids[0])


@pytest.mark.parametrize("name", [*TEMPLATE_NAMES, None])
def test_no_template_loses_a_tool_a_call_or_a_result(name):
    chosen = build_completion(tool_calls=[build_call("Northquay"), build_call("Southport")])
    prompt, completion = encode_chosen(build_chat_tokenizer(name), PROMPT, chosen)
    assert [text for text in ("Next tide.", "When?", "Eastwick", "At 14:05.") if text not in prompt] == []
    assert [text for text in ("get_tide", "Northquay", "Southport") if text not in completion] == []


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_think", "llama3_1", "gptoss", "glm4moe"])
def test_template_with_tool_support_renders_its_own_format(name):
    tokenizer = build_chat_tokenizer(name)
    expected = tokenizer.apply_chat_template(TURNS, tools=[TOOL], tokenize=False, add_generation_prompt=True)
    assert render_chat(tokenizer, PROMPT, add_generation_prompt=True) == expected


@pytest.mark.parametrize(("name", "marker"), [("mistral_nemo", "[TOOL_CALLS]"), ("deepseekv3", "tool▁call▁begin")])
def test_template_gets_the_ids_or_the_string_arguments_that_it_requires(name, marker):
    assert marker in render_chat(build_chat_tokenizer(name), PROMPT)


def test_parallel_results_are_matched_to_their_calls_by_id():
    calls = [build_call(harbour) | {"id": harbour} for harbour in ("a", "b")]
    results = [{"role": "tool", "content": harbour, "tool_call_id": harbour} for harbour in ("b", "a")]
    turns = [TURNS[0], build_completion(tool_calls=calls).message, *results]
    assert '{"content": b, "call_id": "call00002"}' in render_chat(build_chat_tokenizer("mistral_nemo"), turns)


@pytest.mark.parametrize(("name", "stop_token"), [("gptoss", "<|call|>"), ("glm4moe", "<|observation|>")])
def test_call_ends_with_the_stop_token_that_precedes_a_result(name, stop_token):
    chosen = build_completion(tool_calls=[build_call("Northquay")])
    _, completion = encode_chosen(build_chat_tokenizer(name), PROMPT, chosen, [stop_token])
    assert completion.endswith(stop_token)
    assert completion.count(stop_token) == 1


def test_version_1_passes_a_tool_turn_to_the_template_unchanged():
    tokenizer, turns = build_chat_tokenizer("phi3"), [TURNS[0], TURNS[2]]
    with use_input_version(1):
        assert render_chat(tokenizer, turns) == tokenizer.apply_chat_template(turns, tokenize=False)


@pytest.mark.parametrize("name", [*TEMPLATE_NAMES, "muse_spark", "inkling", "mistral_medium_3_5"])
def test_reasoning_content_is_trained_on_and_is_separable_from_the_answer(name):
    chosen = build_completion("At 14.", reasoning_content="14")
    prompt, completion = encode_chosen(build_chat_tokenizer(name), "When?", chosen)
    reasoning, answer = split_reasoning(find_open_tag(prompt) + completion)
    assert reasoning == "14"
    assert answer.startswith("At 14.")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>a</think>\n\n    indented", "    indented"),
        ("\n<think>a</think><think>b</think>c", "c"),
        ("<think>unfinished", ""),
        ("Close it with </think>.", "Close it with </think>."),
        ("Open it with <think>.", "Open it with <think>."),
    ],
)
def test_only_leading_blocks_are_reasoning(text, expected):
    assert remove_reasoning(text) == expected


def test_stored_text_regains_its_message_only_if_it_is_well_formed():
    completion = build_completion("Checking.", reasoning_content="Why?", tool_calls=[build_call("a"), build_call("b")])
    assert restore_structure(completion[:]).message == completion.message
    for text in (completion + " Done.", completion[:-3], "<tool_call>\n{oops}\n</tool_call>"):
        assert type(restore_structure(text)) is str


def test_judge_truncates_tool_definitions_that_exceed_its_context():
    tokenizer = build_chat_tokenizer("qwen2_5")
    encoded = TextEncoder(tokenizer, True, 260).encode(PROMPT, "Soon.")
    assert len(encoded.ids) <= 260
    assert "At 14:05." in tokenizer.decode(encoded.ids)


def test_pool_and_shard_keep_every_key_of_a_prompt(tmp_path):
    groups = [SampledGroup(0, prompt, [1], [[2]], ["b"], [True]) for prompt in (PROMPT, TURNS[:1])]
    write_pool(tmp_path, [groups])
    Shards(tmp_path).write_groups(0, groups)
    assert read_column(tmp_path, "prompt") == [PROMPT, TURNS[:1]]
    assert Pool.read(tmp_path)[0].prompt == PROMPT
    assert Shards(tmp_path).read_groups(0)[0].prompt == PROMPT
