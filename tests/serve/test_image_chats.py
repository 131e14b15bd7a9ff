"""Images in chats and in each API's request, with no server. transformers' processors give the expected ids."""

import base64
import json

import pytest
from transformers import Gemma3Processor, PreTrainedTokenizerFast, Qwen3VLProcessor

from qrun._options import BadValue
from qrun._request import ContextExceeded
from qrun._server.calls import Model
from qrun._server.errors import ApiError
from qrun._server.fields import Fields
from qrun._server.routes import COUNTING, GENERATING
from qrun._text.chat import read_chat
from qrun._vision import decoding
from qrun._vision.images import ImageReader
from support.chat_templates import SPECIAL, TEMPLATES, make_codec
from support.images import GEMMA, QWEN, data_url, image_part, noise, reference_processor, saved, seeing_codec

WIDE, TALL = noise(64, 96), noise(128, 64)  # 6 and 8 of Qwen's tokens
PAD = "<|vision_start|>{}<|vision_end|>"


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    listed = [text(part) if isinstance(part, str) else {"type": "image", "image": part} for part in parts]
    return {"role": "user", "content": listed}


def read(codec, messages, **options):
    chat = read_chat(codec, messages, images=ImageReader(codec.vision, 4096), **options)
    for image in chat.images:
        assert chat.prompt[image.start : image.start + image.tokens] == [codec.vision.token] * image.tokens
    return chat


def outline(codec, chat):
    """The prompt's text, with each image as its count of tokens in brackets."""
    shown, done = "", 0
    for image in chat.images:
        shown += f"{codec.decode(chat.prompt[done : image.start])}[{image.tokens}]"
        done = image.start + image.tokens
    return shown + codec.decode(chat.prompt[done:])


def reference(codec, messages, **variables):
    class StillsOnly(Qwen3VLProcessor):
        def check_argument_for_proper_class(self, *_):
            """Its video processor would need torchvision."""

    tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokens = tokens if codec.vision.side else {}
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(codec._file), extra_special_tokens=tokens, **SPECIAL)
    parts = reference_processor(codec.vision), tokenizer
    template = {"chat_template": codec.settings.chat_templates["default"]}
    processor = Gemma3Processor(*parts, image_seq_length=4, **template) if tokens else StillsOnly(*parts, **template)
    options = {"tokenize": True, "return_dict": True, "add_generation_prompt": True}
    return list(processor.apply_chat_template(messages, **options, **variables)["input_ids"][0])


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return seeing_codec(tmp_path_factory.mktemp("qwen"), QWEN)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return seeing_codec(tmp_path_factory.mktemp("gemma"), GEMMA)


@pytest.mark.parametrize("family", ["qwen", "gemma"])
def test_ids_are_the_reference_processors(request, family):
    codec, answer = request.getfixturevalue(family), {"role": "assistant", "content": [text("A sky.")]}
    for messages in (
        [user(WIDE)],
        [user(" Compare\n", WIDE, TALL, "\n\nand", " say ")],
        [user(TALL, "What?"), answer, user("And this?", WIDE)],
    ):
        for variables in ({}, {"add_vision_id": True}):
            assert read(codec, messages, variables=variables).prompt == reference(codec, messages, **variables)


def test_gemmas_newlines_merge_with_the_templates(gemma):
    chat = read(gemma, [user(WIDE)])
    assert gemma.decode(chat.prompt[chat.images[0].start - 2 :][:1]) == "\n\n\n"


def test_a_typed_marker_is_an_ordinary_token(qwen, gemma):
    typed = PAD.format("<|image_pad|>")
    call = {"function": {"name": "f", "arguments": '{"a": "\\u003c|image_pad|>"}'}}
    tools = [{"type": "function", "function": {"name": "f", "description": typed}}]
    messages = [user(typed), {"role": "assistant", "tool_calls": [call]}, user(typed, WIDE, "<|image_pad|>", TALL)]
    shown = outline(qwen, read(qwen, messages, tools=tools))
    assert f"{typed}{PAD.format('[6]')}<|image_pad|>{PAD.format('[8]')}</s>" in shown
    assert shown.count("<|image_pad|>") == 5
    typed = "<start_of_image><image_soft_token>"
    shown = outline(gemma, read(gemma, [user(typed, WIDE, typed)]))
    assert f"{typed}\n\n<start_of_image>[4]<end_of_image>\n\n{typed}</s>" in shown


@pytest.mark.parametrize("content", ["m.content", "m.content + ''", "m.content if m.content is string else ''"])
def test_a_template_that_knows_no_images_gets_their_markers_as_text(tmp_path, content):
    template = "{% for m in messages %}{{ " + content + " }};{% endfor %}"
    codec = seeing_codec(tmp_path, QWEN, template)
    assert outline(codec, read(codec, [user("a", WIDE, "b")])) == f"a{PAD.format('[6]')}b;"
    codec = seeing_codec(tmp_path, GEMMA, template)
    assert outline(codec, read(codec, [user("a", WIDE, "b")])) == "a\n\n<start_of_image>[4]<end_of_image>\n\nb;"


def test_a_template_that_drops_an_image_is_refused(tmp_path):
    codec = seeing_codec(tmp_path, QWEN, "{{ messages[-1].content }}")
    with pytest.raises(BadValue, match="shows 0 images where the messages have 1"):
        read(codec, [user(WIDE), {"role": "assistant", "content": "Hm."}, user("<|image_pad|>")])


def test_images_keep_their_places_when_messages_are_fitted(gemma, tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, user("one", WIDE, "two"), user("three", TALL)]
    image = "\n\n<start_of_image>[4]<end_of_image>\n\n"
    assert f"<user>\nBe brief.\n\none{image}two\n\nthree{image}</s>" in outline(gemma, read(gemma, messages))

    codec = seeing_codec(tmp_path, QWEN, TEMPLATES["llama3"])  # one call a turn, so the results change places
    calls = [{"id": name, "function": {"name": "f"}} for name in "ab"]
    results = [user(image) | {"role": "tool", "tool_call_id": name} for name, image in (("b", TALL), ("a", WIDE))]
    chat = read(codec, [user("Look."), {"role": "assistant", "tool_calls": calls}, *results])
    assert [image.source for image in chat.images] == [WIDE, TALL]
    assert f"<tool>a{PAD.format('[6]')}" in outline(codec, chat)


def test_what_cannot_fit_is_refused_before_any_decoding(qwen, monkeypatch):
    monkeypatch.delattr(decoding, "decode")
    with pytest.raises(ContextExceeded, match=r"14 tokens, but the images alone take 14\..*--max-image-tokens"):
        read(qwen, [user(WIDE, TALL)], context=14)
    with pytest.raises(ContextExceeded, match="twice"):
        read(qwen, [user(*["x" * 500, WIDE] * 4)], context=100)


def test_misplaced_images_are_refused(qwen, tmp_path):
    for role in ("system", "assistant"):
        with pytest.raises(BadValue, match=rf"messages\[0\].content\[0\] is an image in a message of the {role}"):
            read(qwen, [user(WIDE) | {"role": role}, user("a")])
    with pytest.raises(BadValue, match="cannot be continued"):
        read(qwen, [user(WIDE, "a")], continue_final_message=True)
    with pytest.raises(BadValue, match=r"tiny is text-only.*--text-only.*mmproj"):
        read_chat(make_codec(tmp_path, TEMPLATES["hermes"]), [user(WIDE)])


def _block(image):
    data = base64.b64encode(saved(image)).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def _input(image):
    return {"type": "input_image", "image_url": data_url(image), "detail": "auto"}


CHAT = [
    {"role": "user", "content": [text("a"), image_part(WIDE)]},
    {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}]},
    {"role": "tool", "tool_call_id": "c", "content": [image_part(TALL), text("b")]},
]
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "a"}, _input(WIDE)]},
    {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": [_input(TALL), {"type": "input_text", "text": "b"}]},
]
BLOCKS = [
    {"role": "user", "content": [text("a"), _block(WIDE)]},
    {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [_block(TALL), text("b")]}]},
]
# Each generating route's body, and the route that counts it.
APIS = {
    "/v1/chat/completions": ({"messages": CHAT, "n": 2}, "/tokenize"),
    "/v1/responses": ({"input": ITEMS}, "/v1/responses/input_tokens"),
    "/v1/messages": ({"messages": BLOCKS, "max_tokens": 1}, "/v1/messages/count_tokens"),
}


def post(codec, path, body):
    model = Model("tiny", False, codec, 512, 999, codec.vision and ImageReader(codec.vision, 64, opens_files=False))
    return (GENERATING | COUNTING)[path](Fields.parse(json.dumps(body).encode()), model)


@pytest.mark.parametrize("path", APIS)
def test_every_api_gives_and_counts_the_same_prompt(qwen, path):
    want, (body, counting) = read(qwen, CHAT), APIS[path]
    shown = outline(qwen, want)
    assert f"<user>a{PAD.format('[6]')}</s>" in shown and f"<tool>c{PAD.format('[8]')}b</s>" in shown
    answer, counted = post(qwen, path, body), post(qwen, counting, body)
    assert all(request.prompt == want.prompt for request in answer.call.requests)
    assert [(each.source, each.start) for each in answer.call.images] == [(e.source, e.start) for e in want.images]
    assert counted.get("count", counted.get("input_tokens")) == answer.prompt_tokens == len(want.prompt)


def _spoiled(value):
    yield from (None, 1, "", "\ud800", [], [[]], {}, {"type": []})
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for other in _spoiled(value[key]):
                changed = value.copy()
                changed[key] = other
                yield changed


@pytest.mark.parametrize("path", APIS)
def test_junk_in_any_place_is_refused_or_harmless(qwen, path):
    for body in _spoiled(APIS[path][0]):
        try:
            post(qwen, path, body)
        except (BadValue, ApiError) as error:
            assert getattr(error, "status", 400) == 400, body


def test_a_refusal_names_the_image_in_its_apis_words(qwen):
    bad = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    result = {"type": "tool_result", "tool_use_id": "c", "is_error": True, "content": [text("a"), bad]}
    body = {"messages": [*BLOCKS[:2], {"role": "user", "content": [result]}], "max_tokens": 1}
    with pytest.raises(BadValue, match=r"^messages\[2\].content\[0\].content\[1\] is damaged"):
        post(qwen, "/v1/messages", body)
    with pytest.raises(ApiError, match="file_id"):
        post(qwen, "/v1/responses", {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "a"}]}]})
