"""The requests of a soak, and the text of their replies in each API."""

import json
import random
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

COMPLETIONS, CHAT, RESPONSES, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
_WORDS = ["the", "river", "town", "why", "is", "cold", "tell", "me", "of", "a", "boat", "and", "naïve", "世界", "42"]
_OPTIONS: list[dict[str, Any]] = [
    {},
    {"n": 3, "temperature": 1},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 40},
    {"temperature": 1, "min_p": 0.1, "logit_bias": {"70": 3}},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.2},
    {"stop": ["e ", "."]},
    {"structured_outputs": {"regex": "[a-m ]{10,40}!"}},
]
_HELLO = [{"role": "user", "content": "hello"}]
_BAD: list[tuple[str, object]] = [
    (COMPLETIONS, {"prompt": [2**40]}),
    (COMPLETIONS, {"prompt": "hello", "max_tokens": 2**30}),
    (COMPLETIONS, {"prompt": "hello", "temperature": -1, "stream": True}),
    (CHAT, {"messages": []}),
    (CHAT, {"messages": _HELLO, "n": 10**6}),
    (CHAT, {"messages": _HELLO, "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 7}}}}),
    (RESPONSES, {"input": 5}),
    (MESSAGES, {"messages": "hello", "max_tokens": 5}),
]


class Ask(NamedTuple):
    path: str
    body: dict[str, Any]


def good_requests(rng: random.Random, count: int) -> Iterator[Ask]:
    """Their prompts share a few openings, for the prefix cache."""

    def words(most: int) -> str:
        return " ".join(rng.choices(_WORDS, k=rng.randint(1, most)))

    openings = [words(30) for _ in range(4)]
    for index in range(count):
        text, limit = f"{rng.choice(openings)} {words(10)}", rng.randint(8, 80)
        options = {"temperature": 0, "seed": index, "max_tokens": limit} | _OPTIONS[index % len(_OPTIONS)]
        messages = [{"role": "user", "content": text}]
        yield (
            Ask(COMPLETIONS, {"prompt": text} | options),
            Ask(CHAT, {"messages": messages} | options),
            Ask(COMPLETIONS, {"prompt": text, "logprobs": 3, "echo": True} | options),
            Ask(CHAT, {"messages": messages, "logprobs": True, "top_logprobs": 2} | options),
            Ask(RESPONSES, {"input": text, "temperature": 0, "max_output_tokens": limit}),
            Ask(MESSAGES, {"messages": messages, "temperature": 0, "max_tokens": limit}),
        )[index % 6]


def bad_request(rng: random.Random) -> tuple[str, bytes]:
    path, body = rng.choice(_BAD)
    encoded = json.dumps(body).encode()
    return path, encoded[: rng.randrange(len(encoded))] if rng.random() < 0.2 else encoded


def texts(body: str) -> dict[int, str]:
    """Each choice's text, from a whole reply or a stream. An error in a stream counts as a choice of its own."""
    lines = [body] if body.startswith("{") else [line[6:] for line in body.split("\n") if line.startswith("data: {")]
    found: dict[int, str] = defaultdict(str)
    for event in map(json.loads, lines):
        if event.get("error") or event.get("type") in ("error", "response.failed"):
            found[-1] += json.dumps(event)
        for choice in event.get("choices", ()):
            message = choice.get("message") or choice.get("delta") or {}
            found[choice["index"]] += choice.get("text") or message.get("content") or ""
        match event.get("type") or event.get("object"):
            case "response":
                found[0] += "".join(part["text"] for item in event["output"] for part in item["content"])
            case "response.output_text.delta":
                found[0] += event["delta"]
            case "message":
                found[0] += "".join(block["text"] for block in event["content"])
            case "content_block_delta":
                found[0] += event["delta"]["text"]
            case "response.created" | "message_start":
                found[0] += ""
    return dict(found)
