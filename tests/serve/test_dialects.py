"""Reasoning, tools and schemas through the SDKs of all three chat APIs."""

import json
from functools import cache
from typing import NamedTuple

import pytest

from qrun._step import NOT_FINITE
from support.scripted import (
    CHAT_TOOLS,
    CITY,
    CONTEXT,
    END,
    FULL_REPLY,
    MESSAGE_TOOLS,
    RESPONSE_TOOLS,
    SPLITS,
    TOKENIZER,
)

openai = pytest.importorskip("openai")
anthropic = pytest.importorskip("anthropic")

HELLO = [{"role": "user", "content": "hello"}]
OFFER = f"<s><tools>{json.dumps(CHAT_TOOLS, ensure_ascii=False)}</s>"


class Said(NamedTuple):
    reasoning: str
    content: str
    calls: list
    ending: str


def chat(server, stream=False, messages=HELLO, **asked):
    completions, asked = server.client().chat.completions, {"model": "any", "messages": messages, **asked}
    if stream:
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in completions.create(**asked, stream=True):
            state.handle_chunk(chunk)
        whole = state.current_completion_snapshot
    else:
        whole = completions.create(**asked)
    message = whole.choices[0].message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning_content", "")
    assert getattr(message, "reasoning", "") == reasoning
    return Said(reasoning, message.content or "", calls, whole.choices[0].finish_reason), whole


def response(server, stream=False, input=HELLO, **asked):
    responses, asked = server.client().responses, {"model": "any", "input": input, **asked}
    if stream:
        with responses.stream(**asked) as flow:
            events = list(flow)
        whole = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert events[-1].type == f"response.{whole.status}"
        for item in whole.output:
            pieces = [event.delta for event in events if event.type.endswith("delta") and event.item_id == item.id]
            assert "".join(pieces) == (item.arguments if item.type == "function_call" else item.content[0].text)
    else:
        whole = responses.create(**asked)
    reasoning = "".join(item.content[0].text for item in whole.output if item.type == "reasoning")
    calls = [(item.name, item.arguments) for item in whole.output if item.type == "function_call"]
    return Said(reasoning, whole.output_text, calls, whole.status), whole


def message(server, stream=False, messages=HELLO, **asked):
    asked = {"model": "any", "messages": messages, "max_tokens": 300, **asked}
    if stream:
        with server.anthropic().messages.stream(**asked) as flow:
            whole = flow.get_final_message()
    else:
        whole = server.anthropic().messages.create(**asked)
    reasoning, content = ("".join(getattr(block, key, "") for block in whole.content) for key in ("thinking", "text"))
    calls = [(b.name, json.dumps(b.input, ensure_ascii=False)) for b in whole.content if b.type == "tool_use"]
    return Said(reasoning, content, calls, whole.stop_reason), whole


TOOLS = {chat: CHAT_TOOLS, response: RESPONSE_TOOLS, message: MESSAGE_TOOLS}
CALLED = {chat: "tool_calls", response: "completed", message: "tool_use"}
ENDED = {chat: "stop", response: "completed", message: "end_turn"}
CUT = {chat: "length", response: "incomplete", message: "max_tokens"}
LIMIT = {chat: "max_tokens", response: "max_output_tokens", message: "max_tokens"}
CALLS = [("weather", '{"city": "Köln"}'), ("now", "{}")]
each_api = pytest.mark.parametrize("ask", [chat, response, message])
both_ways = pytest.mark.parametrize("stream", [False, True])


@each_api
@both_ways
def test_reasoning_content_and_calls_come_apart(scripted, ask, stream):
    scripted.say(FULL_REPLY)
    said, _ = ask(scripted, stream, tools=TOOLS[ask])
    assert said == ("Hm.", "Sé", CALLS, CALLED[ask])
    assert scripted.prompt == f"{OFFER}<user>hello</s><assistant>"


@each_api
def test_a_stream_is_the_same_wherever_tokens_divide_the_reply(scripted, ask):
    names_alone = json.loads(json.dumps(TOOLS[ask]), object_hook=lambda d: {} if "properties" in d else d)
    for tokens in SPLITS:
        scripted.say(tokens)
        assert ask(scripted, True, tools=names_alone)[0] == ("Hm.", "Sé", CALLS, CALLED[ask]), tokens


@cache
def validator(kind):
    import pydantic

    return pydantic.TypeAdapter(kind).validate_python


@pytest.mark.parametrize("limit", [300, 12, 75])
def test_every_event_and_body_has_all_that_the_sdks_types_require(scripted, limit):
    scripted.say(FULL_REPLY)
    types = openai.types
    for path, ask, whole, event in (
        ("chat/completions", chat, types.chat.ChatCompletion, types.chat.ChatCompletionChunk),
        ("responses", response, types.responses.Response, types.responses.ResponseStreamEvent),
        ("messages", message, anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
    ):
        asked = {"input" if ask is response else "messages": HELLO, "tools": TOOLS[ask], LIMIT[ask]: limit}
        validator(whole)(scripted.ask(f"/v1/{path}", asked)[1])
        for name, data in scripted.stream(f"/v1/{path}", asked):
            assert name == data.get("type")
            if name != "ping":
                validator(event)(data)


def test_a_reply_and_its_results_sent_back_give_one_prompt_in_every_api(scripted):
    def check(ids):
        results = "".join(f"<tool>{call_id}{text}</s>" for call_id, text in zip(ids, ("rain", "noon"), strict=True))
        turns = f"<system>Be brief.</s><user>hello</s><assistant>{FULL_REPLY}</s>{results}<user>so?</s><assistant>"
        assert scripted.prompt == OFFER + turns and len(set(ids)) == 2
        return len(TOKENIZER.encode(scripted.prompt).ids)

    scripted.say(FULL_REPLY)
    more, texts = {"role": "user", "content": "so?"}, ("rain", "noon")

    first = chat(scripted, tools=CHAT_TOOLS)[1].choices[0].message
    ids = [call.id for call in first.tool_calls]
    results = [{"role": "tool", "tool_call_id": i, "content": text} for i, text in zip(ids, texts, strict=True)]
    history = [{"role": "system", "content": "Be brief."}, *HELLO, first.to_dict(), *results, more]
    usage = chat(scripted, messages=history, tools=CHAT_TOOLS)[1].usage
    assert usage.prompt_tokens == check(ids) and usage.completion_tokens == len(FULL_REPLY.encode()) + 1
    assert usage.completion_tokens_details.reasoning_tokens > len("Hm.")
    assert scripted.ask("/tokenize", {"messages": history, "tools": CHAT_TOOLS})[1]["count"] == usage.prompt_tokens

    output = response(scripted, tools=RESPONSE_TOOLS)[1].output
    ids = [item.call_id for item in output[2:]]
    results = [{"type": "function_call_output", "call_id": i, "output": t} for i, t in zip(ids, texts, strict=True)]
    asked = {"input": [*HELLO, *output, *results, more], "instructions": "Be brief.", "tools": RESPONSE_TOOLS}
    usage = response(scripted, **asked)[1].usage
    assert usage.input_tokens == check(ids) == scripted.client().responses.input_tokens.count(**asked).input_tokens

    for display in ("summarized", "omitted"):
        said, first = message(scripted, True, tools=MESSAGE_TOOLS, thinking={"type": "adaptive", "display": display})
        assert said.reasoning == ("" if display == "omitted" else "Hm.")
        ids = [block.id for block in first.content[2:]]
        results = [{"type": "tool_result", "tool_use_id": i, "content": t} for i, t in zip(ids, texts, strict=True)]
        turns = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}, more]
        asked = {"messages": turns, "system": "Be brief.", "tools": MESSAGE_TOOLS}
        usage = message(scripted, **asked)[1].usage
        counted = scripted.anthropic().messages.count_tokens(model="any", **asked)
        assert usage.input_tokens == check(ids) == counted.input_tokens


@each_api
@both_ways
def test_a_reply_cut_within_a_call(scripted, ask, stream):
    scripted.say(FULL_REPLY)
    limit = FULL_REPLY.encode().index(b'": "K')
    said, _ = ask(scripted, stream, tools=TOOLS[ask], **{LIMIT[ask]: limit})
    arguments = json.dumps({"INVALID_JSON": '{"city'}) if ask is message else '{"city'
    assert said == ("Hm.", "Sé", [("weather", arguments)], CUT[ask])


@both_ways
@pytest.mark.parametrize("arguments", ['{"a": NaN}', '{"a": 1e999}', '{"a": b}', '{"a": "\\ud800"}'])
def test_a_tools_input_is_always_strict_json(scripted, stream, arguments):
    scripted.say(f'<tool_call>\n{{"name": "now", "arguments": {arguments}}}\n</tool_call>')
    assert message(scripted, stream, tools=MESSAGE_TOOLS)[1].content[0].input == {"INVALID_JSON": arguments}


def test_a_tools_input_is_streamed_in_pieces_if_it_is_eager(scripted):
    scripted.say(FULL_REPLY)
    for eager in (False, True):
        tools = [tool | {"eager_input_streaming": eager} for tool in MESSAGE_TOOLS]
        events = scripted.stream("/v1/messages", {"messages": HELLO, "max_tokens": 300, "tools": tools})
        pieces = [data["delta"]["partial_json"] for _, data in events if "delta" in data and data.get("index") == 2]
        assert json.loads("".join(pieces)) == {"city": "Köln"} and (len(pieces) > 1) == eager


@pytest.mark.parametrize(
    ("ask", "choice"),
    [
        (chat, {"type": "function", "function": {"name": "weather"}}),
        (response, {"type": "function", "name": "weather"}),
        (response, {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]}),
        (message, {"type": "tool", "name": "weather"}),
        (message, {"type": "any", "disable_parallel_tool_use": True}),
    ],
)
def test_a_random_model_makes_the_call_that_is_forced(scripted, ask, choice):
    scripted.say([])
    tools = TOOLS[ask][:1] if choice["type"] == "any" else TOOLS[ask]
    extra = {"seed": 1, "chat_template_kwargs": {"enable_thinking": False}}
    single = {} if ask is message else {"parallel_tool_calls": False}
    said, _ = ask(scripted, True, tools=tools, tool_choice=choice, extra_body=extra, **single)
    ((name, arguments),) = said.calls
    assert (name, said.ending) == ("weather", CALLED[ask]) and json.loads(arguments)["city"] in ("Köln", "Oslo")


@pytest.mark.parametrize(
    ("ask", "asked"),
    [
        (chat, {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}}}),
        (response, {"text": {"format": {"type": "json_schema", "name": "a", "schema": CITY}}}),
        (message, {"output_config": {"format": {"type": "json_schema", "schema": CITY}}}),
    ],
)
def test_a_random_model_keeps_to_a_schema(scripted, ask, asked):
    scripted.say([])
    said, _ = ask(scripted, **asked, extra_body={"seed": 1, "chat_template_kwargs": {"enable_thinking": False}})
    assert json.loads(said.content) in ({"city": "Köln"}, {"city": "Oslo"}) and said.ending == ENDED[ask]


@each_api
def test_one_call_or_none_if_the_client_says_so(scripted, ask):
    scripted.say(FULL_REPLY)
    one, none = {"parallel_tool_calls": False}, "none"
    if ask is message:
        one, none = {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, {"type": "none"}
    assert ask(scripted, tools=TOOLS[ask], **one)[0][2:] == (CALLS[:1], CALLED[ask])
    assert ask(scripted, tools=TOOLS[ask], tool_choice=none)[0][2:] == ([], ENDED[ask])


def test_the_switches_for_reasoning_reach_the_template(scripted):
    scripted.say("a")
    off = "<s><user>hello</s><assistant><think>\n\n</think>\n\n"
    for ask, asked, prompt in (
        (chat, {"reasoning_effort": "low"}, "<effort>low<s><user>hello</s><assistant>"),
        (chat, {"reasoning_effort": "none"}, f"<effort>none{off}"),
        (response, {"reasoning": {"effort": "none"}}, f"<effort>none{off}"),
        (message, {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, f"<effort>high{off}"),
        (chat, {"extra_body": {"add_generation_prompt": False}}, "<s><user>hello</s>"),
    ):
        assert ask(scripted, **asked)[0].content == "a" and scripted.prompt == prompt


@both_ways
def test_a_prefilled_reply_is_continued_up_to_a_stop_sequence(scripted, stream):
    scripted.say(" is B. Next")
    turns = [*HELLO, {"role": "assistant", "content": "It"}]
    said, whole = message(scripted, stream, turns, stop_sequences=["x", ". N"])
    assert (said.content, said.ending, whole.stop_sequence) == (" is B", "stop_sequence", ". N")
    assert scripted.prompt == "<s><user>hello</s><assistant>It"
    assert chat(scripted, stream, turns, extra_body={"continue_final_message": True})[0].content == " is B. Next"
    assert scripted.prompt == "<s><user>hello</s><assistant>It"


@each_api
@both_ways
def test_an_empty_reply_still_has_its_text(scripted, ask, stream):
    scripted.say([END])
    said, whole = ask(scripted, stream)
    assert said == ("", "", [], ENDED[ask]) and (ask is not message or whole.content[0].text == "")


def test_what_claude_code_sends(scripted):
    scripted.say("ok")
    cached = {"cache_control": {"type": "ephemeral"}}
    stamp = "x-anthropic-billing-header: cc_version=2.1.101.e51; cc_entrypoint=cli; cch=a5145;"
    call = {"type": "tool_use", "id": "t1", "name": "now", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "t1", "is_error": True, "content": [{"type": "text", "text": "no"}]}
    whole = scripted.anthropic().beta.messages.create(
        model="claude-any",
        max_tokens=8000,
        system=[{"type": "text", "text": stamp}, {"type": "text", "text": "Code.", **cached}],
        messages=[
            {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b", **cached}]},
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, call]},
            {"role": "user", "content": [result]},
        ],
        tools=[MESSAGE_TOOLS[0], MESSAGE_TOOLS[1] | cached],
        metadata={"user_id": "u"},
        thinking={"type": "enabled", "budget_tokens": 7999},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        betas=["interleaved-thinking-2025-05-14"],
    )
    written = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    turns = f"<system>Code.</s><user>a\nb</s><assistant>{written}</s><tool>t1Error: no</s><assistant>"
    assert whole.content[0].text == "ok" and scripted.prompt == OFFER + turns


def test_what_codex_sends(scripted):
    written = '<tool_call>\n{"name": "mcp__clock__now", "arguments": {}}\n</tool_call>'
    scripted.say(written)
    asked = {
        "tools": [{"type": "namespace", "name": "mcp__clock", "description": "", "tools": RESPONSE_TOOLS[1:]}],
        "reasoning": {"summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "prompt_cache_key": "k",
    }
    developer = {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Go."}]}
    (call,) = response(scripted, True, [developer, *HELLO], **asked)[1].output
    assert (call.namespace, call.name) == ("mcp__clock", "now")
    replayed = {key: getattr(call, key) for key in ("type", "call_id", "namespace", "name", "arguments")}
    sealed = {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "x"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": [{"type": "input_text", "text": "9"}]}
    response(scripted, True, [developer, *HELLO, sealed, replayed, result], **asked)
    assert scripted.prompt.endswith(
        f"<system>Go.</s><user>hello</s><assistant>{written}</s><tool>{call.call_id}9</s><assistant>"
    )


@each_api
def test_a_prompt_that_is_too_long_is_refused_before_the_stream(scripted, ask):
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as caught:
        ask(scripted, True, [{"role": "user", "content": "a" * CONTEXT}])
    caught.match(f"maximum context length is {CONTEXT} tokens")
    assert caught.value.response.json()["error"]["code"] == "context_length_exceeded"


def test_a_message_may_run_into_the_end_of_the_context_and_any_length_can_be_counted(scripted):
    scripted.say("a" * 100)
    said, whole = message(scripted, messages=[{"role": "user", "content": "a" * (CONTEXT - 50)}])
    assert said.ending == "model_context_window_exceeded"
    assert whole.usage.input_tokens + whole.usage.output_tokens == CONTEXT
    for length, status in ((100_000, 200), (1_100_000, 400)):
        got, body = scripted.ask("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": "a" * length}]})
        assert got == status and (status == 400 or body["input_tokens"] > length)


@each_api
def test_logits_that_are_not_finite_are_an_error_and_never_an_ending(scripted, ask):
    failures = (openai.InternalServerError, anthropic.InternalServerError)
    for stream, script in ((False, [70, NOT_FINITE]), (True, [NOT_FINITE])):
        scripted.say(script)
        with pytest.raises(failures, match="NaN"):
            ask(scripted, stream)
    scripted.say([70, NOT_FINITE])
    with pytest.raises((openai.APIError, anthropic.APIError), match="NaN") as caught:
        ask(scripted, True)
    assert not isinstance(caught.value, failures)
