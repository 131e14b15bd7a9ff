import random
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from qrun import RunError
from qrun._artifact import TOKENIZER, TextSettings
from qrun._text.codec import Codec
from qrun._text.reply import Reply

WORDS = ["the", "then", "sky", "is", "blue", ".", "a", "naïve", "日本語", "🙂", "👩‍👩‍👧", "\n", " ", "\ufffd", "Ġ"]
CORPUS = ["the sky is blue. then a naïve sky is a blue"] * 4


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_tokens(["<think>", "日本 語"])
    return tokenizer


def sentencepiece():
    """As Llama 2's: a space before the first word, and byte tokens for what the vocabulary lacks."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "s"), ("k", "y"), ("▁", "▁")]
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁thesky.", *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


def metaspace():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.train_from_iterator([*CORPUS, *WORDS], trainers.BpeTrainer(special_tokens=["<s>", "</s>"]))
    return tokenizer


@pytest.fixture
def make_codec(tmp_path):
    def make(tokenizer, **settings):
        (tmp_path / TOKENIZER).parent.mkdir(exist_ok=True)
        tokenizer.save(str(tmp_path / TOKENIZER))
        readers = {"text_settings": lambda: TextSettings(**settings), "vision_settings": lambda: None}
        return Codec(SimpleNamespace(name="tiny", path=tmp_path, **readers))

    return make


def streamed(reply, ids):
    pieces = []
    for index, token in enumerate(ids):
        if not reply.finish:
            pieces.append(reply.add(token, "length" if index == len(ids) - 1 else None))
    return pieces


@pytest.mark.parametrize("make_tokenizer", [byte_level, sentencepiece, metaspace])
def test_a_stream_gives_what_the_tokenizer_decodes_at_once(make_codec, make_tokenizer):
    tokenizer, chooser = make_tokenizer(), random.Random(0)
    codec = make_codec(tokenizer)
    for _ in range(300):
        ids = tokenizer.encode(" ".join(chooser.choices(WORDS, k=chooser.randint(1, 8)))).ids
        for silent in (0, 1, 5000):  # special tokens, and a row of padding
            ids.insert(chooser.randint(0, len(ids)), silent)
        whole = tokenizer.decode(ids)
        assert "".join(streamed(Reply(codec), ids)) == whole
        cut = chooser.randrange(len(ids))
        if "\ufffd" not in (prompt := tokenizer.decode(ids[:cut])):
            assert prompt + "".join(streamed(Reply(codec, ids[:cut]), ids[cut:])) == whole


def test_bytes_that_are_not_utf8_decode_as_the_tokenizer_does(make_codec):
    tokenizer, chooser = byte_level(), random.Random(1)
    codec = make_codec(tokenizer)
    for _ in range(300):
        ids = chooser.choices(range(tokenizer.get_vocab_size()), k=20)
        assert "".join(streamed(Reply(codec), ids)) == tokenizer.decode(ids)


def test_a_character_comes_whole_with_its_last_token(make_codec):
    codec = make_codec(byte_level())
    ids = codec.encode("🙂a")
    assert streamed(Reply(codec), ids) == ["", "", "", "🙂", "a"]
    assert streamed(Reply(codec, ids[:2]), ids[2:]) == ["", "🙂", "a"]


def test_stop_strings_cut_where_a_search_of_the_whole_text_would(make_codec):
    codec, chooser, stopped = make_codec(byte_level()), random.Random(2), 0
    for _ in range(500):
        text = "".join(chooser.choices(["the", " sky", "a", "aa", "b", "日"], k=12))
        starts = chooser.choices(range(len(text)), k=chooser.randint(1, 3))
        stops = [text[start : start + chooser.randint(1, 6)] + chooser.choice(["", "b", "x"]) for start in starts]
        hits = [(end, -len(stop)) for end in range(len(text) + 1) for stop in stops if text[:end].endswith(stop)]
        reply = Reply(codec, stops=stops)
        assert "".join(streamed(reply, codec.encode(text))) == (text[: sum(min(hits))] if hits else text)
        assert reply.finish == ("stop" if hits else "length")
        stopped += bool(hits)
    assert 100 < stopped < 450


def test_only_a_possible_start_of_a_stop_string_is_held_back(make_codec):
    codec = make_codec(byte_level())
    assert streamed(Reply(codec, stops=["XYZ"]), codec.encode("QXYQXY")) == ["Q", "", "", "XYQ", "", "XY"]


def test_an_end_token_is_not_shown_even_if_it_is_ordinary_text(make_codec):
    codec = make_codec(byte_level())
    assert Reply(codec).add(codec.encode("Q")[0], "stop") == ""


def test_raw_text_gets_one_bos_and_tokenize_none(make_codec):
    tokenizer = byte_level()
    codec, sky = make_codec(tokenizer, prefix_ids=[0]), tokenizer.encode("sky").ids
    assert codec.encode("sky") == sky
    assert codec.encode_raw("sky") == codec.encode_raw("<s>sky") == [0, *sky]
    assert codec.encode("the sky " * 2000) == tokenizer.encode("the sky " * 2000).ids


def test_a_huge_text_is_refused_early_but_one_of_long_tokens_is_kept_whole(make_codec):
    tokenizer = byte_level()
    tokenizer.add_tokens(["=" * 500])
    codec = make_codec(tokenizer)
    assert len(codec.encode_raw("=" * 500 * 400, context=512)) == 400
    with pytest.raises(RunError, match="more than twice"):
        codec.encode_raw("Q" * 500 * 400, context=512)


TEMPLATE = """\
{{ bos_token }}
{% set state = namespace(turns=0) %}
{% if tools is not none or documents is not none %}tools{% endif %}
{% for message in messages %}
    {% if message.role == 'system' and not loop.first %}{{ raise_exception('System comes first') }}{% endif %}
    {% if not message.content %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {% if message.role == 'assistant' %}
        {% generation %}{{ message.content | trim }}{{ eos_token }}{% endgeneration %}
    {% else %}
        {{ message | tojson }}{{ message | tojson(indent=2) }}{{ nothing }}
    {% endif %}
{% endfor %}
{{ state.turns }} {{ strftime_now('%Y') }} {{ enable_thinking is defined and enable_thinking }}
{% if add_generation_prompt %}assistant:{% endif %}
"""
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
CHAT = [
    {"role": "system", "content": "Be <brief> & 'kind', 日本語"},
    {"role": "user", "content": "Hello", "name": "n"},
    {"role": "assistant", "content": " Hi \n"},
    {"role": "user", "content": ""},
]


@pytest.mark.parametrize("variables", [{}, {"enable_thinking": True}])
def test_a_chat_has_the_tokens_that_transformers_gives(make_codec, variables):
    transformers = pytest.importorskip("transformers")
    oracle = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level(), chat_template=TEMPLATE, **SPECIAL)
    codec = make_codec(byte_level(), chat_templates={"default": TEMPLATE}, special_tokens=SPECIAL, prefix_ids=[0])
    want = oracle.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False, **variables)
    assert codec.encode_chat(CHAT, variables) == want
    assert want.count(0) == 1


def test_messages_as_clients_send_them_equal_their_plain_form(make_codec):
    codec = make_codec(byte_level(), chat_templates={"default": TEMPLATE}, special_tokens=SPECIAL)
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    sent = [{"role": "developer", "content": "s"}, {"role": "user", "content": parts, "name": None, "tool_calls": []}]
    plain = [{"role": "system", "content": "s"}, {"role": "user", "content": "a\nb"}]
    assert codec.encode_chat(sent) == codec.encode_chat(plain)


@pytest.mark.parametrize(
    ("templates", "message"),
    [
        ({}, "no chat template"),
        ({"default": "{% for %}"}, "not valid Jinja"),
        ({"default": "{{ raise_exception('No system role') }}"}, "No system role"),
        ({"default": "{{ messages[0].content + 1 }}"}, "refused these messages"),
        ({"default": "{{ messages.__class__.__mro__ }}"}, "unsafe"),
        ({"default": "{{ messages.pop() }}"}, "unsafe"),
        ({"default": "{{ dict.clear(messages[0]) }}"}, "no attribute 'clear'"),
        ({"default": "{% set n = namespace(a=dict.fromkeys('b')) %}{% set n.__html__ = 1 %}"}, "unsafe"),
    ],
)
def test_a_missing_faulty_or_prying_template_is_a_clear_error(make_codec, templates, message):
    codec = make_codec(byte_level(), chat_templates=templates)
    codec.preload()
    with pytest.raises(RunError, match=message):
        codec.encode_chat(CHAT)
