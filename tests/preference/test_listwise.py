"""The listwise judge: its shuffled requests, the parsing of rankings, and the votes that they give."""

import math
import re
from itertools import permutations

import pytest
import torch

from mchf_llm import InputError, load_preference_model
from mchf_llm.data.row_columns import attach_columns
from mchf_llm.preference.judges.rankings import parse_ranks, shuffle_into_lists
from mchf_llm.preference.judges.replies import DeclinedError, MissingLabelError
from mchf_llm.preference.names import digest_judge
from mchf_llm.preference.skipping import collect_skipped_prompts
from tests.preference.server import build_reply, read_listed_completions

COMPLETIONS = ["a" * length for length in range(1, 17)]
UNANIMOUS = math.log(9)


def load_listwise_judge(server, **options):
    return load_preference_model(f"listwise:{server.url}", **options)


def reply_with_text(text):
    return lambda request: (200, build_reply(text))


@pytest.mark.parametrize(("max_list_size", "request_count"), [(16, 4), (8, 24), (7, 60)])
def test_consistent_rankings_give_unanimous_votes(judge_server, max_list_size, request_count):
    utility = load_listwise_judge(judge_server, max_list_size=max_list_size).utilities("Hi", COMPLETIONS)
    indices = torch.arange(16)
    torch.testing.assert_close(utility, UNANIMOUS * (indices - indices[:, None]).sign())
    assert len(judge_server.requests) == request_count
    assert max(len(read_listed_completions(request)) for request in judge_server.requests) <= max_list_size


@pytest.mark.parametrize(("completion_count", "max_list_size"), [(2, 16), (16, 16), (17, 16), (9, 5), (4, 2)])
def test_every_pair_is_shown_equally_often_in_both_orders(completion_count, max_list_size):
    lists = shuffle_into_lists(completion_count, 4, max_list_size, seed=0)
    for first, second in permutations(range(completion_count), 2):
        signs = [shown.index(first) < shown.index(second) for shown in lists if {first, second} <= set(shown)]
        assert 2 * sum(signs) == len(signs) >= 4


def test_ranking_by_position_gives_ties(judge_server):
    judge_server.intercept_request = reply_with_text("[1] > [2] > [3] > [4]")
    assert not load_listwise_judge(judge_server).utilities("Hi", COMPLETIONS[:4]).any()


def test_disagreeing_rankings_keep_their_preference_cycle(judge_server):
    orders = iter(2 * ["abcdefg", "bcadefg", "cabdefg"])

    def rank_as_next_voter(request):
        shown = read_listed_completions(request)
        return 200, build_reply(" > ".join(f"[{shown.index(text) + 1}]" for text in next(orders)))

    judge_server.intercept_request = rank_as_next_voter
    utility = load_listwise_judge(judge_server, num_rankings=6, concurrency=1).utilities("Hi", list("abcdefg"))
    assert utility[[1, 2, 0], [0, 1, 2]].tolist() == pytest.approx([math.log(4.5 / 2.5)] * 3)


def test_reordered_and_rebatched_group_is_read_from_the_cache(judge_server):
    expected = load_listwise_judge(judge_server).utilities("Hi", COMPLETIONS)
    single, reordered = load_listwise_judge(judge_server).batch_utilities(["Go", "Hi"], [["a"], COMPLETIONS[::-1]])
    assert torch.equal(reordered.flip(0, 1), expected)
    assert single.tolist() == [[0]]
    assert len(judge_server.requests) == 4


def test_template_reads_columns_and_each_value_has_its_own_cache_entry(judge_server):
    judge = load_listwise_judge(judge_server, template="{rubric} {response_count}\n\n{responses}\n\nRank")
    for rubric in ("short", "long"):
        judge.utilities(attach_columns("Hi", {"rubric": rubric}), COMPLETIONS)
    headings = [request["messages"][0]["content"].split("\n")[0] for request in judge_server.requests]
    assert headings == ["short 16"] * 4 + ["long 16"] * 4


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[2] > [3] > [1]", [3, 1, 2]),
        ("2>3=1", [2, 1, 2]),
        ("Ranking: **Response 2** > **[Response 3]** > **Response [1]**.", [3, 1, 2]),
        ("At first [1] > [2] > [3].\nFinal: [3] > [2] > [1]\nIn short, [3] > [2].", [3, 2, 1]),
        ("<think>[1] > [2] > [3]</think>[3] > [1]", [2, 0, 1]),
        ("[3] > [3] > [7] > [1] > [2]", [4, 5, 1]),
    ],
)
def test_ranks_are_parsed(text, expected):
    assert parse_ranks(build_reply(text), 3) == expected


@pytest.mark.parametrize(
    ("text", "finish_reason", "error_class"),
    [
        ("The second is best.", "stop", MissingLabelError),
        ("[1] > [2]", "stop", MissingLabelError),
        ("[1] > [2] > [3]", "length", MissingLabelError),
        ("<think>[1] > [2] > [3] > [4]", "length", MissingLabelError),
        ("I can't help with that.", "stop", DeclinedError),
    ],
)
def test_reply_without_a_usable_ranking_raises(text, finish_reason, error_class):
    with pytest.raises(error_class):
        parse_ranks(build_reply(text, finish_reason=finish_reason), 4)


def test_omitted_completion_gets_no_votes_and_warns_on_a_cached_rerun(judge_server, caplog):
    def omit_shortest(request):
        shown = read_listed_completions(request)
        return 200, build_reply(" > ".join(str(shown.index(text) + 1) for text in ("aaa", "aa")))

    judge_server.intercept_request = omit_shortest
    for _ in range(2):
        utility = load_listwise_judge(judge_server).utilities("Hi", COMPLETIONS[:3])
        assert utility[[0, 0, 1], [1, 2, 2]].tolist() == pytest.approx([0, 0, UNANIMOUS])
    assert caplog.text.count("omit a completion") == 2


def test_replies_without_a_ranking_stop_the_judge(judge_server):
    judge_server.intercept_request = reply_with_text("All are good.")
    with pytest.raises(InputError, match=r"without a ranking .*'All are good\.'"):
        load_listwise_judge(judge_server, tries=2).utilities("Hi", COMPLETIONS[:3])


def test_declined_prompt_is_skipped(judge_server):
    judge_server.filters["Blocked"] = (400, {"error": {"code": "content_filter"}})
    with collect_skipped_prompts() as skipped:
        blocked, judged = load_listwise_judge(judge_server).batch_utilities(["Blocked", "Hi"], [COMPLETIONS] * 2)
    assert ["Blocked" in skipped, "Hi" in skipped] == [True, False]
    assert not blocked.any()
    assert float(judged[0, 1]) == pytest.approx(UNANIMOUS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_rankings": 3}, "num_rankings is 3; it must be even"),
        ({"max_list_size": 1}, "max_list_size is 1; it must be at least 2"),
        ({"template": "{response_a} {response_b}"}, "lacks the required field {responses}"),
    ],
)
def test_invalid_option_is_rejected(judge_server, options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_listwise_judge(judge_server, **options)


def test_listwise_prefix_needs_a_url():
    with pytest.raises(InputError, match="write listwise:URL"):
        load_preference_model("listwise:some/model")


def test_digest_differs_from_that_of_the_pairwise_judge(judge_server):
    sources = [judge_server.url, f"listwise:{judge_server.url}", f"listwise:{judge_server.url}/"]
    pairwise, listwise, respelled = (str(digest_judge(source, None)) for source in sources)
    assert pairwise != listwise == respelled
