"""A remote judgment is the label that the judge wrote, with the probabilities of that label's token."""

import math

import pytest

from mchf_llm import InputError, load_preference_model
from mchf_llm.preference.cache import JudgmentCache
from mchf_llm.preference.judges.replies import VOTE_LOG_ODDS, MissingLabelError, parse_log_odds
from mchf_llm.preference.judges.template import DEFAULT_TEMPLATE
from mchf_llm.runs.fingerprints import compute_key
from tests.preference.server import build_reply

PAIR = ["a", "a" * 11]
ARTICLE = ("A", {"A": 0.8, "The": 0.198, "B": 0.002})
LABEL_B = ("B", {"A": 0.2, "B": 0.8})


def build_tokens(*texts):
    return [(text, {text: 1}) for text in texts]


@pytest.mark.parametrize(
    ("text", "sign"),
    [
        *((text, 1) for text in ["A", " A", "**A**", "A.", "(A)", "Response A", "A. It is clearer than B"]),
        *((text, -1) for text in ["The answer is B.", "A is wordy. [[B]]", "Response B is better.", "Verdict: B"]),
        *((text, -1) for text in ["<think>A or B? A.</think>\n\nB", "A rambles.\nAnswer: B", "B, because it is short"]),
        *((text, -1) for text in ["B is clearly better than A here", "[[B]], as I must reply [[A]] or [[B]]"]),
    ],
)
def test_label_is_parsed_from_text(text, sign):
    assert parse_log_odds(build_reply(text)) == sign * VOTE_LOG_ODDS


@pytest.mark.parametrize(
    "reply",
    [
        *(build_reply(text) for text in ["", "A or B", "Both", "C", "<think>\nA", "A. Fine. B. Fine."]),
        build_reply("Hm", ("Hm", {"Hm": 0.99, "A": 1e-6, "B": 1e-7})),
        build_reply("Let us see.\nResponse A", finish_reason="length"),
        build_reply("A good question!", ARTICLE, *build_tokens(" good", " question", "!")),
        build_reply("A.I. systems differ", ARTICLE, *build_tokens(".I", ".", " systems", " differ")),
        build_reply("The", ("The", {"The": 0.5, "A": 0.499, "B": 0.001}), finish_reason="length"),
        build_reply(None, ARTICLE, *build_tokens(" user"), finish_reason="length", reasoning_content="A user"),
        build_reply("A", *build_tokens("Hm", "</think>"), ARTICLE, finish_reason="length", reasoning="Hm"),
        build_reply("I need to reply [[A]] or", finish_reason="length"),
    ],
)
def test_reply_without_a_label_is_not_a_judgment(reply):
    with pytest.raises(MissingLabelError):
        parse_log_odds(reply)


@pytest.mark.parametrize(
    ("reply", "odds"),
    [
        (build_reply("A", ("A", {"A": 0.5, " A": 0.1, "B": 0.2})), 3),
        (build_reply("B", ("B", {"B": 0.9, "The": 0.01})), 1 / 90),
        (build_reply("B", LABEL_B, finish_reason="length"), 1 / 4),
        (build_reply("B is better because it", LABEL_B, finish_reason="length"), 1 / 4),
        (build_reply("A errs. [[B]]", ARTICLE, *build_tokens(" errs. [["), LABEL_B, *build_tokens("]]")), 1 / 4),
        (build_reply("B. Bien écrit", LABEL_B, *build_tokens(".", "ĠB", "ien", "<0xC3>", "<0xA9>", "crit")), 1 / 4),
        # A reasoning parser removes the reasoning from the text, but not from the tokens.
        (build_reply("B", *build_tokens(" B", "?", "</think>"), LABEL_B, reasoning_content="B?"), 1 / 4),
        (build_reply("B", *build_tokens(" B", "<|message|>"), LABEL_B, *build_tokens("<|return|>")), 1 / 4),
    ],
)
def test_log_odds_come_from_the_label_token(reply, odds):
    assert parse_log_odds(reply) == pytest.approx(math.log(odds))


def test_probabilities_of_reasoning_tokens_are_not_used():
    reply = build_reply("A", ARTICLE, *build_tokens(".", "</think>"), reasoning_content="A.")
    assert parse_log_odds(reply) == VOTE_LOG_ODDS


@pytest.mark.parametrize(
    ("reply", "fix"),
    [
        (build_reply("A tie: both are fine.", ARTICLE), "both are fine.*check the judge's model and template"),
        (build_reply(None, ARTICLE, finish_reason="length", reasoning_content="A"), "None.*max_tokens: N"),
    ],
)
def test_missing_label_is_retried_then_raises_input_error_and_is_not_cached(judge_server, reply, fix):
    judge = load_preference_model(judge_server.url, concurrency=1, tries=2, request={"max_tokens": 8})
    judge_server.overrides = [(200, reply)] * 3
    with pytest.raises(InputError, match=f"failed 2 times .* neither A nor B .*{fix}") as caught:
        judge.utilities("Hi", PAIR)
    assert caught.value.exit_status == InputError.exit_status
    assert float(judge.utilities("Hi", PAIR)[0, 1]) == pytest.approx(1)


def test_judgments_cached_by_the_previous_parser_are_ignored(judge_server):
    fields = {"model": "judge", "temperature": 0, "max_tokens": 16, "logprobs": True, "top_logprobs": 20}
    previous_cache = JudgmentCache([judge_server.url, ["judge"], fields, DEFAULT_TEMPLATE])
    previous_cache.store_judgments({compute_key([[{"role": "user", "content": "Hi"}], *PAIR]): 6.0})
    assert float(load_preference_model(judge_server.url).utilities("Hi", PAIR)[0, 1]) == pytest.approx(1)


@pytest.mark.parametrize("logprobs", ["ignored", "rejected"])
def test_votes_are_logged_once_per_load_even_if_cached(judge_server, caplog, logprobs):
    judge_server.logprobs = logprobs
    for expected_count in (1, 2):
        load_preference_model(judge_server.url).utilities("Hi", [*PAIR, "b"])
        assert caplog.text.count("count as votes") == expected_count
    load_preference_model(judge_server.url, request={"logprobs": None}).utilities("Hi", PAIR)
    assert caplog.text.count("count as votes") == 2


def test_unanimous_votes_are_wins_in_float64(judge_server):
    judge_server.logprobs = "ignored"
    judge = load_preference_model(judge_server.url)
    assert judge.win_probability(judge.utilities("Hi", PAIR).double()).tolist() == [[0.5, 1], [0, 0.5]]
