"""Tokenizers, templates, and the ids that begin and end a text."""

import io
import json

import jinja2
import numpy as np
import pytest
from tokenizers import Tokenizer

from qcompile._checkpoint import load
from qcompile._containers import gguf_file
from qcompile._json import Settings
from qcompile._text import gguf as gguf_text
from qcompile._text.splitters import SPLITTERS
from support import checkpoints
from support.checkpoints import BOS, EOS, TEMPLATE, TURN
from support.editing import assert_refused, edit_json

FRAGMENTS = [
    "hello",
    " the",
    " ",
    "    ",
    "\n",
    "\r\n",
    "\t",
    "it's",
    "DON'T",
    "12345",
    "中文",
    "é",
    "🙂",
    "...",
    "aaa",
]


def random_texts(count, extra=()):
    rng = np.random.default_rng(0)
    return ["".join(rng.choice([*FRAGMENTS, *extra], rng.integers(1, 12))) for _ in range(count)]


def from_metadata(**keys):
    return gguf_text.read(Settings({f"tokenizer.ggml.{key}": value for key, value in keys.items()}, "test"), 1 << 20)


@pytest.fixture
def folder(tmp_path):
    return checkpoints.safetensors(tmp_path).path


@pytest.mark.parametrize("writer", ["safetensors", "gguf"])
@pytest.mark.parametrize(("architecture", "prefix"), [("llama", [BOS]), ("qwen2", [])])
def test_both_containers_give_the_source_tokenizer(tmp_path, writer, architecture, prefix):
    if writer == "gguf":
        pytest.importorskip("gguf")
    checkpoint = load(getattr(checkpoints, writer)(tmp_path, architecture).path)
    tokenizer, text = Tokenizer.from_str(checkpoint.tokenizer), checkpoint.text
    for sample in random_texts(200, ["<|im_end|>", "<|im_", "[PAD300]"]):
        ids = tokenizer.encode(sample, add_special_tokens=False).ids
        assert ids == checkpoints.tokenizer().encode(sample).ids
        assert tokenizer.decode([*ids, 300], skip_special_tokens=False) == sample
    assert (text.prefix_ids, text.chat_templates) == (prefix, {"default": TEMPLATE})
    assert text.special_tokens == {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    assert EOS in text.stop_ids and TURN not in text.stop_ids


def test_llama_cpp_ids_of_the_shared_files(shared):
    """The tokenizer alone, so this covers files whose weights we cannot read."""
    files = sorted(shared.glob("checkpoints/*/*/tokenization.json"))
    assert files
    for file in files:
        expected = json.loads(file.read_text())
        entry = file.parent / json.loads((file.parent / "case.json").read_text())["entry"]
        text = gguf_text.read(gguf_file.read_split(entry)[1], 1 << 20)
        tokenizer = Tokenizer.from_str(text.tokenizer)
        assert bool(text.settings.prefix_ids) == expected["adds_bos"]
        for case in expected["cases"]:
            assert tokenizer.encode(case["text"]).ids == case["ids"], (file, case["text"])
            if "<" not in case["text"]:
                assert tokenizer.decode(case["ids"]) == case["text"]
        for case in expected["disputed"]:
            assert tokenizer.encode(case["text"]).ids in (case["ids"], case["source_tokenizer_ids"])


@pytest.mark.parametrize("space_prefix", [True, False])
def test_against_sentencepiece(space_prefix):
    sentencepiece = pytest.importorskip("sentencepiece")
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(random_texts(400)),
        model_writer=trained,
        model_type="bpe",
        vocab_size=380,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=space_prefix,
        minloglevel=2,
    )
    oracle = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = range(oracle.get_piece_size())
    text = from_metadata(
        model="llama",
        tokens=[oracle.id_to_piece(i) for i in ids],
        scores=[oracle.get_score(i) for i in ids],
        token_type=[
            2 if oracle.is_unknown(i) else 3 if oracle.is_control(i) else 6 if oracle.is_byte(i) else 1 for i in ids
        ],
        add_space_prefix=space_prefix,
    )
    tokenizer = Tokenizer.from_str(text.tokenizer)
    assert (text.settings.prefix_ids, text.settings.stop_ids) == ([1], [2])
    for sample in random_texts(300, ["unseen Ω"]):
        assert tokenizer.encode(sample).ids == oracle.encode(sample), sample
        assert tokenizer.decode(oracle.encode(sample)) == sample


def test_sentencepiece_ties_go_left_and_a_space_follows_special_tokens():
    tokens = ["<unk>", "<s>", "</s>", "▁", "▁▁", "▁▁▁", "a"]
    text = from_metadata(model="llama", tokens=tokens, token_type=[2, 3, 3, 1, 1, 1, 1])
    assert Tokenizer.from_str(text.tokenizer).encode("<s>    a</s>a").tokens == [
        "<s>",
        "▁▁▁",
        "▁▁",
        "a",
        "</s>",
        "▁",
        "a",
    ]


@pytest.mark.parametrize("name", SPLITTERS)
def test_every_splitter_keeps_all_the_text(name):
    source = checkpoints.tokenizer()
    tokens = [source.id_to_token(i) for i in range(BOS)]
    tokenizer = Tokenizer.from_str(
        from_metadata(model="gpt2", pre=name, tokens=tokens, merges=checkpoints.MERGES).tokenizer
    )
    for sample in random_texts(20):
        assert tokenizer.decode(tokenizer.encode(sample).ids) == sample


def test_deepseek_v2_cuts_words_by_case_and_script():
    text = from_metadata(model="gpt2", pre="deepseek-llm", tokens=["a"], merges=[])
    sample = "It's 2024 \u00e9t\u00e9\u4e2d\u6587\uff01 \u0531\u0561\n ok  "
    cuts = Tokenizer.from_str(text.tokenizer).pre_tokenizer.pre_tokenize_str(sample)
    words = "It|'|s| |2024| \u00e9|t|\u00e9|\u4e2d\u6587|\uff01| \u0531|\u0561|\n| ok|  "
    assert [sample[start:stop] for _, (start, stop) in cuts] == words.split("|")


def test_gemma_stops_at_its_turn_and_text_ends_but_not_at_html():
    tokens, kinds = ["<pad>", "<eos>", "<bos>", "<unk>", "<end_of_turn>", "</s>"], [3, 3, 3, 3, 4, 4]
    ids = {"eos_token_id": 4, "bos_token_id": 2, "unknown_token_id": 3}
    settings = from_metadata(model="llama", tokens=tokens, token_type=kinds, **ids).settings
    assert (settings.stop_ids, settings.prefix_ids) == ([1, 4], [2])


def test_a_gpt_oss_reply_goes_on_after_its_reasoning(folder):
    markers = ["<|channel|>", "<|end|>", "<|return|>", "<|call|>"]
    source = Tokenizer.from_file(str(folder / "tokenizer.json"))
    source.add_special_tokens(markers)
    source.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template="".join(markers))
    tokens, ids = [source.id_to_token(i) for i in range(EOS + 5)], list(range(EOS + 1, EOS + 5))
    stored = from_metadata(model="gpt2", pre="gpt-4o", tokens=tokens, merges=[], token_type=[1] * BOS + [3] * 7)
    saved = load(folder)
    for tokenizer, settings in ((stored.tokenizer, stored.settings), (saved.tokenizer, saved.text)):
        assert [number in settings.stop_ids for number in ids] == [False, False, True, True]
        assert Tokenizer.from_str(tokenizer).encode("".join(markers), add_special_tokens=False).ids == ids
        assert Tokenizer.from_str(tokenizer).decode(ids) == "<|channel|><|end|>"


def test_gguf_settings(tmp_path):
    pytest.importorskip("gguf")

    def edit(writer):
        writer.add_eot_token_id(7)
        writer.add_string("tokenizer.chat_template.tool_use", "tools")
        writer.add_float32("general.sampling.temp", 0.6)
        writer.add_int32("general.sampling.top_k", 20)

    text = load(checkpoints.gguf(tmp_path, edit=edit).path).text
    assert text.stop_ids == [7, BOS, EOS]  # BOS is <|endoftext|>
    assert text.chat_templates == {"default": TEMPLATE, "tool_use": "tools"}
    assert text.generation == {"temperature": 0.6, "top_k": 20}


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda writer: writer.add_tokenizer_pre("novel"), ["'novel'", "llama-bpe"]),
        (lambda writer: writer.kv_data[0].pop("tokenizer.ggml.pre"), ["tokenizer.ggml.pre"]),
        (lambda writer: writer.kv_data[0].pop("tokenizer.ggml.merges"), ["tokenizer.ggml.merges"]),
        (lambda writer: writer.add_tokenizer_model("t5"), ["'t5'", "SentencePiece"]),
        (lambda writer: writer.add_token_types([1]), ["token_type", "320"]),
        (lambda writer: writer.add_bool("tokenizer.ggml.normalizer.lowercase", True), ["lowercase"]),
    ],
)
def test_refused_gguf_tokenizers(tmp_path, edit, words):
    pytest.importorskip("gguf")
    assert_refused(checkpoints.gguf(tmp_path, edit=edit).path, *words)


def test_truncation_padding_and_dropout_are_removed(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    expected = tokenizer.encode("hello the " * 20).ids
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=100)
    tokenizer.model.dropout = 0.9
    tokenizer.save(str(folder / "tokenizer.json"))
    assert Tokenizer.from_str(load(folder).tokenizer).encode("hello the " * 20).ids == expected


def test_stop_ids_come_from_every_file(folder):
    edit_json(folder / "config.json", eos_token_id=1)
    edit_json(folder / "generation_config.json", eos_token_id=[2, 3, 9999])
    edit_json(folder / "tokenizer_config.json", eos_token={"content": "%"})
    edit_json(folder / "special_tokens_map.json", eos_token="&")
    assert load(folder).text.stop_ids == [1, 2, 3, 4, 5, EOS]  # the last only because the template ends turns with it


def test_templates(folder):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert load(folder).text.chat_templates == {"default": "plain", "tool_use": "tools"}
    edit_json(folder / "tokenizer_config.json", "chat_template")
    assert load(folder).text.chat_templates == {}
    edit_json(folder / "chat_template.json", chat_template="json")
    assert load(folder).text.chat_templates == {"default": "json"}
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "rag.jinja").write_text("documents")
    (folder / "chat_template.jinja").write_text("file\n")
    assert load(folder).text.chat_templates == {"default": "file\n", "rag": "documents"}


@pytest.mark.parametrize(
    ("architecture", "options", "prefix"),
    [
        ("qwen2", {"add_bos_token": True}, [BOS]),
        ("llama", {"add_bos_token": True}, [BOS]),
        ("llama", {"add_bos_token": False}, [BOS]),  # transformers' generic class obeys tokenizer.json
        ("llama", {"add_bos_token": False, "tokenizer_class": "LlamaTokenizerFast"}, []),
    ],
)
def test_add_bos_token(tmp_path, architecture, options, prefix):
    checkpoints.safetensors(tmp_path, architecture)
    edit_json(tmp_path / "tokenizer_config.json", **options)
    assert load(tmp_path).text.prefix_ids == prefix


def test_a_null_bos_token_is_not_taken_from_the_config(tmp_path):
    from transformers import AutoTokenizer

    checkpoints.safetensors(tmp_path, "qwen2")
    edit_json(tmp_path / "tokenizer_config.json", bos_token=None, chat_template="{{ bos_token }}|{{ eos_token }}")
    text = load(tmp_path).text
    wanted = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template([{"role": "user"}], tokenize=False)
    assert jinja2.Template(text.chat_templates["default"]).render(text.special_tokens) == wanted == "|<|im_end|>"


def test_stop_strings_that_are_not_applied_get_a_note(folder):
    edit_json(folder / "generation_config.json", stop_strings=["User:"], presence_penalty=0.0)
    assert load(folder).notes == ["These settings of generation_config.json are not applied: stop_strings."]


def test_generation_defaults(folder):
    assert load(folder).text.generation == {}
    edit_json(folder / "generation_config.json", temperature=0.7, top_p=0.8, top_k=20)
    assert load(folder).text.generation == {"temperature": 0.7, "top_p": 0.8, "top_k": 20}
    edit_json(folder / "generation_config.json", do_sample=False, top_k=-1)
    assert load(folder).text.generation == {"temperature": 0, "top_p": 0.8}
    edit_json(folder / "generation_config.json", top_p=3)
    assert_refused(folder, "generation_config.json", "top_p")


def test_tokens_added_only_in_the_tokenizer_config(folder):
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={EOS + 1: {"content": "<tool>", "special": True}})
    assert Tokenizer.from_str(load(folder).tokenizer).encode("<tool>", add_special_tokens=False).ids == [EOS + 1]
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={EOS + 5: {"content": "<tool>"}})
    assert_refused(folder, "tokenizer_config.json", "<tool>")


def test_missing_or_foreign_tokenizer(tmp_path):
    checkpoints.safetensors(tmp_path, vocab_size=200, bos_token_id=0, eos_token_id=1)
    assert_refused(tmp_path, "tokenizer.json", "200 rows")
    (tmp_path / "tokenizer.json").unlink()
    assert_refused(tmp_path, "tokenizer.json", "missing")
