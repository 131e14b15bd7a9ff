"""Replies in every format, cut at every character and every token."""

import json
import random
import re

import pytest

from qrun._text.chat import read_chat
from qrun._text.parser import Parser
from support.chat_templates import EOS, MARKERS, TEMPLATES, deepseek, make_codec, three_codecs

PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "exact": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "place": {"$ref": "#/$defs/place"},
    "zip": {"$ref": "#/$defs/zip"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"place": {"type": "object"}, "zip": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]
QUESTION = [{"role": "user", "content": "Well? <think>"}]
A = '{"city": "Zürich 🙂 \\"}]\\\\", "place": {"at": [1, {}]}, "note": "</tool_call>[TOOL_CALLS]<|end|>```"}'
W, N = ("weather", A), ("now", "{}")
HERMES_W, HERMES_N = (f'<tool_call>\n{{"name": "{name}", "arguments": {text}}}\n</tool_call>' for name, text in (W, N))
LIST = f'[{{"name": "weather", "arguments": {A}}}, {{"name": "now", "arguments": {{}}}}]'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
HARMONY_W = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{A}"


def xml(name="weather", **values):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


# Format, the model's text, then reasoning, content and calls. These are as the templates would write them.
CANONICAL = [
    (
        "hermes",
        f"<think>\nHm <tool_call>\n\nso\n</think>\n\nOne.\n{HERMES_W}\n{HERMES_N}",
        "Hm <tool_call>\n\nso",
        "One.",
        [W, N],
    ),
    ("hermes", f"Two lines.\n\n{HERMES_N}", "", "Two lines.\n", [N]),
    (
        "hermes",
        '<tool_call>\n{"name": "weather", "arguments": {"days":1.50}}\n</tool_call>',
        "",
        "",
        [("weather", '{"days":1.50}')],
    ),
    (
        "hermes",
        " a <tool b <tool_call\n<thin </think> <think>\n\n<",
        "",
        " a <tool b <tool_call\n<thin </think> <think>\n\n<",
        [],
    ),
    ("hermes", "<thinker>\n", "", "<thinker>\n", []),
    (
        "qwen_xml",
        "Hm.\n</think>\n\nOne.\n\n" + xml(city='\n "a"\\ <b>\n', days=3, exact="true") + "\n" + xml("now"),
        "Hm.",
        "One.",
        [("weather", '{"city": "\\n \\"a\\"\\\\ <b>\\n", "days": 3, "exact": true}'), N],
    ),
    (
        "qwen_xml",
        "Hm.\n</think>\n\n" + xml(city=12, zip="007", note="null", place='{"a": [1]}'),
        "Hm.",
        "",
        [("weather", '{"city": "12", "zip": "007", "note": null, "place": {"a": [1]}}')],
    ),
    (
        "qwen_xml",
        "Hm.\n</think>\n\n" + xml(city="", note=5, days="soon", other=7),
        "Hm.",
        "",
        [("weather", '{"city": "", "note": "5", "days": "soon", "other": 7}')],
    ),
    ("llama3", f'{{"name": "weather", "parameters": {A}}}', "", "", [W]),
    ("llama3", '{"name": "Bob", "parameters": {}}', "", '{"name": "Bob", "parameters": {}}', []),
    (
        "llama3",
        ' {"age": 3} {"name": "now", "parameters": {}}',
        "",
        ' {"age": 3} {"name": "now", "parameters": {}}',
        [],
    ),
    ("llama3", '{"name": "now", "description": "x"}', "", '{"name": "now", "description": "x"}', []),
    ("mistral_list", f"[TOOL_CALLS]{LIST}", "", "", [W, N]),
    (
        "mistral_ids",
        f"Ok[TOOL_CALLS]weather[CALL_ID]abcdefgh1[ARGS]{A}[TOOL_CALLS]now[CALL_ID]abcdefgh2[ARGS]{{}}",
        "",
        "Ok",
        [W, N],
    ),
    (
        "mistral_args",
        f"[THINK]Hm.[/THINK][TOOL[TOOL_CALLS]weather[ARGS]{A}[TOOL_CALLS]now[ARGS]{{}}",
        "Hm.",
        "[TOOL",
        [W, N],
    ),
    ("phi4_mini", f"<|tool_call|>{LIST}<|/tool_call|>", "", "", [W, N]),
    ("phi4_mini", "[1, 2]", "", "[1, 2]", []),
    ("functools", f"Use functools.cache. functools{LIST}", "", "Use functools.cache. ", [W, N]),
    (
        "deepseek_v3",
        deepseek(
            f"<calls begin><call begin>function<sep>weather\n```json\n{A}\n```<call end>\n"
            "<call begin>function<sep>now\n```json\n{}\n```<call end><calls end>"
        ),
        "",
        "",
        [W, N],
    ),
    (
        "deepseek_v31",
        deepseek(f"Ok<calls begin><call begin>weather<sep>{A}<call end><call begin>now<sep>{{}}<call end><calls end>"),
        "",
        "Ok",
        [W, N],
    ),
    ("harmony", f"{ANALYSIS}<|channel|>final<|message|>Yes <|en.", "Hm.", "Yes <|en.", []),
    ("harmony", ANALYSIS + HARMONY_W, "Hm.", "", [W]),
]
# What models write besides.
VARIANTS = [
    ("hermes", f'<tool_call>{{ "arguments" : {A}, "name":"weather"}}</tool_call>\n\nDone.', "", "Done.", [W]),
    ("hermes", '<tool_call>\n{"name": "now"}', "", "", [N]),
    (
        "hermes",
        '<tool_call>{"name": "other", "arguments": "{\\"a\\": 1}"}</tool_call>',
        "",
        "",
        [("other", '{"a": 1}')],
    ),
    (
        "hermes",
        f'<tool_call>{{"name": "now", "arguments": {{"a": [1\n</tool_call>\n{HERMES_W}',
        "",
        "",
        [("now", '{"a": [1'), W],
    ),
    ("hermes", f"x\n<tool_call>\nnow()\n</tool_call>\n{HERMES_N}", "", "x\n<tool_call>\nnow()\n</tool_call>", [N]),
    ("hermes", '<tool_call>\n{"name": "weath', "", '<tool_call>\n{"name": "weath', []),
    ("hermes", '<tool_call>\n{"name": "weather", "arguments": {"city": "Pa', "", "", [("weather", '{"city": "Pa')]),
    ("hermes", '<tool_call>{"name": "now", "arguments": {}, "why": "x"}', "", ', "why": "x"}', [N]),
    ("hermes", "\n<think>\n\n</think>\n\nHi", "", "Hi", []),
    ("hermes", "<think>\nCut </thi", "Cut </thi", "", []),
    (
        "qwen_xml",
        "<think>\nHm.</think>" + xml(exact="True", note="None", days="NaN"),
        "Hm.",
        "",
        [("weather", '{"exact": true, "note": null, "days": "NaN"}')],
    ),
    (
        "qwen_xml",
        "</think><tool_call>\n<function=weather>\n<parameter=city>\na\n<parameter=b>\n"
        "<parameter=days>\n2\n</function>\n</tool_call>",
        "",
        "",
        [("weather", '{"city": "a\\n<parameter=b>", "days": 2}')],
    ),
    (
        "qwen_xml",
        "</think><tool_call>\n<function=weather>\n<parameter=city>\nPa",
        "",
        "",
        [("weather", '{"city": "Pa')],
    ),
    (
        "qwen_xml",
        '</think><tool_call>\n<function=weather>\n<parameter=place>\n{"a',
        "",
        "",
        [("weather", '{"place": {"a')],
    ),
    (
        "qwen_xml",
        "</think><tool_call>\n<function=weather>\nParis</function>",
        "",
        "Paris</function>",
        [("weather", "{}")],
    ),
    ("qwen_xml", f"</think>{HERMES_W}", "", "", [W]),
    (
        "llama3",
        f'<|python_tag|>{{"type": "function", "name": "weather", "parameters": {A}}}; '
        f'{{"name": "now", "parameters": {{}}}}',
        "",
        "",
        [W, N],
    ),
    ("llama3", "<|python_tag|>print(1)", "", "<|python_tag|>print(1)", []),
    ("mistral_list", '[TOOL_CALLS] [{"name": "now", "arguments": {}, "id": "abcdefgh1"}]\n\nSo.', "", "So.", [N]),
    ("mistral_args", "[TOOL_CALLS]now{}[TOOL_CALLS]no such thing", "", "[TOOL_CALLS]no such thing", [N]),
    ("mistral_args", '[TOOL_CALLS]weather[ARGS]{"a": 1[TOOL_CALLS]now[ARGS]{}', "", "", [("weather", '{"a": 1'), N]),
    ("phi4_mini", LIST, "", "", [W, N]),
    ("deepseek_v31", deepseek("<calls begin>now<call end>"), "", deepseek("<calls begin>now<call end>"), []),
    ("harmony", f" to=functions.weather<|channel|>commentary json<|message|>{A}", "", "", [W]),
    (
        "harmony",
        f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{HARMONY_W}",
        "Hm.",
        "Wait.",
        [W],
    ),
    ("harmony", f"{ANALYSIS}{ANALYSIS}<|channel|>fin", "Hm.\nHm.", "", []),
    ("harmony", "<|channel|>commentary to=functions.wea", "", "<|channel|>commentary to=functions.wea", []),
    ("harmony", " to be plain", "", " to be plain", []),
]


@pytest.fixture(scope="module")
def codecs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    return {name: three_codecs(folder, name) for name in TEMPLATES}


def joined(deltas):
    """As a client puts a stream together."""
    texts, calls = {"reasoning": "", "content": ""}, []
    for delta in deltas:
        assert delta.text
        if delta.kind == "call":
            assert delta.index == len(calls)
            calls.append((delta.text, ""))
        elif delta.kind == "arguments":
            assert delta.index == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + delta.text)
        else:
            texts[delta.kind] += delta.text
    return texts["reasoning"], texts["content"], calls


def parsed(expected, pieces):
    parser = Parser(expected)
    return joined([*(delta for piece in pieces for delta in parser.feed(piece)), *parser.feed("", last=True)])


def answered(chat, ids, stops=(), finish="stop"):
    reply, deltas = chat.reply(stops), []
    tokens = [*ids, EOS] if finish == "stop" else ids
    for index, token in enumerate(tokens):
        if not reply.finish:
            deltas += reply.add(token, finish if index == len(tokens) - 1 else None)
    assert joined(deltas) == (reply.reasoning, reply.content, [call[1:] for call in reply.calls])
    assert [delta.id for delta in deltas if delta.kind == "call"] == [call.id for call in reply.calls]
    return reply, joined(deltas)


@pytest.mark.parametrize("case", CANONICAL + VARIANTS, ids=lambda case: case[0])
def test_every_split_by_characters_and_tokens_gives_the_same_parts(codecs, case):
    name, text, *want = case
    assert codecs[name][0].settings.tool_format == name
    expected = read_chat(codecs[name][0], QUESTION, tools=TOOLS).expected
    for pieces in [list(text), *([text[:cut], text[cut:]] for cut in range(len(text) + 1))]:
        assert list(parsed(expected, pieces)) == want
    for codec in codecs[name]:
        chat = read_chat(codec, QUESTION, tools=TOOLS)
        if text.startswith(" ") and codec is codecs[name][2]:
            continue  # SentencePiece takes that space for its own
        assert list(answered(chat, codec.encode(text))[1]) == want
    codec = codecs[name][0]
    chat = read_chat(codec, QUESTION, tools=TOOLS)
    for cut in range(0, len(text), 7):  # other tokens for the same text
        assert list(answered(chat, codec.encode(text[:cut]) + codec.encode(text[cut:]))[1]) == want


@pytest.mark.parametrize("case", CANONICAL, ids=lambda case: case[0])
def test_a_replayed_reply_is_the_text_that_the_model_wrote(codecs, case):
    name, text, *_ = case
    codec = codecs[name][0]
    chat = read_chat(codec, QUESTION, tools=TOOLS)
    reply, _ = answered(chat, codec.encode(text))
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in reply.calls
    ]
    message = {"role": "assistant", "content": reply.content or None, "reasoning_content": reply.reasoning or None}
    results = [{"role": "tool", "tool_call_id": call.id, "content": "12"} for call in reply.calls]
    again = read_chat(codec, [*QUESTION, message | {"tool_calls": calls}, *results], tools=TOOLS)
    assert codec.decode(again.prompt).startswith(codec.decode(chat.prompt) + text + "</s>")


@pytest.mark.parametrize("name", TEMPLATES)
def test_damaged_replies_lose_no_words_and_parse_alike_in_any_pieces(codecs, name):
    """Each is cut off somewhere and has numbered words put in. Only syntax may go missing."""
    expected, chance = read_chat(codecs[name][0], QUESTION, tools=TOOLS).expected, random.Random(name)
    texts = [case[1] for case in CANONICAL + VARIANTS if case[0] == name]
    for _ in range(120):
        text = chance.choice(texts)
        for number in range(chance.randrange(4)):
            at = chance.randrange(len(text) + 1)
            text = (
                text[:at] + chance.choice([f"§{number}", f"§{number}", chance.choice(MARKERS), *'"{}\\\n']) + text[at:]
            )
        text = text[: chance.randrange(len(text) + 1)] if chance.random() < 0.5 else text
        whole = parsed(expected, [text])
        cuts = sorted(chance.choices(range(len(text) + 1), k=5))
        assert parsed(expected, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]) == whole
        assert parsed(expected, text) == whole
        if '"id"' not in text and '"type"' not in text:  # whose values are syntax
            assert str(whole).count("§") == text.count("§"), text


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "llama3", "mistral_args", "deepseek_v31", "harmony"])
def test_long_arguments_stream_as_they_come_and_nothing_piles_up(codecs, name):
    start = {
        "hermes": '<tool_call>\n{"name": "weather", "arguments": {"city": "',
        "qwen_xml": "</think><tool_call>\n<function=weather>\n<parameter=city>\n",
        "llama3": '{"name": "weather", "parameters": {"city": "',
        "mistral_args": '[TOOL_CALLS]weather[ARGS]{"city": "',
        "deepseek_v31": deepseek('<calls begin><call begin>weather<sep>{"city": "'),
        "harmony": ' to=functions.weather<|channel|>commentary json<|message|>{"city": "',
    }[name]
    parser = Parser(read_chat(codecs[name][0], QUESTION, tools=TOOLS).expected)
    assert joined(parser.feed(start))[2] == [("weather", '{"city": "')]
    for _ in range(50):
        assert parser.feed("word ") == [("arguments", "word ", 0, "")]
    assert len(parser._text._text) == len("word ")


@pytest.mark.parametrize(
    ("name", "variables", "text", "want"),
    [
        ("hermes", {"enable_thinking": False}, "<think>a</think>b", ("", "<think>a</think>b")),
        ("qwen_xml", {"enable_thinking": False}, "a</think>b", ("", "a</think>b")),
        ("qwen_xml", {}, "a</think>b</think>", ("a", "b</think>")),
        ("deepseek_v31", {"thinking": True}, "a</think>b", ("a", "b")),
        ("hermes", {}, HERMES_N, ("", HERMES_N)),
        ("harmony", {}, HARMONY_W[: -len(A)] + "{}", ("", HARMONY_W[: -len(A)] + "{}")),
    ],
)
def test_the_prompt_decides_where_a_reply_starts_and_no_tools_means_no_calls(codecs, name, variables, text, want):
    codec = codecs[name][0]
    for tools in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        assert answered(read_chat(codec, QUESTION, variables=variables, **tools), codec.encode(text))[1] == (*want, [])


@pytest.mark.parametrize(
    ("name", "begun", "want"),
    [
        ("hermes", "<think>\nSo", (" a", "b")),
        ("hermes", "So", ("", " a</think>b")),
        ("harmony", "So", ("", " a</think>b")),
    ],
)
def test_a_continued_message_carries_on_in_the_part_where_it_stopped(codecs, name, begun, want):
    codec = codecs[name][2]
    chat = read_chat(codec, [*QUESTION, {"role": "assistant", "content": begun}], continue_final_message=True)
    assert answered(chat, codec.encode(" a</think>b"))[1] == (*want, [])


@pytest.mark.parametrize("case", [case for case in CANONICAL if len(case[4]) == 2], ids=lambda case: case[0])
def test_without_parallel_calls_the_reply_ends_after_the_first(codecs, case):
    codec = codecs[case[0]][0]
    ids = codec.encode(case[1])
    reply, parts = answered(read_chat(codec, QUESTION, tools=TOOLS, parallel_tool_calls=False), ids, finish="length")
    assert parts == (case[2], case[3], case[4][:1])
    assert reply.finish == "stop" and reply.tokens < len(ids)
    json.loads(reply.calls[0].arguments)


def test_stop_strings_counts_and_ids(codecs, tmp_path):
    codec = make_codec(tmp_path, TEMPLATES["hermes"])
    thought = codec.encode("<think>\nHm.\n</think>")
    chat = read_chat(codec, QUESTION, tools=TOOLS)
    reply, parts = answered(chat, thought + codec.encode("\n\nOne <tool two"), stops=["x", " tw"])
    assert (parts, reply.stop, reply.finish) == (("Hm.", "One <tool", []), " tw", "stop")
    assert reply.reasoning_tokens == len(thought)
    assert answered(chat, codec.encode("a<s>[ARGS]b"))[1] == ("", "ab", [])  # special, and no marker of this format

    codec = codecs["mistral_ids"][0]
    used = {"id": "abcdefgh1", "function": {"name": "now", "arguments": "{}"}}
    chat = read_chat(codec, [*QUESTION, {"role": "assistant", "tool_calls": [used]}], tools=TOOLS)
    text = "".join(f"[TOOL_CALLS]now[CALL_ID]{own}[ARGS]{{}}" for own in ("abcdefgh1", "abcdefgh2", "abcdefgh2", "x"))
    ids = [call.id for call in answered(chat, codec.encode(text))[0].calls]
    assert ids[1] == "abcdefgh2" and len({*ids, "abcdefgh1"}) == 5
    assert all(re.fullmatch("[A-Za-z0-9]{9}", each) for each in ids)
