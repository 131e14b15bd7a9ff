import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.checkpoints import BOS, EOS, tokenizer
from support.serving import Server, events, wait_until

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's view of /v1/completions

HELLO = [{"role": "user", "content": "hello"}]
ENDLESS = {"ignore_eos": True}


@pytest.fixture(scope="module")
def client(server):
    return server.client()


def test_models_and_health(server, client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("tiny", 512)]
    assert client.models.retrieve("tiny").id == "tiny"
    assert server.ask("/health")[0] == 200


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.8, "top_p": 0.9, "seed": 3}])
def test_a_chat_is_the_same_whole_streamed_and_from_python(client, engine, sampling):
    want = engine.generate(HELLO, max_tokens=40, ignore_eos=True, **sampling)
    asked = {"model": "any", "messages": HELLO, "max_completion_tokens": 40, "extra_body": ENDLESS, **sampling}
    whole = client.chat.completions.create(**asked)
    *chunks, last = client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert whole.choices[0].message.content == "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == want
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 40 + ["length"]
    assert chunks[0].choices[0].delta.role == whole.choices[0].message.role == "assistant"
    prompt = len(tokenizer().encode("<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n").ids)
    assert last.choices == []
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt, 40, prompt + 40)
    for reply, kind in ((whole, openai.types.chat.ChatCompletion), (chunks[0], openai.types.chat.ChatCompletionChunk)):
        kind.model_validate(reply.to_dict())


def test_completions_take_text_ids_and_lists_of_either(client, engine):
    texts = ["hello", "the other one " * 12]
    ids = [[BOS, *tokenizer().encode(text).ids] for text in texts]
    want = [engine.generate(text, max_tokens=16, temperature=0, ignore_eos=True) for text in texts]
    asked = {"model": "tiny", "temperature": 0, "extra_body": ENDLESS}
    for prompt, count in ((texts[0], 1), (ids[0], 1), (texts, 2), (ids, 2)):
        whole = client.completions.create(prompt=prompt, **asked)
        assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(want[:count]))
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (sum(map(len, ids[:count])), 16 * count)
        pieces = [chunk.choices[0] for chunk in client.completions.create(prompt=prompt, stream=True, **asked)]
        assert ["".join(piece.text for piece in pieces if piece.index == i) for i in range(count)] == want[:count]


def test_a_stop_string_ends_one_prompt_of_several(client):
    asked = {"model": "tiny", "prompt": ["hello", "w"], "seed": 1, "max_tokens": 60, "extra_body": ENDLESS}
    first, second = (choice.text for choice in client.completions.create(**asked).choices)
    stop = first[10:16]
    choices = client.completions.create(**asked, stop=[stop]).choices
    want = [(first[: first.index(stop)], "stop"), (second, "length")]
    assert [(choice.text, choice.finish_reason) for choice in choices] == want
    pieces = [chunk.choices[0] for chunk in client.completions.create(**asked, stop=stop, stream=True)]
    assert "".join(piece.text for piece in pieces if piece.index == 0) == want[0][0]


def test_the_end_token_stops_a_reply_unless_it_is_ignored(server):
    def reply(seed, **more):
        asked = {"prompt": [1], "temperature": 50, "seed": seed, "max_tokens": 500, **more}
        body = server.ask("/v1/completions", asked)[1]
        return body["choices"][0]["text"], body["choices"][0]["finish_reason"], body["usage"]["completion_tokens"]

    seed, stopped = next((seed, got) for seed in range(20) if (got := reply(seed))[1] == "stop")
    text, finish, count = reply(seed, ignore_eos=True)
    assert stopped[2] < 500 and (finish, count) == ("length", 500) and text.startswith(stopped[0].rstrip("\ufffd"))
    assert reply(seed, ignore_eos=True, stop_token_ids=[EOS]) == stopped


def test_eight_clients_at_once_get_what_each_gets_alone(client):
    def reply(index):
        messages = [{"role": "user", "content": f"number {index} " * (1 + 2 * index)}]
        sampling = {"temperature": index % 2, "seed": index}
        stream = client.chat.completions.create(
            model="tiny", messages=messages, max_tokens=100, stream=True, extra_body=ENDLESS, **sampling
        )
        return "".join(chunk.choices[0].delta.content or "" for chunk in stream)

    alone = [reply(index) for index in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(reply, range(8))) == alone
    assert len(set(alone)) == 8


def test_a_prompt_is_never_cut(server, client):
    for length, max_tokens in ((512, None), (5000, 1), (500, 13)):
        with pytest.raises(openai.BadRequestError, match="maximum context length is 512 tokens") as caught:
            client.completions.create(model="tiny", prompt=[1] * length, max_tokens=max_tokens, stream=True)
        assert caught.value.code == "context_length_exceeded"
    for text in ("a b " * 4000, "a b " * 1_000_000):
        for path, asked in (("", {"prompt": text}), ("chat/", {"messages": [{"role": "user", "content": text}]})):
            assert server.ask(f"/v1/{path}completions", asked)[1]["error"]["code"] == "context_length_exceeded"
    assert server.ask("/v1/completions", {"prompt": [1] * 511})[1]["usage"]["total_tokens"] == 512
    assert server.ask("/v1/chat/completions", {"messages": HELLO, **ENDLESS})[1]["usage"]["total_tokens"] == 512


@pytest.mark.parametrize(
    ("field", "values"),
    {
        "prompt": [None, 5, [], [[]], [320], [-1], [1.5], [True], [1, "a"], ["a", 1], {"a": 1}, ["a"] * 1025],
        "max_tokens": [0, -1, 1.5, "5", True, 10**4300 - 1],
        "temperature": [-1, "hot", float("nan"), float("inf"), 10**400, [1]],
        "top_p": [-0.1, 1.1],
        "top_k": [-2, 0.5],
        "seed": [1.5, 2**64, "1"],
        "stop": [5, [5], ["a"] * 65, "a" * 1025],
        "stream": ["yes"],
        "stream_options": [True],
        "ignore_eos": ["false"],
        "stop_token_ids": [5, [320]],
        "model": [5],
        "n": [0, 129, "2"],
        "best_of": [2],
        "logprobs": [-1, 21, True],
        "echo": ["yes"],
        "min_p": [-0.1, 1.1],
        "min_tokens": [-1, 17],
        "frequency_penalty": [2.5, float("nan")],
        "presence_penalty": [-2.5],
        "repetition_penalty": [0],
        "repeat_penalty": [0],
        "logit_bias": [{"320": 1}, {"-1": 1}, {"a": 1}, {"9" * 5000: 1}, {"5": 101}, {"5": float("nan")}, [5], "5"],
        "cache_salt": [5, "a" * 1025],
        "guided_json": ["{", 5, {"type": "text"}, {"description": "a" * 200_000}],
        "guided_regex": ["(", 5],
        "guided_choice": [[], "a"],
        "guided_grammar": ['root ::= "a"'],
        "prompt_logprobs": [1],
        "tools": [[{"type": "function"}]],
        "tool_choice": ["required"],
        "top_a": [0.5],
        "max_new_tokens": [5],
        "stop_sequences": [["a"]],
        "system": ["Answer in French."],
        "enable_thinking": [False],
        "messages": [HELLO],
        "response_format": [{"type": "json_schema"}, "json"],
    }.items(),
)
def test_a_bad_or_unsupported_value_is_a_400_that_names_its_field(server, field, values):
    for value in values:
        status, body = server.ask("/v1/completions", {"prompt": "a", "stream": True, field: value})
        assert (status, body["error"]["param"], body["error"]["type"]) == (400, field, "invalid_request_error"), value


@pytest.mark.parametrize(
    "messages",
    [
        None,
        [],
        "hello",
        ["hello"],
        [{"content": "a"}],
        [{"role": ["user"], "content": "a"}],
        [{"role": "user"}],
        [{"role": "user", "content": "\ud800"}],
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}],
        [{"role": "function", "content": "a"}],
    ],
)
def test_bad_messages_are_a_400(server, messages):
    assert server.ask("/v1/chat/completions", {"messages": messages})[0] == 400


def test_neutral_values_are_accepted_and_unknown_fields_are_logged(server):
    neutral = {"n": 1, "logprobs": False, "presence_penalty": 0.0, "tools": [], "logit_bias": None, "stop": [""]}
    neutral |= {"response_format": {"type": "text"}, "top_k": -1, "user": "u", "max_tokens": 2.0, "colour": "red"}
    neutral |= {"top_a": 0, "stop_sequences": []}
    assert server.ask("/v1/chat/completions", {"messages": HELLO, **neutral, **ENDLESS})[0] == 200
    wait_until(lambda: "finish=length ignored=['colour']" in server.log)


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        ("/v1/completions", b"{", {}, 400),
        ("/v1/completions", b"", {}, 400),
        ("/v1/completions", b"\xff\xfe\xff", {}, 400),
        ("/v1/completions", b"[]", {}, 400),
        pytest.param("/v1/completions", b"[" * 100_000, {}, 400, id="deep"),
        ("/v1/completions", b"", {"Content-Length": str(17 << 20)}, 413),
        ("/v1/completions", b"plain", {"Content-Encoding": "gzip"}, 400),
        ("/v1/completions", None, {}, 405),
        ("/v1/embeddings", b"{}", {}, 404),
        ("/v1/responses", b"{}", {}, 400),
    ],
)
def test_a_bad_request_gets_the_error_shape(server, path, body, headers, status):
    got, reply = server.ask(path, body, headers)
    assert got == status and set(reply["error"]) == {"message", "type", "param", "code"}


def test_a_client_that_expects_100_continue_is_not_kept_waiting(server):
    body = json.dumps({"prompt": "a"}).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(head.encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        connection.sendall(body)
        assert connection.recv(100).startswith(b"HTTP/1.1 200")


def test_a_stream_is_server_sent_events_with_usage_only_if_asked(server):
    response = server.send("/v1/completions", {"prompt": "a", "stream": True, **ENDLESS}).getresponse()
    chunks = events(response)
    assert response.headers["Content-Type"] == "text/event-stream"
    assert len(chunks) == 16 and not any("usage" in chunk for chunk in chunks)


def test_api_key_served_name_and_a_model_without_a_template(without_template, monkeypatch):
    monkeypatch.setenv("QRUN_API_KEY", "secret\n")
    with Server(without_template, "--served-model-name", "org/base", "--threads", 1) as server:
        assert server.ask("/health")[0] == 200
        assert server.ask("/v1/models")[0] == 401
        with pytest.raises(openai.AuthenticationError):
            server.client("wrong").completions.create(model="org/base", prompt="a")
        client = server.client("secret")
        assert client.completions.create(model="org/base", prompt="a").model == "org/base"
        assert client.models.retrieve("org/base").id == "org/base"
        with pytest.raises(openai.NotFoundError, match="org/base"):
            client.completions.create(model="other", prompt="a")
        with pytest.raises(openai.BadRequestError, match=r"no chat template.*/v1/completions"):
            client.chat.completions.create(model="org/base", messages=HELLO)
        assert "secret" not in server.log


IMAGE = [{"role": "user", "content": [{"type": "image"}]}]
BAD_SCHEMA = {"type": "json_schema", "schema": {"type": "text"}}


@pytest.mark.parametrize(
    ("path", "asked", "param"),
    [
        ("chat/completions", {"top_logprobs": 2}, "top_logprobs"),
        ("chat/completions", {"logprobs": 1}, "logprobs"),
        ("chat/completions", {"echo": True}, "echo"),
        ("chat/completions", {"reasoning_effort": "much"}, "reasoning_effort"),
        ("chat/completions", {"tool_choice": "required"}, "tool_choice"),
        ("chat/completions", {"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ("chat/completions", {"structured_outputs": {"grammar": "a"}}, "structured_outputs.grammar"),
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ("responses", {"tools": [{"type": "function"}]}, "tools[0].name"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        ("responses", {"input": IMAGE}, "input[0].content[0].type"),
        ("responses", {"input": [{"role": "user"}]}, "input[0].content"),
        ("responses", {"input": []}, "input"),
        ("responses", {"text": {"format": BAD_SCHEMA}}, "text.format"),
        ("responses", {"metadata": {"a": float("nan")}}, None),
        ("responses", {"background": True}, "background"),
        ("responses", {"truncation": "auto"}, "truncation"),
        ("responses", {"max_tokens": 5}, "max_tokens"),
        ("responses", {"n": 2}, "n"),
        ("messages", {"max_tokens": None}, "max_tokens"),
        ("messages", {"messages": []}, "messages"),
        ("messages", {"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ("messages", {"messages": IMAGE}, "messages[0].content[0].type"),
        ("messages", {"system": 5}, "system"),
        ("messages", {"stop_sequences": [5]}, "stop_sequences"),
        ("messages", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ("messages", {"tools": [{"name": "a b", "input_schema": {}}]}, "tools[0].name"),
        ("messages", {"tool_choice": {"type": "tool", "name": "a"}}, "tool_choice"),
        ("messages", {"output_config": {"format": BAD_SCHEMA}}, "output_config.format"),
        ("messages", {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
    ],
)
def test_a_bad_request_is_a_400_in_its_apis_shape(scripted, path, asked, param):
    usual = {"input": "a"} if path == "responses" else {"messages": HELLO, "max_tokens": 5}
    status, body = scripted.ask(f"/v1/{path}", usual | {"stream": True} | asked)
    assert (status, body["error"]["type"], body["error"]["param"]) == (400, "invalid_request_error", param)
    assert body.get("type") == ("error" if path == "messages" else None)


def test_a_reader_that_stalls_is_dropped(scripted):
    scripted.say("a")
    body = json.dumps({"input": "a", "stream": True, "metadata": {"repeated": "a" * (12 << 20)}}).encode()
    with socket.create_connection(("127.0.0.1", scripted.port), timeout=60) as connection:
        connection.sendall(b"POST /v1/responses HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % len(body) + body)
        wait_until(lambda: "/v1/responses 499" in scripted.log)
    assert scripted.client().responses.create(model="any", input="a").output_text == "a"
