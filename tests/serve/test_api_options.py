"""What vLLM's and llama.cpp's clients ask beyond a plain reply, checked against the model's logits."""

import json
import re

import numpy as np
import pytest

from support.checkpoints import BOS, EOS, SPECIALS, TEMPLATE, tokenizer
from support.serving import MARGIN, Server

pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's view of /v1/completions

HELLO = [{"role": "user", "content": "hello"}]
TEXT = "hello thé other"
IDS = [BOS, *tokenizer().encode(TEXT).ids]


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits.astype(np.float64), axis=-1, keepdims=True)


def complete(server, **asked):
    status, body = server.ask("/v1/completions", {"prompt": TEXT, "ignore_eos": True, **asked})
    assert status == 200, body
    return body["choices"]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_prompts_as_lm_eval_asks(server, engine, max_tokens):
    prompts = [IDS, IDS * 8, IDS[:1]]
    asked = {"prompt": prompts, "echo": True, "logprobs": 2, "max_tokens": max_tokens, "temperature": 0, "n": 2}
    whole = server.client().completions.create(model="tiny", **asked, extra_body={"ignore_eos": True})
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (sum(map(len, prompts)), 6 * max_tokens)
    assert [(choice.index, choice.finish_reason) for choice in whole.choices] == [(i, "length") for i in range(6)]
    for choice in whole.choices:
        ids, got = prompts[choice.index // 2], choice.logprobs
        want = log_softmax(engine.logits(ids))
        chosen = [*want[np.arange(len(ids) - 1), ids[1:]], *[want[-1].max()] * max_tokens]
        assert got.token_logprobs[0] is got.top_logprobs[0] is None
        assert got.token_logprobs[1:] == pytest.approx(chosen, abs=MARGIN / 2)
        for name, value, top, row in zip(got.tokens[1:], chosen, got.top_logprobs[1:], want, strict=False):
            assert list(top.values())[:2] == pytest.approx(np.sort(row)[:-3:-1], abs=MARGIN / 2)
            assert top[name] == pytest.approx(value, abs=MARGIN / 2)
        assert choice.text.startswith(tokenizer().decode(ids, skip_special_tokens=False))


def test_an_echo_has_its_offsets_and_is_the_same_streamed(server):
    asked = {"prompt": TEXT, "echo": True, "logprobs": 0, "max_tokens": 3, "logit_bias": {IDS[1]: 100}}
    (whole,) = complete(server, **asked)
    got = whole["logprobs"]
    assert whole["text"] == TEXT + "hello" * 3 and got["tokens"][0] == SPECIALS[0] and "bytes:\\xc3" in got["tokens"]
    for name, offset in zip(got["tokens"][1:], got["text_offset"][1:], strict=True):
        assert name.startswith("bytes:") or whole["text"].startswith(name, offset)
    chunks = [chunk["choices"][0] for _, chunk in server.stream("/v1/completions", asked)]
    assert "".join(chunk["text"] for chunk in chunks) == whole["text"]
    assert {key: [each for chunk in chunks for each in chunk["logprobs"][key]] for key in got} == got


def test_a_prompt_that_is_only_scored_may_fill_the_context(server):
    assert complete(server, prompt=[1] * 512, echo=True, max_tokens=0)[0]["text"] == '"' * 512
    for prompt, param in (([1] * 513, "prompt"), ([[1] * 512] * 200, "logprobs")):
        status, body = server.ask("/v1/completions", {"prompt": prompt, "echo": True, "max_tokens": 0, "logprobs": 20})
        assert (status, body["error"]["param"]) == (400, param)


def test_a_chats_logprobs_are_the_models_own_and_spell_its_text(server, engine):
    asked = {"model": "tiny", "messages": HELLO, "max_tokens": 8, "seed": 1, "logprobs": True, "top_logprobs": 3}
    asked |= {"temperature": 0.5, "extra_body": {"ignore_eos": True, "top_k": 3, "cache_salt": "whole"}}
    choice = server.client().chat.completions.create(**asked).choices[0]
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == choice.message.content
    want = np.sort(log_softmax(engine.logits(server.ask("/tokenize", {"messages": HELLO})[1]["tokens"]))[-1])
    assert [top.logprob for top in entries[0].top_logprobs] == pytest.approx(want[:-4:-1], abs=MARGIN / 2)
    assert all((each.token, each.logprob) in [(t.token, t.logprob) for t in each.top_logprobs] for each in entries)
    asked["extra_body"]["cache_salt"] = "streamed"
    chunks = list(server.client().chat.completions.create(**asked, stream=True))
    assert [chunk.choices[0].logprobs.content[0] for chunk in chunks[:-1]] == entries


def test_each_of_n_choices_is_what_the_next_seed_gives(server):
    alone = [complete(server, seed=seed, max_tokens=6)[0]["text"] for seed in (5, 6, 7)]
    assert [choice["text"] for choice in complete(server, seed=5, n=3, max_tokens=6)] == alone
    assert len({choice["text"] for choice in complete(server, n=8)}) == 8
    options = {"include_usage": True, "continuous_usage_stats": True}
    asked = {"messages": HELLO, "n": 2, "max_tokens": 3, "ignore_eos": True, "stream_options": options}
    chunks = [chunk for _, chunk in server.stream("/v1/chat/completions", asked)]
    assert sorted(c["choices"][0]["index"] for c in chunks[:-1] if "role" in c["choices"][0]["delta"]) == [0, 1]
    assert list(dict.fromkeys(chunk["usage"]["completion_tokens"] for chunk in chunks)) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    "asked", [{"repetition_penalty": 0.2}, {"repeat_penalty": 0.2}, {"frequency_penalty": -2}, {"presence_penalty": -2}]
)
def test_a_penalty_changes_greedy_choices(server, engine, asked):
    ids, options = list(IDS), {name.replace("repeat", "repetition"): value for name, value in asked.items()}
    for _ in range(8):
        logits, factor = engine.logits(ids)[-1].astype(np.float64), options.get("repetition_penalty", 1)
        logits[ids] = np.where(logits[ids] > 0, logits[ids] / factor, logits[ids] * factor)
        counts = np.bincount(ids[len(IDS) :], minlength=len(logits))
        logits -= counts * options.get("frequency_penalty", 0) + (counts > 0) * options.get("presence_penalty", 0)
        ids.append(int(logits.argmax()))
    want = tokenizer().decode(ids[len(IDS) :])
    assert complete(server, temperature=0, max_tokens=8, **asked)[0]["text"] == want
    assert engine.generate(TEXT, 8, 0, ignore_eos=True, **options) == want != engine.generate(TEXT, 8, 0)


def test_min_p_and_min_tokens(server):
    assert complete(server, min_p=1, temperature=5) == complete(server, temperature=0)
    for least in (0, 5):
        body = server.ask("/v1/completions", {"prompt": TEXT, "logit_bias": [[EOS, 100]], "min_tokens": least})[1]
        assert (body["choices"][0]["finish_reason"], body["usage"]["completion_tokens"]) == ("stop", least + 1)


@pytest.mark.parametrize(
    ("asked", "pattern"),
    [
        ({"guided_regex": "[a-c]{3}!"}, "[a-c]{3}!"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_json": json.dumps({"type": "boolean"})}, "true|false"),
        ({"json_schema": {"type": "null"}}, "null"),
        ({"structured_outputs": {"regex": "x{4}"}}, "xxxx"),
        ({"structured_outputs": {"json": {"const": 7}}, "response_format": {"type": "text"}}, "7"),
    ],
)
def test_vllms_and_llama_cpps_constraints(server, asked, pattern):
    assert re.fullmatch(pattern, complete(server, **asked)[0]["text"])
    body = server.ask("/v1/chat/completions", {"messages": HELLO, **asked})[1]
    assert re.fullmatch(pattern, body["choices"][0]["message"]["content"])


def test_every_api_reports_cached_tokens_and_a_salt_keeps_them_apart(server):
    messages, client = [{"role": "user", "content": "remember this, " * 20}], server.client()

    def chat(salt, n=1):
        asked = {"model": "tiny", "messages": messages, "max_tokens": 1, "n": n, "extra_body": {"cache_salt": salt}}
        return client.chat.completions.create(**asked).usage

    assert chat("", n=3).prompt_tokens_details.cached_tokens == chat("other").prompt_tokens_details.cached_tokens == 0
    usage = chat("")
    total, cached = usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens
    assert total / 2 < cached < total
    usage = client.responses.create(model="tiny", input=messages, max_output_tokens=1).usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (total, cached)
    with server.anthropic().messages.stream(model="tiny", messages=messages, max_tokens=1) as stream:
        usage = stream.get_final_message().usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (total - cached, cached)
    asked = {"model": "tiny", "messages": messages, "max_tokens": 0, "extra_body": {"cache_salt": "warm"}}
    warming = server.anthropic().messages.create(**asked)
    assert (warming.content, warming.stop_reason, warming.usage.output_tokens) == ([], "max_tokens", 0)
    assert chat("warm").prompt_tokens_details.cached_tokens == cached


def test_the_tokenizers_routes(server):
    assert server.ask("/tokenize", {"prompt": TEXT})[1]["tokens"] == IDS
    for asked in ({"prompt": TEXT, "add_special_tokens": False}, {"content": TEXT}):
        assert server.ask("/tokenize", asked)[1]["tokens"] == IDS[1:]
    assert server.ask("/detokenize", {"tokens": IDS})[1]["prompt"] == SPECIALS[0] + TEXT
    info = server.ask("/tokenizer_info")[1]
    assert (info["bos_token"], info["eos_token"], info["chat_template"]) == (SPECIALS[0], SPECIALS[2], TEMPLATE)
    for path, asked in (("/tokenize", {}), ("/tokenize", {"prompt": [1]}), ("/detokenize", {"tokens": [-1]})):
        assert server.ask(path, asked)[0] == 400
    plain = complete(server, add_special_tokens=False, temperature=0)
    assert plain == complete(server, prompt=IDS[1:], temperature=0) != complete(server, temperature=0)


def headers_of(server, method, path, body=None, **headers):
    connection = server.send(path, body, {name.replace("_", "-"): value for name, value in headers.items()}, method)
    response = connection.getresponse()
    connection.close()
    return response.status, response.headers


def test_other_origins_get_nothing_by_default(server):
    origin = {"Origin": "http://localhost:3000"}
    status, headers = headers_of(server, "OPTIONS", "/v1/completions", **origin, Access_Control_Request_Method="POST")
    assert status == 403 and "Access-Control-Allow-Origin" not in headers
    assert "Access-Control-Allow-Origin" not in headers_of(server, "GET", "/v1/models", **origin)[1]


def test_keys_origins_and_a_server_without_a_prefix_cache(artifact):
    import anthropic

    flags = ("--api-key", "k", "--allowed-origins", '["http://LOCALHOST:3000/"]', "--no-enable-prefix-caching")
    with Server(artifact, "--threads", 1, "--kv-cache-memory-bytes", "1MiB", *flags) as server:
        for path, kind in (("/", "text/html"), ("/metrics", "text/plain")):
            status, headers = headers_of(server, "GET", path)
            assert status == 200 and headers["Content-Type"].startswith(kind)
        assert server.ask("/tokenizer_info")[0] == server.ask("/tokenize", {"prompt": "a"})[0] == 401
        asked = {"model": "tiny", "messages": [{"role": "user", "content": "again " * 40}], "max_tokens": 1}
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            server.anthropic("wrong").messages.create(**asked)
        client = server.anthropic("k")
        assert [client.messages.create(**asked).usage.cache_read_input_tokens for _ in range(2)] == [0, 0]
        assert [model.display_name for model in client.models.list()] == ["tiny"]

        ours, allow = "http://localhost:3000", "Access-Control-Allow-Origin"
        preflight = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "x-api-key"}
        status, headers = headers_of(server, "OPTIONS", "/v1/messages", Origin=ours, **preflight)
        assert (status, headers[allow], headers["Access-Control-Allow-Headers"]) == (204, ours, "x-api-key")
        assert headers_of(server, "OPTIONS", "/v1/messages", Origin=ours + "0", **preflight)[0] == 403
        for key, stream, want in (("k", True, 200), ("k", False, 200), ("", True, 401)):
            body = asked | {"stream": stream}
            status, headers = headers_of(server, "POST", "/v1/messages", body, Origin=ours, X_Api_Key=key)
            assert (status, headers[allow]) == (want, ours)
