"""A mock OpenAI-compatible judge that prefers the longer completion and has a bias for the first position."""

import json
import math
import re
import time
from contextlib import contextmanager
from threading import Event

from tests import loopback

POSITION_BIAS = 0.25


def build_reply(text, *positions, finish_reason="stop", **message_fields):
    """Each of `positions` is a token and the probabilities of the top tokens at its position."""
    tokens = [
        {"token": token, "top_logprobs": [{"token": other, "logprob": math.log(p)} for other, p in top.items()]}
        for token, top in positions
    ]
    logprobs = {"content": tokens} if tokens else None
    message = {"content": text, **message_fields}
    return {"choices": [{"message": message, "logprobs": logprobs, "finish_reason": finish_reason}]}


def read_listed_completions(request):
    """Return the completions of a listwise request, in the order shown."""
    return re.findall(r"\[Response \d+\]\n(.*?)\n\n", request["messages"][0]["content"], re.DOTALL)


class Handler(loopback.Handler):
    def do_GET(self):
        if self.server.models is None:
            return self.send_reply(503, "starting")
        self.send_reply(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        server, request = self.server, json.loads(self.read_body())
        with server.lock:
            keys = {"key": self.headers["Authorization"], "azure_key": self.headers["api-key"]}
            server.requests.append({**request, **keys, "time": time.time(), "path": self.path})
            server.in_flight += 1
            server.max_in_flight = max(server.max_in_flight, server.in_flight)
            override = server.overrides.pop(0) if server.overrides else None
        server.on_request()
        server.is_closing.wait(60 if override == "timeout" else server.delay)
        with server.lock:
            server.in_flight -= 1
        if override != "disconnect":
            self.send_reply(*(override if isinstance(override, tuple) else self.build_judgment(request)))

    def build_judgment(self, request):
        if response := self.server.intercept_request(request):
            return response
        if request.get("logprobs") and self.server.logprobs == "rejected":
            return 400, {"error": {"message": "Unsupported parameter: 'logprobs'"}}
        question = request["messages"][0]["content"]
        for text, response in self.server.filters.items():
            if text in question:
                return response
        usage = {"usage": {"prompt_tokens": self.server.count_tokens(question)}}
        if listed := read_listed_completions(request):
            ranking = sorted(range(len(listed)), key=lambda index: -len(listed[index]))
            return 200, build_reply(" > ".join(f"[{index + 1}]" for index in ranking)) | usage
        first, second = re.search(r"\[Response A\]\n(.*)\n\n\[Response B\]\n(.*)\n\n", question, re.DOTALL).groups()
        probability = 1 / (1 + math.exp((len(second) - len(first)) / 10 - POSITION_BIAS))
        label, top = (
            "A" if probability > 0.5 else "B",
            {"A": 0.9 * probability, "B": 0.9 * (1 - probability), "The": 0.1},
        )
        reply = build_reply(label, *([(label, top)] if self.server.logprobs == "supported" else []))
        return 200, reply | usage


@contextmanager
def start_judge_server(logprobs="supported"):
    """Each request consumes one of `overrides`: "timeout", "disconnect", (status, body, headers) or None.

    `filters` maps a substring of the question to the (status, body) that replaces its judgment.
    `intercept_request` may return one too. `count_tokens` gives the question's `usage.prompt_tokens`.
    """
    state = {"requests": [], "overrides": [], "models": ["judge"], "in_flight": 0, "max_in_flight": 0, "delay": 0}
    state |= {"intercept_request": lambda request: None, "count_tokens": lambda question: 0}
    with loopback.start_server(
        Handler, logprobs=logprobs, filters={}, on_request=lambda: None, is_closing=Event(), **state
    ) as server:
        server.url += "/v1"
        try:
            yield server
        finally:
            server.is_closing.set()
