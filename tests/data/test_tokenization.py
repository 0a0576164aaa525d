import pytest

from mchf_llm.data import tokenization
from mchf_llm.data.chat import encode_prompts
from mchf_llm.preference.learned.encoding import TextEncoder
from tests.tiny import build_tokenizer

BATCH_CHARACTERS, EXACT_TOKENS = 100, 500


@pytest.fixture
def tokenizer(monkeypatch):
    """A word-level tokenizer with reduced limits, which records the characters of each call in `call_sizes`."""
    monkeypatch.setattr(tokenization, "MAX_BATCH_CHARACTERS", BATCH_CHARACTERS)
    monkeypatch.setattr(tokenization, "MAX_EXACT_TOKENS", EXACT_TOKENS)
    monkeypatch.setattr(tokenization, "MAX_BOUNDARY_TOKENS", 1)
    tokenizer = build_tokenizer(["unknown", "ab"], bos=True)
    original_call, call_sizes = type(tokenizer).__call__, []

    def record_call(self, *texts, **options):
        call_sizes.append(sum(len("".join(part)) for part in texts))
        return original_call(self, *texts, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", record_call)
    tokenizer.call_sizes = call_sizes
    return tokenizer


def test_calls_are_bounded_for_many_prompts_and_for_a_prompt_over_the_limit(tokenizer):
    *short, long, last = encode_prompts(tokenizer, [*["ab ab"] * 100, "ab " * 5000, "ab"])
    assert max(tokenizer.call_sizes) <= BATCH_CHARACTERS
    assert short == [(3, 2, 2)] * 100
    assert len(long) == pytest.approx(5000, rel=0.02)
    assert last == (3, 2)


def test_prompt_within_the_token_limit_is_exact_across_chunk_boundaries(tokenizer):
    assert encode_prompts(tokenizer, ["ab " * (EXACT_TOKENS - 1)]) == [(3, *[2] * (EXACT_TOKENS - 1))]


@pytest.mark.parametrize("is_decoder", [True, False])
@pytest.mark.parametrize("turn_count", [1, 3])
def test_judge_truncates_long_texts_to_the_same_ids_in_bounded_calls(tokenizer, monkeypatch, is_decoder, turn_count):
    turns = [{"role": "user", "content": "x " * 3000 + "ab x ab ab"}] * turn_count
    encoder, texts = TextEncoder(tokenizer, is_decoder, max_length=40), ("ab ab x " * 1000, "ab")
    actual = encoder.encode(turns, *texts)
    assert max(tokenizer.call_sizes) <= 4 * BATCH_CHARACTERS
    assert actual.is_truncated
    monkeypatch.setattr(tokenization, "MAX_BATCH_CHARACTERS", 10**6)
    assert actual == encoder.encode(turns, *texts)
