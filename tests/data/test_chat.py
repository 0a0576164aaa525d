"""Stop tokens and given completions, under the chat templates that TRL bundles."""

import copy
import re
from functools import cache
from importlib.resources import files

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mchf_llm import InputError
from mchf_llm.data import tokenization
from mchf_llm.data.chat import encode_prompts, render_chat
from mchf_llm.data.chat_markers import find_end_of_turn_id
from mchf_llm.data.completions import CompletionEncoder
from mchf_llm.data.records import append_completion, as_messages
from mchf_llm.utils.input_version import use_input_version

END_OF_TURN_TOKENS = {
    "qwen2_5": "<|im_end|>",
    "qwen3_5_think": "<|im_end|>",
    "qwen3_8": "<|im_end|>",
    "llama3": "<|eot_id|>",
    "gemma3": "<end_of_turn>",
    "gptoss": "<|return|>",
    "phi3": "<|end|>",
    "cohere2": "<|END_OF_TURN_TOKEN|>",
    "deepseek_r1_distill": "<\uff5cend▁of▁sentence\uff5c>",
    "glm4moe": "<|user|>",
    "mistral": "</s>",
}


@cache
def build_chat_tokenizer(template_name):
    """A byte-level tokenizer whose EOS is `</s>`. Its one merge, of two line breaks, can span a prompt's end."""
    template = template_name and (files("trl") / "chat_templates" / f"{template_name}.jinja").read_text()
    vocabulary = {symbol: index for index, symbol in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"])}
    core = Tokenizer(models.BPE(vocabulary, [("Ċ", "Ċ")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(sorted(set(re.findall(r"<[/|\uff5c\w▁]+>", template or ""))))
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", bos_token="<s>", chat_template=template)


def encode_pair(tokenizer, prompt, chosen, max_length=60):
    encoder = CompletionEncoder(tokenizer, {tokenizer.eos_token_id, find_end_of_turn_id(tokenizer)}, max_length)
    return encoder.encode_completions(prompt, encode_prompts(tokenizer, [prompt])[0], [chosen, "6"])


def encode_chosen(tokenizer, prompt, chosen):
    encoded = encode_pair(tokenizer, prompt, chosen)
    return [*encoded.prompt_ids, *encoded.completion_ids[0]]


@pytest.mark.parametrize(("template_name", "stop_token"), END_OF_TURN_TOKENS.items())
def test_completion_is_the_templates_rendering_up_to_its_end_of_turn_token(template_name, stop_token):
    tokenizer = build_chat_tokenizer(template_name)
    assert tokenizer.decode([find_end_of_turn_id(tokenizer)]) == stop_token
    head, _, suffix = render_chat(tokenizer, append_completion("Add 2 and 3.", "five")).rpartition("five")
    expected = f"{head}five{suffix.partition(stop_token)[0]}{stop_token}"
    assert encode_chosen(tokenizer, "Add 2 and 3.", "five") == tokenizer.encode(expected, add_special_tokens=False)


@pytest.mark.parametrize("template_name", END_OF_TURN_TOKENS)
@pytest.mark.parametrize("has_generation_prompt", [True, False])
def test_rendered_text_is_not_rendered_again(template_name, has_generation_prompt):
    tokenizer = build_chat_tokenizer(template_name)
    prompt = render_chat(tokenizer, as_messages("Hi"), add_generation_prompt=has_generation_prompt)
    conversation = render_chat(tokenizer, append_completion("Hi", "five"))
    assert encode_prompts(tokenizer, [prompt]) == encode_prompts(tokenizer, ["Hi"])
    rendered_completion = conversation.removeprefix(prompt) if conversation.startswith(prompt) else "five"
    for completion in ("five", rendered_completion):
        assert encode_chosen(tokenizer, prompt, completion) == encode_chosen(tokenizer, "Hi", "five")


def test_prompt_that_only_mentions_a_marker_is_rendered():
    tokenizer, prompt = build_chat_tokenizer("qwen2_5"), "What is <|im_end|>"
    assert encode_prompts(tokenizer, [prompt]) == encode_prompts(tokenizer, [as_messages(prompt)])


@pytest.mark.parametrize(
    ("template_name", "chosen", "ending"),
    [
        ("qwen3_5_think", "<think>\n2+3\n</think>\n\n5", "assistant\n<think>\n2+3\n</think>\n\n5<|im_end|>"),
        ("qwen3_8", "<think>\n2+3\n</think>\n\n5", "assistant\n<think>\n2+3\n</think>\n\n5<|im_end|>"),
        ("gptoss", "<|channel|>analysis<|message|>5", "<|start|>assistant<|channel|>analysis<|message|>5<|return|>"),
        ("mistral_nemo", "5", "[INST]Be brief.\n\nAdd.[/INST]5</s>"),
        (None, "5", "System: Be brief.\n\nUser: Add.\n\nAssistant: 5</s>"),
    ],
)
def test_reasoning_system_message_and_separator_occur_once(template_name, chosen, ending):
    tokenizer, prompt = build_chat_tokenizer(template_name), [{"role": "system", "content": "Be brief."}]
    assert tokenizer.decode(encode_chosen(tokenizer, prompt + as_messages("Add."), chosen)).endswith(ending)


def test_template_that_reads_only_content_parts_renders_the_texts():
    tokenizer = build_chat_tokenizer("idefics3")
    assert "Add." not in tokenizer.apply_chat_template(as_messages("Add."), tokenize=False)
    assert tokenizer.decode(encode_prompts(tokenizer, ["Add."])[0]).endswith("User: Add.<end_of_utterance>\nAssistant:")
    assert tokenizer.decode(encode_chosen(tokenizer, "Add.", "5")).endswith("\nAssistant: 5<end_of_utterance>")


def test_template_that_omits_all_content_is_rejected():
    tokenizer = copy.copy(build_chat_tokenizer(None))
    tokenizer.chat_template = "{% for message in messages %}{{ message.role }}: {{ message.value }}{% endfor %}"
    with pytest.raises(InputError, match="omits the user's message; set chat_template_path"):
        encode_prompts(tokenizer, ["Add."])


def test_long_completion_is_truncated_in_bounded_calls(monkeypatch):
    tokenizer, call_sizes = build_chat_tokenizer("qwen2_5"), []
    original_call = type(tokenizer).__call__

    def record_call(self, texts, **options):
        call_sizes.append(len("".join(texts)))
        return original_call(self, texts, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", record_call)
    encoded = encode_pair(tokenizer, "Hi", "ab" * 5_000_000, max_length=4)
    assert tokenizer.batch_decode(list(map(list, encoded.completion_ids))) == ["abab", "6<|im_end|>"]
    assert encoded.finished == [False, True]
    assert max(call_sizes) <= tokenization.MAX_BATCH_CHARACTERS


def test_input_version_1_appends_the_bare_completion():
    tokenizer = build_chat_tokenizer("gptoss")
    with use_input_version(1):
        assert tokenizer.decode(encode_chosen(tokenizer, "Hi", "5")).endswith("<|start|>assistant5<|return|>")
