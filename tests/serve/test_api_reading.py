"""The routes' readers and writers, with no server: whatever a field holds, they answer or refuse, and never break."""

import json

import pytest

from qrun._notes import Prefill
from qrun._options import BadValue
from qrun._request import Logprobs
from qrun._server.answer import Answer
from qrun._server.calls import Model
from qrun._server.errors import ApiError
from qrun._server.fields import Fields
from qrun._server.routes import COUNTING, GENERATING
from support.chat_templates import TEMPLATES, make_codec
from support.serving import strict_json

JUNK = [None, True, -1, 10**30, float("nan"), "", "\ud800", [], [None], [[]], [{}], {}, {"type": []}]
SCHEMA = {"type": "object"}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": False}
TEXT = [{"type": "text", "text": "a"}]
BODIES = {
    "/v1/completions": {
        "prompt": ["a", [5]],
        **{"n": 2, "best_of": 2, "seed": 1, "temperature": 1, "logprobs": 1, "stop": ["a"], "stop_token_ids": [1]},
        **{"logit_bias": [[5, 1]], "min_tokens": 1, "cache_salt": "s", "structured_outputs": {"choice": ["a"]}},
        **{"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    },
    "/v1/chat/completions": {
        "messages": [
            {"role": "user", "content": TEXT},
            {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "c", "content": "a"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        **{"reasoning_effort": "low", "chat_template_kwargs": {"a": 1}, "documents": [], "guided_json": SCHEMA},
        **{"logprobs": True, "top_logprobs": 1, "logit_bias": {"5": 1}},
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}], "content": []},
            {"type": "function_call", "call_id": "c", "namespace": "n", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "a"},
        ],
        "tools": [
            {"type": "function", **FUNCTION},
            {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]},
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        **{"instructions": "a", "reasoning": {"effort": "low"}, "include": ["a"], "metadata": {"a": "b"}},
        "stream": True,
    },
    "/v1/messages": {
        "messages": [
            {"role": "user", "content": "a"},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "", "signature": "qrun:YQ=="},
                    {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": TEXT}]},
        ],
        "tools": [{"name": "f", "description": "d", "input_schema": SCHEMA, "input_examples": [{}]}],
        "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        **{"max_tokens": 5, "system": TEXT, "stop_sequences": ["a"], "thinking": {"type": "adaptive"}},
    },
    "/tokenize": {"prompt": "a", "add_special_tokens": True, "return_token_strs": True},
    "/detokenize": {"tokens": [5]},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model("tiny", False, make_codec(tmp_path_factory.mktemp("codec"), TEMPLATES["hermes"]), 1024, 400)


def spoiled(value):
    """The value with each of its parts in turn replaced by each kind of junk."""
    yield from JUNK
    if isinstance(value, dict):
        yield from (value | {key: other} for key in value for other in spoiled(value[key]))
    elif isinstance(value, list):
        yield from ([*value[:i], other, *value[i + 1 :]] for i in range(len(value)) for other in spoiled(value[i]))


def payloads(model, path, body, logprob=-1.0):
    answer = (GENERATING | COUNTING)[path](Fields.parse(json.dumps(body).encode()), model)
    if not isinstance(answer, Answer):
        return [answer]
    answer.prefills = [Prefill()] * len(answer.replies)
    text = answer.add(0, 70, "length", Logprobs(logprob, ((71, logprob),)))
    if not answer.call.stream and len(answer.replies) == 1:
        return [strict_json(answer.whole())]
    return [strict_json(line[6:]) for line in (text + answer.end()).splitlines() if line.startswith("data: {")]


@pytest.mark.parametrize("path", BODIES)
def test_junk_in_any_place_is_refused_or_harmless(model, path):
    assert payloads(model, path, BODIES[path])
    for body in spoiled(BODIES[path]):
        try:
            payloads(model, path, body)
        except (BadValue, ApiError) as error:
            assert getattr(error, "status", 400) == 400, body


@pytest.mark.parametrize("logprob", [float("-inf"), float("nan")])
def test_a_logprob_that_json_cannot_hold_is_very_low(model, logprob):
    chat, completion = (payloads(model, path, BODIES[path], logprob)[0] for path in list(BODIES)[1::-1])
    (entry,) = chat["choices"][0]["logprobs"]["content"]
    assert entry["logprob"] == entry["top_logprobs"][0]["logprob"] == -9999
    assert completion["choices"][0]["logprobs"]["token_logprobs"] == [-9999]


def test_sampling_defaults_are_the_checkpoints_unless_given(tmp_path):
    codec = make_codec(tmp_path, TEMPLATES["hermes"])
    codec.settings.generation.update(temperature=0.6, top_k=20, min_p=0.1, repetition_penalty=1.05)

    def sampling(**asked):
        answer = GENERATING["/v1/completions"](Fields({"prompt": "a", **asked}), Model("tiny", False, codec, 64, 400))
        got = answer.call.requests[0].sampling
        return got.temperature, got.top_k, got.min_p, got.repetition_penalty

    assert sampling() == (0.6, 20, 0.1, 1.05)
    assert sampling(temperature=0) == (0, 0, 0, 1.05)
    assert sampling(top_k=-1, min_p=0, repeat_penalty=1) == (0.6, 0, 0, 1)
