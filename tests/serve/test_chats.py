"""Chats as clients send them, against what transformers renders from their plain form."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

import pytest
from jinja2 import TemplateError

from qrun._options import BadValue
from qrun._text.chat import read_chat
from qrun._text.parser import Parser
from support.chat_templates import BOS, SPECIAL, TEMPLATES, byte_level, make_codec

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "<Où> & 'when'"},
        "days": {"type": "array", "items": {"type": "integer"}, "description": "Ahead."},
    },
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Look it up.", "parameters": SCHEMA}}]
ARGUMENTS = {"city": "Zürich", "days": [1, 2]}
SYSTEM, USER, ANSWER = (
    {"role": role, "content": text} for role, text in (("system", "Be brief."), ("user", "Rain?"), ("assistant", "No."))
)
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"


def call(arguments=ARGUMENTS, id="abcdefgh1"):
    return {"id": id, "type": "function", "function": {"name": "weather", "arguments": arguments}}


def exchange(*calls, **fields):
    results = [{"role": "tool", "tool_call_id": each["id"], "content": f"Dry {n}."} for n, each in enumerate(calls)]
    return [{"role": "assistant", "content": "", "tool_calls": list(calls), **fields}, *results]


@pytest.fixture(scope="module")
def tokenizer():
    return byte_level()


@pytest.fixture
def render(tmp_path, tokenizer):
    def render(template, messages, **options):
        codec = make_codec(tmp_path, template, tokenizer)
        return codec.decode(read_chat(codec, messages, **options).prompt)

    return render


@pytest.fixture(scope="module")
def oracle(tokenizer):
    transformers = pytest.importorskip("transformers")
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **SPECIAL)

    def apply(template, messages, **options):
        wrapped.chat_template = template
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        return wrapped.apply_chat_template(messages, tokenize=False, **options)

    return apply


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "llama3", "mistral_list", "mistral_ids", "harmony"])
def test_arguments_as_strings_render_as_transformers_renders_mappings(render, oracle, name):
    sent = exchange(call(json.dumps(ARGUMENTS, ensure_ascii=False)) | {"index": 0}, content=None, reasoning="Hm.")
    want = oracle(TEMPLATES[name], [SYSTEM, USER, *exchange(call(), reasoning_content="Hm.")], tools=TOOLS)
    assert render(TEMPLATES[name], [SYSTEM, USER, *sent], tools=TOOLS) == want
    assert "Zürich" in want and want.count("<s>") == 1


def test_a_template_that_wants_strings_or_null_content_gets_them(render):
    for name in ("deepseek_v3", "deepseek_v31"):
        assert '{"city": "Zürich", "days": [1, 2]}' in render(TEMPLATES[name], [USER, *exchange(call())])


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [("", "<function=weather>\n</function>"), ('{"city": "Par', '<parameter=arguments>\n{"city": "Par\n')],
)
def test_empty_or_malformed_arguments_do_not_end_a_conversation(render, arguments, shown):
    assert shown in render(TEMPLATES["qwen_xml"], [USER, *exchange(call(arguments))])


def test_other_ids_become_nine_characters_that_still_pair_up(render):
    chat = [USER, *exchange(call(id="call_1"), call(id="toolu_0123456789"))]
    text = render(TEMPLATES["mistral_ids"], chat)
    ids = re.findall(r"\[CALL_ID](\w{9})\[", text)
    assert len(set(ids)) == 2 and ids == re.findall(r"<tool>(\w{9})Dry", text)
    assert render(TEMPLATES["mistral_ids"], chat) == text
    assert "<tool>call_1Dry" in render(TEMPLATES["hermes"], chat)


@pytest.mark.parametrize("name", ["llama3", "harmony"])
def test_parallel_calls_become_turns_where_the_template_refuses_or_drops_them(render, oracle, name):
    first, second = call({"city": "A"}, "a"), call({"city": "B"}, "b")
    both, one, two = exchange(first, second, reasoning_content="Hm.")
    want = [USER, both | {"tool_calls": [first]}, one, exchange(second)[0], two]
    assert render(TEMPLATES[name], [USER, both, two, one]) == oracle(TEMPLATES[name], want)


def test_content_joins_the_reasoning_where_a_call_cannot_have_both(render):
    assert "Hm.\n\nWait.<|end|>" in render(
        TEMPLATES["harmony"], [USER, *exchange(call(), content="Wait.", thinking="Hm.")]
    )


def test_tools_go_where_phi_4_mini_looks_for_them(render):
    listing = json.dumps([TOOLS[0]["function"]], ensure_ascii=False)
    want = f"<system><|tool|>{listing}<|/tool|></s><user>Rain?</s><assistant>"
    assert render(TEMPLATES["phi4_mini"], [USER], tools=TOOLS) == want
    assert render(TEMPLATES["phi4_mini"], [SYSTEM, USER], tools=TOOLS) == want.replace("<system>", "<system>Be brief.")


def test_a_tool_gets_the_description_that_its_template_needs(render):
    template = TEMPLATES["hermes"] + "{% for tool in tools %}{{ '//' + tool.function.description }}{% endfor %}"
    bare = [{"type": "function", "function": {"name": "now", "description": None}}]
    assert render(template, [USER], tools=bare).endswith("//")
    assert '"function": {"name": "now"}}' in render(TEMPLATES["hermes"], [USER], tools=bare)


def refusing(condition):
    return "{% for m in messages %}{% if " + condition + " %}{{ raise_exception('No') }}{% endif %}{% endfor %}" + TURNS


@pytest.mark.parametrize(
    ("template", "want"),
    [
        (TURNS, "<system>a<system>b<user>c<assistant>d<system>e<user>f"),
        (TURNS + "{# 'developer' #}", "<system>a<developer>b<user>c<assistant>d<system>e<user>f"),
        (refusing("m.role == 'system' and not loop.first"), "<system>a\n\nb\n\ne<user>c<assistant>d<user>f"),
        (refusing("m.role == 'system' and loop.index > 2"), "<system>a\n\ne<system>b<user>c<assistant>d<user>f"),
        (refusing("m.role == 'system'"), "<user>a\n\nb\n\ne\n\nc<assistant>d<user>f"),
        (TURNS.replace("messages", "messages if m.role != 'system'"), "<user>a\n\nb\n\ne\n\nc<assistant>d<user>f"),
        (
            TURNS.replace("messages", "messages if m.role not in ('system', 'developer') or m is sameas messages[0]"),
            "<system>a\n\nb\n\ne<user>c<assistant>d<user>f",
        ),
    ],
)
def test_instructions_are_merged_only_where_the_template_cannot_take_them(render, template, want):
    roles = ["system", "developer", "user", "assistant", "system", "user"]
    assert (
        render(template, [{"role": role, "content": text} for role, text in zip(roles, "abcdef", strict=True)]) == want
    )


def test_named_templates_documents_and_continuing_follow_transformers(render, oracle):
    named = {"default": "{{ documents | tojson }}" + TURNS.replace("content", "content | trim") + "!"}
    named["tool_use"] = TEMPLATES["hermes"]
    documents = [{"title": "é", "text": "b"}]
    assert render(named, [USER], variables={"documents": documents}) == oracle(named, [USER], documents=documents)
    chat = [USER, ANSWER | {"content": "Well, "}]
    for tools in ({}, {"tools": TOOLS}):
        for options in ({}, {"add_generation_prompt": False}, {"continue_final_message": True}):
            assert render(named, chat, **tools, **options) == oracle(named, chat, **tools, **options)


def test_a_chat_with_tools_has_one_bos(tmp_path):
    prompt = read_chat(make_codec(tmp_path, TEMPLATES["hermes"]), [USER], tools=TOOLS).prompt
    assert prompt[0] == BOS and prompt.count(BOS) == 1


def tool(**function):
    return [{"type": "function", "function": {"name": "a"} | function}]


@pytest.mark.parametrize(
    ("template", "fields", "name", "message"),
    [
        (TURNS, {"tools": TOOLS}, "tools", "does not show it any tools"),
        (TURNS + "{{ tools }}", {"tools": TOOLS}, "tools", "no parser"),
        (TURNS, {"messages": [USER, *exchange(call())]}, "messages", "does not show tool calls"),
        (None, {"tools": {}}, "tools", "a list"),
        (None, {"tools": [{"type": "custom"}]}, "tools[0].type", "only functions"),
        (None, {"tools": tool(name='a"b')}, "tools[0].function.name", "letters"),
        (None, {"tools": tool(parameters="{}")}, "tools[0].function.parameters", "JSON schema"),
        (None, {"tools": tool() * 2}, "tools[1].function.name", "Two tools"),
        (None, {"tool_choice": "required"}, "tool_choice", "no tool"),
        (None, {"tools": TOOLS, "tool_choice": "any"}, "tool_choice", "must be"),
        (None, {"tools": TOOLS, "tool_choice": tool()[0]}, "tool_choice", "not among"),
        (None, {"parallel_tool_calls": 0}, "parallel_tool_calls", "true or false"),
        (None, {"add_generation_prompt": True, "continue_final_message": True}, "add_generation_prompt", "both"),
        (None, {"variables": {"messages": []}}, "chat_template_kwargs", "cannot replace"),
        (None, {"messages": [USER | {"tool_calls": [call()]}]}, "messages[0].tool_calls", "assistant"),
        (None, {"messages": [ANSWER | {"tool_calls": [{}]}]}, "messages[0].tool_calls[0]", "function"),
        (None, {"messages": exchange(call(5))}, "messages[0].tool_calls[0].function.arguments", "string"),
        (None, {"messages": [USER | {"content": [{"type": "image_url"}]}]}, "messages[0].content", "image_url"),
        (None, {"messages": [USER | {"content": [{"type": []}]}]}, "messages[0].content", "reads only"),
    ],
)
def test_a_bad_chat_is_refused_by_field(render, template, fields, name, message):
    with pytest.raises(BadValue, match=message) as caught:
        render(template or TEMPLATES["hermes"], **{"messages": [USER]} | fields)
    assert caught.value.name == name


FOLDERS = [Path(folder) for folder in os.environ.get("QCOMPILE_TEST_TEMPLATES", "").split(os.pathsep) if folder]
FAMILIES = re.compile(
    r"(?i)(?!fireworks|.*gemma-4)(\w+-(ai-)?)?(qwen[23]|qwq|llama-?3|mi(ni)?stral(?!_large_4)|devstral|gemma-?[23]?\b|phi|gpt-?oss|smollm2"
    r"|deepseek[-_]?(r1|v3(?!\.2)))(?!-asr)|meta-llama|mistralai"
)
REAL = [path for folder in FOLDERS for path in sorted(folder.glob("*.jinja")) if FAMILIES.match(path.name)]
TURN_END = re.compile(r"</s>|<\|(im_end|eot_id|call)\|>|<.end.of.sentence.>|<.tool.output|<\|end\|><\|tool")
NO_REAL = pytest.param(None, marks=pytest.mark.skip(reason="QCOMPILE_TEST_TEMPLATES names no folder of templates"))


@pytest.mark.parametrize("path", REAL or [NO_REAL], ids=lambda path: path and path.stem)
def test_real_templates(tmp_path, tokenizer, render, oracle, path):
    source = path.read_text()
    for variables in ({}, {"enable_thinking": False}, {"enable_thinking": True, "thinking": True}):
        for chat in ([USER], [USER, ANSWER, USER]):
            assert render(source, chat, variables=variables) == oracle(source, chat, **variables)
    want = ""
    with suppress(TemplateError):
        want = oracle(source, [SYSTEM, USER])
    if "Be brief." in want:
        assert render(source, [SYSTEM, USER]) == want
    assert render(source, [USER, ANSWER], continue_final_message=True) == oracle(
        source, [USER, ANSWER], continue_final_message=True
    )
    roles = ["system", "developer", "user", "assistant", "system", "user"]
    text = render(source, [{"role": role, "content": f"word{index}"} for index, role in enumerate(roles)])
    assert all(f"word{index}" in text for index in range(len(roles)))

    codec = make_codec(tmp_path, source, tokenizer)
    form = codec.settings.tool_format
    if form is None or form.startswith("deepseek"):  # whose own templates list no tools
        with pytest.raises(BadValue, match="does not show it any tools"):
            read_chat(codec, [USER], tools=TOOLS)
    if form is None:
        return
    tools = None if form.startswith("deepseek") else TOOLS
    sent = [USER, *exchange(call(json.dumps(ARGUMENTS, ensure_ascii=False)), content=None, reasoning_content="Hm.")]
    replayed = render(source, sent, tools=tools)
    if tools and form != "phi4_mini":
        assert render(source, [SYSTEM, USER], tools=tools) == oracle(source, [SYSTEM, USER], tools=tools)
        plain = [USER, *exchange(call(), reasoning_content="Hm.")]
        assert replayed == oracle(source, plain, tools=tools) or "[THINK]Hm.[/THINK]" in replayed
    parallel = render(
        source, [USER, *exchange(call({"city": "Aa"}, "call_1"), call({"city": "Bb"}, "call_2"))], tools=tools
    )
    assert all(word in parallel for word in ("Aa", "Bb", "Dry 0.", "Dry 1."))

    # The template's own spelling of that turn, read as a reply, must give the turn back.
    chat = read_chat(codec, [USER], tools=tools)
    prompt, expected = codec.decode(chat.prompt), chat.expected
    if not tools:
        expected = read_chat(make_codec(tmp_path, TEMPLATES[form]), [USER], tools=TOOLS).expected
    if replayed.startswith(prompt):
        turn = replayed.removeprefix(prompt)
    else:  # only those that drop a turn's reasoning, or forbid it, may differ before the call
        assert not tools or "QwQ" in path.name or expected.start == "answer"
        turn, expected = replayed[replayed.rindex(expected.form.trigger) :], expected._replace(start="answer")
    parser = Parser(expected)
    parser.feed(TURN_END.split(turn)[0], last=True)
    ((_, name, pieces),) = parser.output.calls
    assert (name, json.loads("".join(pieces)), parser.output.content) == ("weather", ARGUMENTS, [])
