"""Grammars, walked at random through their masks. Pydantic and `re` judge what comes out."""

import json
import os
import random
import re
import socket
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict, Field

from qrun._options import BadValue
from qrun._text import schemas
from qrun._text.chat import read_chat
from qrun._text.grammar import MOST_SPACE, read_constraint, text_grammar
from qrun._text.matcher import GrammarFailed, Grammars
from support.chat_templates import EOS, OTHER_EOS, TEMPLATES, deepseek, make_codec, three_codecs


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Place(Strict):
    floor: Annotated[int, Field(ge=-2, le=40)]
    inside: "Place | None" = None


class Weather(Strict):
    city: str
    code: Annotated[str, Field(pattern="^[0-9]{2}$")]
    unit: Literal["c", "1"] | None = None
    exact: bool = False
    place: Place
    tags: Annotated[list[Literal["a", "b"]], Field(max_length=2)] = []


class Nothing(Strict):
    pass


MODELS = {"weather": Weather, "weather_now": Nothing}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": Weather.model_json_schema()}},
    {"type": "function", "function": {"name": "weather_now"}},
]
STRICT_TOOLS = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]
SEEDS = int(os.environ.get("QCOMPILE_GRAMMAR_SEEDS", "1"))  # walks of each grammar with each tokenizer
QUESTION = [{"role": "user", "content": "Well?"}]
ENDS = frozenset([EOS, OTHER_EOS])


def schema_format(schema):
    return read_constraint({"type": "json_schema", "json_schema": {"name": "x", "schema": schema}})


def named(name):
    return {"type": "function", "function": {"name": name}}


class Model:
    def __init__(self, codec, extra=0):
        self.codec = codec
        self.width = codec._tokenizer.get_vocab_size() + extra
        self.grammars = Grammars(codec, self.width)

    def allowed(self, matcher, **options):
        mask = matcher.mask(**options)
        assert mask.dtype == np.uint32 and mask.shape == ((self.width + 31) // 32,)
        return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()

    def walk(self, chat, seed):
        """Any allowed token, but often one that gets out of free text."""
        matcher, reply, chance = (
            self.grammars.matcher(chat.grammar, ENDS),
            chat.reply(),
            random.Random(f"{seed} {self.width}"),
        )
        exits = [
            "</think>",
            "[/THINK]",
            "</parameter>",
            "<|end|>",
            '"',
            "}",
            "</s>",
            chat.expected.form.trigger if chat.expected.form else "]",
        ]
        wish = []
        for _ in range(3000):
            allowed = self.allowed(matcher)
            if not wish and chance.random() < 0.5:
                wish = self.codec._tokenizer.encode("." + chance.choice(exits)).ids[-20:]
                wish = wish[1 if self.codec.pieces.within(wish[0]) == b"." else 2 :]
            token, wish = (wish[0], wish[1:]) if wish and wish[0] in allowed else (chance.choice(allowed), [])
            reply.add(token, "stop" if matcher.advance(token) else None)
            if reply.finish:
                return reply
        raise AssertionError(f"No end: {reply.reasoning!r} {reply.content!r} {reply.calls}")

    def takes(self, grammar, text):
        matcher = self.grammars.matcher(grammar, ENDS)
        try:
            for token in self.codec.encode(text):
                matcher.advance(token)
        except GrammarFailed:
            return False
        return set(self.allowed(matcher)) >= ENDS


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    return {name: [Model(codec) for codec in three_codecs(folder, name)] for name in TEMPLATES}


@pytest.fixture
def plain(models):
    return models["llama3"][0]


def assert_valid(calls):
    for call in calls:
        MODELS[call.name].model_validate_json(call.arguments)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_forced_choice_gives_valid_calls_in_the_models_format(models, name):
    for model in models[name]:
        required = read_chat(model.codec, QUESTION, tools=TOOLS, tool_choice="required")
        one = read_chat(model.codec, QUESTION, tools=TOOLS, tool_choice=named("weather"))
        for seed in range(SEEDS):
            reply = model.walk(required, seed)
            assert reply.calls and not reply.content
            assert_valid(reply.calls)
            reply = model.walk(one, seed)
            assert [call.name for call in reply.calls] == ["weather"] and not reply.content
            assert_valid(reply.calls)


@pytest.mark.parametrize("name", TEMPLATES)
def test_strict_tools_and_response_formats_hold_when_the_model_may_choose(models, name):
    for model in models[name]:
        free = read_chat(model.codec, QUESTION, tools=STRICT_TOOLS)
        either = read_chat(
            model.codec, QUESTION, tools=STRICT_TOOLS, constraint=schema_format(Place.model_json_schema())
        )
        for seed in range(SEEDS):
            assert_valid(model.walk(free, seed).calls)
            reply = model.walk(either, seed)
            assert_valid(reply.calls)
            assert reply.content == "" if reply.calls else Place.model_validate_json(reply.content)


GOOD = '{"city": "Zürich", "code": "01", "place": {"floor": 1}}'
HERMES = f'<tool_call>\n{{"name": "weather", "arguments": {GOOD}}}\n</tool_call>'
XML = (
    '<tool_call>\n<function=weather>\n<parameter=city>\n<b>\n</parameter>\n<parameter=code>\n"01"\n</parameter>\n'
    '<parameter=unit>\nc\n</parameter>\n<parameter=exact>\nTrue\n</parameter>\n<parameter=place>\n{"floor": 1}\n'
    "</parameter>\n</function>\n</tool_call>"
)


@pytest.mark.parametrize(
    ("name", "call", "prose", "two"),
    [
        ("hermes", HERMES, "No <tool.", f"{HERMES}\n{HERMES}"),
        ("hermes", f"<think>\nHm.\n</think>\n\n{HERMES}", "<think>Hm.</think>No.", None),
        ("qwen_xml", f"Hm.\n</think>\n\n{XML}", "</think>\n\nNo.", f"</think>{XML}\n{XML}"),
        ("llama3", f'{{"name": "weather", "parameters": {GOOD}}}', '{"a": 1}', None),
        ("mistral_list", f'[TOOL_CALLS] [{{"name": "weather", "arguments": {GOOD}}}]', "[No]", None),
        ("mistral_ids", f"[TOOL_CALLS]weather[CALL_ID]abcdefgh1[ARGS]{GOOD}", "No.", None),
        ("deepseek_v31", deepseek(f"<calls begin><call begin>weather<sep>{GOOD}<call end><calls end>"), "No.", None),
        (
            "harmony",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
            f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{GOOD}",
            "<|channel|>final<|message|>No.",
            None,
        ),
    ],
)
def test_what_a_model_naturally_writes_is_allowed_and_nothing_else(models, name, call, prose, two):
    for model in models[name][:2]:
        required, single, strict = (
            read_chat(model.codec, QUESTION, **options).grammar
            for options in (
                {"tools": TOOLS, "tool_choice": "required"},
                {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
                {"tools": STRICT_TOOLS},
            )
        )
        assert all(model.takes(grammar, call) for grammar in (required, single, strict))
        assert not any(model.takes(grammar, call.replace('"01"', '"1"')) for grammar in (required, strict))
        assert model.takes(strict, prose) and not model.takes(required, prose)
        assert two is None or (model.takes(required, two) and not model.takes(single, two))


def test_only_what_needs_a_grammar_gets_one(plain):
    assert read_chat(plain.codec, QUESTION, tools=TOOLS, parallel_tool_calls=False).grammar is None
    assert read_chat(plain.codec, QUESTION, tools=STRICT_TOOLS, tool_choice="none").grammar is None
    assert read_constraint({"type": "text"}) is None and text_grammar(None) is None
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named("weather_now")]}}
    grammar = read_chat(plain.codec, QUESTION, tools=TOOLS, tool_choice=choice).grammar
    assert plain.takes(grammar, '{"name": "weather_now", "parameters": {}}')
    assert not plain.takes(grammar, f'{{"name": "weather", "parameters": {GOOD}}}')


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "mistral_args", "harmony"])
def test_an_answer_has_its_shape_whatever_the_reasoning_before_it(models, name):
    pattern, options, thought = r" [a/\"]\d{2,4}(é|<tool_call>)", ["yes", 'y"\\\n', "<|end|>"], False
    checks = [
        (schema_format(Weather.model_json_schema()), Weather.model_validate_json),
        (read_constraint({"type": "json_object"}), lambda text: type(json.loads(text)) is dict),
        (read_constraint(regex=pattern), lambda text: re.fullmatch(pattern, text, re.ASCII)),
        (read_constraint(choice=options), options.__contains__),
    ]
    for model in models[name]:
        for constraint, check in checks:
            for seed in range(SEEDS):
                reply = model.walk(read_chat(model.codec, QUESTION, constraint=constraint), seed)
                assert check(reply.content), reply.content
                thought |= bool(reply.reasoning)
    assert thought or name == "mistral_args"


def test_whitespace_is_bounded_even_if_the_schema_says_otherwise(plain):
    grammar = text_grammar(schema_format({"type": "object", "x-guidance": {"whitespace_pattern": " +"}}))
    assert plain.takes(grammar, json.dumps({"a": {"b": [1]}}, indent=4))
    assert plain.takes(grammar, "{" + " " * MOST_SPACE + "}")
    for padded in ("{" + " " * (MOST_SPACE + 1) + "}", "{} ", "\n{}"):
        assert not plain.takes(grammar, padded)


@pytest.mark.parametrize("extra", [-30, 0, 1, 50])
def test_the_mask_has_the_models_width_and_no_token_without_text(tmp_path, extra):
    model = Model(make_codec(tmp_path, TEMPLATES["hermes"]), extra)
    matcher = model.grammars.matcher(text_grammar(read_constraint(regex=r"[\x00-\x7f]*")), ENDS | {10**6})
    texts = {token: model.codec.pieces.within(token) for token in range(model.width)}
    want = [token for token, text in texts.items() if token in ENDS or (text and text.isascii())]
    assert model.allowed(matcher) == want


def test_end_tokens_are_the_requests_and_only_where_the_grammar_may_end(plain):
    a, b = (plain.codec.encode(letter)[0] for letter in "QZ")
    grammar = text_grammar(read_constraint(regex="[QZ]Q?"))
    matcher = plain.grammars.matcher(grammar, {EOS, b})
    assert plain.allowed(matcher) == [a] and not matcher.advance(a)
    assert plain.allowed(matcher) == [EOS, a, b] and plain.allowed(matcher, may_end=False) == [a]
    assert not matcher.advance(a)
    assert plain.allowed(matcher, may_end=False) == [EOS, b] and matcher.advance(b)

    matcher = plain.grammars.matcher(grammar, ())  # as with ignore_eos
    assert not matcher.advance(b) and plain.allowed(matcher) == [a] and not matcher.advance(a)
    assert plain.allowed(matcher) == [EOS, OTHER_EOS] and matcher.advance(EOS)
    with pytest.raises(GrammarFailed):
        plain.grammars.matcher(text_grammar(schema_format({"$ref": "#"})), ENDS).mask()


def nested(depth, inner):
    return inner if depth == 0 else {"type": "array", "items": nested(depth - 1, inner)}


def chain(links, depth=0):
    steps = {str(link): nested(depth, {"$ref": f"#/$defs/{link + 1}"}) for link in range(links)}
    return {"$ref": "#/$defs/0", "$defs": steps | {str(links): {"type": "null"}}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "text"}, "Invalid type: text"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "format": "path"}, "path"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"const": float("nan")}, "not valid JSON"),
        ({"const": "\ud800"}, "not valid JSON"),
        ({"description": "x" * schemas.MOST_BYTES}, "131,072 bytes"),
        (nested(70, {}), "levels deep"),
        (chain(3000), r"too many \$ref"),
        ({"properties": {str(key): {} for key in range(501)}}, "500 entries"),
    ],
)
@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "llama3"])
def test_a_bad_schema_is_refused_with_its_cause_and_place(models, name, schema, cause):
    with pytest.raises(BadValue, match=cause) as caught:
        text_grammar(schema_format(schema))
    assert caught.value.name == "response_format" and len(str(caught.value)) < 400 and "%json" not in str(caught.value)
    if "x-guidance" not in schema and "const" not in schema:
        parameters = {"properties": {"a": schema}, "required": ["a"], "$defs": schema.get("$defs", {})}
        tools = [TOOLS[0], {"type": "function", "function": {"name": "bad", "parameters": parameters}}]
        with pytest.raises(BadValue) as caught:
            read_chat(models[name][0].codec, QUESTION, tools=tools, tool_choice="required")
        assert caught.value.name == "tools[1].function.parameters"


def test_a_reference_is_never_fetched(tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        for target in (f"http://127.0.0.1:{listener.getsockname()[1]}/a", (tmp_path / "schema.json").as_uri()):
            with pytest.raises(BadValue, match="nothing is fetched"):
                text_grammar(schema_format({"properties": {"const": {"$ref": target}}}))
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert text_grammar(schema_format({"properties": {"$ref": {"const": {"$ref": "data"}}}}))


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"regex": "("}, "regex"),
        ({"regex": "a" * 9000}, "regex"),
        ({"regex": "a/\nstart: /("}, "regex"),
        ({"regex": "a", "choice": ["a"]}, "choice"),
        ({"choice": []}, "choice"),
        ({"choice": "ab"}, "choice"),
        ({"response_format": "json"}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "response_format"),
    ],
)
def test_other_bad_constraints_name_their_field(fields, name):
    with pytest.raises(BadValue) as caught:
        text_grammar(read_constraint(**fields))
    assert caught.value.name == name
