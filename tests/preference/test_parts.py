"""Encoding, batching, metrics and the judges that are written in Python."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mchf_llm import InputError, MajorityJudge, load_preference_model
from mchf_llm.data.records import Comparison
from mchf_llm.preference.learned.batches import form_batches
from mchf_llm.preference.learned.encoding import TextEncoder
from mchf_llm.preference.learned.model import VectorModel
from mchf_llm.preference.metrics import compute_pair_metrics, fit_calibration_scale
from tests.preference.tasks import save_backbone
from tests.tiny import build_letter_tokenizer


@pytest.mark.parametrize("architecture", ["bert", "llama"])
def test_truncation_keeps_the_completion_of_a_long_prompt(tmp_path, caplog, architecture):
    judge = VectorModel.from_backbone(save_backbone(tmp_path, architecture), 2, 12, torch.float32)

    def decode_words(prompt, completion):
        text = judge.encoder.encode(prompt, completion)
        assert len(text.ids) <= 12
        return judge.encoder.tokenizer.decode(text.ids, skip_special_tokens=True).split(), text.is_truncated

    assert decode_words("go now", "rock") == (["go", "now", "rock"], False)
    kept, is_truncated = decode_words("go " * 40 + "now", "rock paper")
    assert is_truncated
    assert kept[-4:] == ["go", "now", "rock", "paper"]
    kept, is_truncated = decode_words("go " * 40 + "now", "rock " + "paper " * 40)
    assert is_truncated
    assert kept[3:7] == ["go", "now", "rock", "paper"]
    judge.utilities("go", ["rock", "paper " * 40])
    assert "truncated 1 of 2 inputs" in caplog.text


ENCODER = TextEncoder(build_letter_tokenizer("0123456789"), is_decoder=True, max_length=64)
NUMBER_STRINGS = st.integers(0, 30).map(str)


@given(
    st.lists(st.builds(Comparison, st.sampled_from("123"), NUMBER_STRINGS, NUMBER_STRINGS, st.just(1.0)), min_size=1),
    st.integers(1, 8),
)
def test_every_pair_is_in_one_batch_of_bounded_size(pairs, size):
    batches = form_batches(pairs, ENCODER, size, seed=0)
    assert Counter(pair for batch in batches for pair in batch.comparisons) == Counter(pairs)
    for batch in batches:
        assert len(batch.texts) <= 2 * size
        for pair, (a, b) in zip(batch.comparisons, batch.pairs, strict=True):
            assert batch.texts[a] == ENCODER.encode(pair.prompt, pair.response_a)
            assert batch.texts[b] == ENCODER.encode(pair.prompt, pair.response_b)


@given(st.lists(st.integers(0, 60), min_size=3, max_size=3), st.integers(8, 80))
def test_truncation_gives_each_text_an_equal_fraction_in_either_order(lengths, max_length):
    encoder = TextEncoder(ENCODER.tokenizer, is_decoder=True, max_length=max_length)
    prompt, first, second = "0" * lengths[0] + "1", "2" * lengths[1], "3" * lengths[2]
    ids = encoder.encode(prompt, first, second).ids
    assert Counter(ids) == Counter(encoder.encode(prompt, second, first).ids)
    assert len(ids) <= max_length
    kept = encoder.tokenizer.decode(ids, skip_special_tokens=True)
    assert "1" in kept
    assert len(ids) >= min(sum(lengths) + 3, max_length - 2)
    for digit, length in zip("23", lengths[1:], strict=True):
        assert kept.count(digit) >= min(length, (max_length - 2) // 3)


def test_completion_in_many_pairs_is_encoded_once():
    pairs = [Comparison(p, str(a), str(b), 1.0) for a, b in itertools.combinations(range(40), 2) for p in "12"]
    assert [len(batch.texts) for batch in form_batches(pairs, ENCODER, 32, seed=0)] == [40, 40]


def test_accuracy_excludes_ties():
    pairs = [Comparison("", "long", "x", 1.0), Comparison("", "long", "x", 0.2), Comparison("", "x", "y", 0.5)]
    metrics = compute_pair_metrics(torch.tensor([math.log(4), -math.log(4), 0.0]), pairs)
    assert (metrics["eval_accuracy"], metrics["length_baseline_accuracy"]) == (1.0, 0.5)
    losses = -math.log(0.8), -0.8 * math.log(0.8) - 0.2 * math.log(0.2), math.log(2)
    assert metrics["eval_log_loss"] == pytest.approx(sum(losses) / 3)
    assert metrics["eval_calibration_error"] == pytest.approx(0.2 / 3)


def test_calibration_corrects_overconfidence_and_stays_finite():
    log_odds = torch.linspace(-3, 3, 2000)
    pairs = [Comparison("", "a", "b", label) for label in log_odds.sigmoid().tolist()]
    assert fit_calibration_scale(4 * log_odds, pairs) == pytest.approx(0.25, abs=0.005)
    assert fit_calibration_scale(torch.ones(8), [Comparison("", "a", "b", 1.0)] * 8) == pytest.approx(
        math.log(9), abs=1e-3
    )


def test_majority_of_transitive_raters_forms_a_cycle():
    judge = MajorityJudge([lambda _, text, order=order: order.index(text) for order in ("abc", "bca", "cab")])
    log_odds = judge.utilities("", ["a", "b", "c"])
    assert log_odds[0, 1] == pytest.approx(math.log(2.5 / 1.5))
    assert judge.win_probability(log_odds).tolist() == [[0.5, 1, 0], [0, 0.5, 1], [1, 0, 0.5]]


def test_function_receives_unmodified_prompt_and_distinct_completions():
    calls = []

    def prefer_longer(prompt, completions):
        calls.append((prompt, completions))
        return [[len(y) - len(x) for y in completions] for x in completions]

    prompt = [{"role": "user", "content": "Hi"}]
    assert load_preference_model(prefer_longer).utilities(prompt, ["a", "ccc", "a"]).tolist() == [
        [0, 2, 0],
        [-2, 0, -2],
        [0, 2, 0],
    ]
    assert calls == [(prompt, ["a", "ccc"])]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (np.full((2, 2), np.nan), "NaN"),
        ([[0, np.inf], [-np.inf, 0]], "infinite"),
        ([1.0, 2.0], r"shape \(2,\) for 2 completions"),
        ([[0, 1], [2]], "wrong shape"),
        (None, r"shape \(\)"),
        ([[0.5, 0.7], [0.3, 0.5]], "not antisymmetric"),
    ],
)
def test_invalid_matrix_raises_a_specific_error(result, message):
    with pytest.raises(InputError, match=message):
        load_preference_model(lambda prompt, completions: result).utilities("Hi", ["a", "b"])
