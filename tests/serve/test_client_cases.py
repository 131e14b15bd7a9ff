"""Requests and replies that cross the seams between the routes, the templates and the parsers."""

import json

import pytest

from qrun._server import chat, completions, messages, responses, tokens
from qrun._server.calls import Model
from qrun._server.errors import ApiError
from qrun._server.fields import Fields
from qrun._text.chat import read_chat
from qrun._text.matcher import Grammars
from qrun._text.parser import Parser
from support.chat_templates import EOS, TEMPLATES, byte_level, deepseek, make_codec, sentencepiece

HELLO = [{"role": "user", "content": "hello"}]
TOOLS = [{"type": "function", "function": {"name": "now"}}]
OBJECT = '{"name": "now", "arguments": {}}'
CALLS = {
    "hermes": f"<tool_call>\n{OBJECT}\n</tool_call>",
    "qwen_xml": "<tool_call>\n<function=now>\n</function>\n</tool_call>",
    "mistral_list": f"[TOOL_CALLS][{OBJECT}]",
    "mistral_args": "[TOOL_CALLS]now[ARGS]{}",
    "phi4_mini": f"<|tool_call|>[{OBJECT}]<|/tool_call|>",
    "deepseek_v31": deepseek("<calls begin><call begin>now<sep>{}<call end><calls end>"),
}


def make_model(folder, template=TEMPLATES["hermes"], tokenizer=None):
    tokenizer = tokenizer or byte_level()
    return Model("any", False, make_codec(folder, template, tokenizer), 512, tokenizer.get_vocab_size())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("cases"))


def parses(folder, name, text, **options):
    """The content and the number of calls, for the text cut at each place."""
    asked = {"tools": TOOLS, "variables": {"enable_thinking": False}, **options}
    expected = read_chat(make_codec(folder, TEMPLATES[name]), HELLO, **asked).expected
    found = set()
    for cut in range(len(text) + 1):
        parser = Parser(expected)
        parser.feed(text[:cut])
        parser.feed(text[cut:], last=True)
        found.add(("".join(parser.output.content), len(parser.output.calls)))
    return found


@pytest.mark.parametrize("name", CALLS)
def test_words_on_both_sides_of_calls_stay_apart(tmp_path, name):
    assert parses(tmp_path, name, f"One{CALLS[name]}\n{CALLS[name]}\n\ntwo") == {("One\n\ntwo", 2)}
    assert parses(tmp_path, name, f"One{CALLS[name]}\n") == {("One", 1)}
    assert parses(tmp_path, name, f"One{CALLS[name]} {CALLS[name][:14]}") == {(f"One {CALLS[name][:14]}", 1)}


@pytest.mark.parametrize("name", ["hermes", "mistral_list", "phi4_mini"])
@pytest.mark.parametrize("extra", ['"why": 1', '"arguments": {}', '"name": "now"'])
def test_a_flawed_first_call_is_still_the_only_one(tmp_path, name, extra):
    text = CALLS[name].replace("{}", "{}, " + extra) + CALLS[name]
    assert parses(tmp_path, name, text, parallel_tool_calls=False) == {("", 1)}


def test_a_long_list_of_choices_works_under_the_name_that_clients_use(model):
    choices = [f"{number}x" for number in range(10_001)]
    (request,) = completions.read(Fields({"prompt": "a", "guided_choice": choices}), model).call.requests
    matcher = Grammars(model.codec, model.vocabulary).matcher(request.grammar, [EOS])
    for token in [*model.codec.encode(choices[-1]), EOS]:
        assert matcher.mask()[token // 32] >> token % 32 & 1
        matcher.advance(token)


@pytest.mark.parametrize("seed", [-5, 7, 2**64 - 2])
def test_each_choice_is_its_own_seed_alone(server, seed):
    def texts(**asked):
        status, body = server.ask("/v1/completions", {"prompt": [5], "temperature": 100, "max_tokens": 6, **asked})
        assert status == 200
        return [choice["text"] for choice in body["choices"]]

    assert texts(seed=seed, n=2) == texts(seed=seed) + texts(seed=seed + 1)


@pytest.mark.parametrize("tokenizer", [byte_level, sentencepiece])
@pytest.mark.parametrize("stream", [False, True])
def test_an_echo_that_ends_within_a_character_has_it_once(tmp_path, tokenizer, stream):
    model = make_model(tmp_path, tokenizer=(made := tokenizer()))
    ids = made.encode("a€€ a", add_special_tokens=False).ids
    for cut in range(1, len(ids)):
        answer = completions.read(Fields({"prompt": ids[:cut], "echo": True, "stream": stream}), model)
        chunks = [answer.add(0, token, None, None).removeprefix("data: ") for token in ids[cut:]]
        bodies = chunks if stream else [answer.whole()]
        assert "".join(json.loads(body)["choices"][0]["text"] for body in bodies) == made.decode(ids)


def test_neighbouring_user_messages_are_joined_only_if_roles_must_alternate(tmp_path):
    plain = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    check = "{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('Alternate') }}{% endif %}"
    sent = [{"role": role, "content": text} for role, text in zip(["user", "user", "assistant"], "abc", strict=True)]
    for template, want in ((plain, "<user>a<user>b"), (plain.replace("<", check + "<"), "<user>a\n\nb")):
        model = make_model(tmp_path, template)
        (request,) = responses.read(Fields({"input": sent}), model).call.requests
        assert model.codec.decode(request.prompt) == want + "<assistant>c"


@pytest.mark.parametrize(
    ("read", "body", "names"),
    [
        (chat.read, {"messages": HELLO}, ["instructions", "text", "output_config", "output_format"]),
        (completions.read, {"prompt": "a"}, ["instructions", "text", "output_config", "output_format"]),
        (responses.read, {"input": "a"}, ["output_config", "output_format"]),
        (messages.read, {"messages": HELLO, "max_tokens": 1}, ["instructions", "text", "parallel_tool_calls"]),
        (tokens.tokenize, {"prompt": "a"}, ["add_special"]),
        (tokens.tokenize, {"content": "a"}, ["add_special_tokens"]),
    ],
)
def test_another_apis_name_for_a_field_is_not_ignored(model, read, body, names):
    for name in names:
        with pytest.raises(ApiError) as error:
            read(Fields(body | {name: False if name == "parallel_tool_calls" else {"a": "b"}}), model)
        assert (error.value.status, error.value.param) == (400, name)
