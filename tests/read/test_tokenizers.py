"""Tokenizers in older files, against sentencepiece and transformers; --tokenizer; and --chat-template."""

import json
import shutil

import pytest
from tokenizers import Tokenizer

from qcompile._checkpoint import load
from support import checkpoints
from support.checkpoints import BOS, EOS, MERGES, SPECIALS, TEMPLATE
from support.editing import assert_refused, edit_json, outcome
from support.sentencepieces import LLAMA, texts, train


@pytest.fixture
def bare(tmp_path):
    """A model with no tokenizer."""
    folder = checkpoints.safetensors(tmp_path / "bare", vocab_size=400, bos_token_id=1, eos_token_id=2).path
    for file in folder.glob("tokenizer*"):
        file.unlink()
    return folder


def encoder(checkpoint):
    tokenizer = Tokenizer.from_str(checkpoint.tokenizer)
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize(
    "options",
    [
        LLAMA,
        LLAMA | {"add_dummy_prefix": False, "user_defined_symbols": ["<turn>"]},
        LLAMA | {"remove_extra_whitespaces": True, "normalization_rule_name": "nmt_nfkc"},
        LLAMA | {"byte_fallback": False},
        LLAMA | {"model_type": "unigram"},
    ],
)
def test_tokenizer_model_against_sentencepiece(bare, options):
    oracle, checkpoint = train(bare, **options), load(bare)
    tokenizer = Tokenizer.from_str(checkpoint.tokenizer)
    for text in texts(300, "unseen Ω", *options.get("user_defined_symbols", [])):
        ids = oracle.encode(text)
        assert tokenizer.encode(text).ids == ids, text
        assert oracle.unk_id() in ids or tokenizer.decode(ids) == oracle.decode(ids)
    assert (checkpoint.text.prefix_ids, checkpoint.text.stop_ids) == ([1], [2])
    assert checkpoint.text.special_tokens == {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


@pytest.mark.parametrize("legacy", [True, False])
def test_tokenizer_model_against_transformers(bare, legacy):
    from transformers import AutoTokenizer

    size = train(bare, **LLAMA).get_piece_size()
    added = {size: {"content": "<|im_end|>", "special": True, "normalized": False}}
    options = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "add_bos_token": False, "chat_template": TEMPLATE}
    edit_json(bare / "tokenizer_config.json", added_tokens_decoder=added, **options)
    oracle, checkpoint = AutoTokenizer.from_pretrained(bare), load(bare)
    encode, compared = encoder(checkpoint), 0
    for text in texts(300, "</s>", "<|im_end|>"):
        # Before a stretch that starts with a space, transformers 5 adds none. With legacy we follow sentencepiece.
        if not (legacy and (text.startswith(" ") or "> " in text)):
            assert encode(text) == oracle.encode(text, add_special_tokens=False), text
            compared += 1
    assert compared > 150 and (checkpoint.text.prefix_ids, checkpoint.text.stop_ids) == ([], [2, size])


def test_refused_tokenizer_models(bare):
    train(bare, **LLAMA)
    file = bare / "tokenizer.model"
    whole = file.read_bytes()
    for content in (whole[:1000], whole[:16], b"IQ== 0\nIg== 1\n", b""):
        file.write_bytes(content)
        assert_refused(bare, "tokenizer.model", "cut short", "--tokenizer")
    train(bare, model_type="char")
    assert_refused(bare, "not a BPE or unigram model")
    edit_json(bare / "tokenizer_config.json", tokenizer_class="XLMRobertaTokenizer")
    assert_refused(bare, "XLMRobertaTokenizer")


def write_merges(folder, newline="\n"):
    vocabulary = checkpoints.tokenizer().get_vocab(with_added_tokens=False) | {SPECIALS[0]: BOS}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *MERGES, ""]), encoding="utf-8", newline=newline)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("listed_in", ["tokenizer_config.json", "added_tokens.json"])
@pytest.mark.parametrize("name", ["Qwen2Tokenizer", "GPT2Tokenizer"])
def test_vocab_and_merges_against_transformers(bare, name, listed_in, newline):
    import transformers

    write_merges(bare)
    edit_json(bare / "tokenizer_config.json", tokenizer_class=name, eos_token=SPECIALS[2])
    if listed_in == "added_tokens.json":
        edit_json(bare / listed_in, **{SPECIALS[2]: EOS, SPECIALS[1]: EOS - 1})
    else:
        added = {BOS + i: {"content": token, "special": True} for i, token in enumerate(SPECIALS)}
        edit_json(bare / listed_in, added_tokens_decoder=added)
    oracle = getattr(transformers, name).from_pretrained(bare)
    write_merges(bare, newline)
    checkpoint = load(bare)
    tokenizer = Tokenizer.from_str(checkpoint.tokenizer)
    for text in texts(200, *SPECIALS, "(in", " \n"):
        ids = oracle.encode(text, add_special_tokens=False)
        assert tokenizer.encode(text).ids == ids, text
        assert tokenizer.decode(ids, skip_special_tokens=False) == oracle.decode(ids)
    assert tokenizer.decode([EOS, BOS]) == "" and EOS in checkpoint.text.stop_ids and checkpoint.text.prefix_ids == []


def test_the_way_to_split_words_is_not_guessed(bare):
    write_merges(bare)
    assert_refused(bare, "vocab.json", "tokenizer_class", "--tokenizer")
    edit_json(bare / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    (bare / "merges.txt").write_text("\n".join(MERGES[:-2]), encoding="utf-8")
    assert_refused(bare, "merges.txt", "cut short")
    (bare / "merges.txt").unlink()
    assert_refused(bare, "merges.txt", "missing")


def test_tokenizer_as_a_folder_or_a_file(tmp_path):
    model = checkpoints.safetensors(tmp_path / "model").path
    wanted = outcome(load(model))
    other = shutil.copytree(model, tmp_path / "autre modèle")
    lone = (model / "tokenizer.json").rename(tmp_path / "mine.json")  # the model's other files still apply to it
    for given in (other, other / "tokenizer.json", other / "tokenizer_config.json", lone):
        assert outcome(load(model, tokenizer=given)) == wanted
    edit_json(other / "tokenizer_config.json", chat_template="{{ 1 }}")
    assert load(model, tokenizer=other).text.chat_templates == {"default": "{{ 1 }}"}
    assert_refused(model, "tokenizer.json is missing", "--tokenizer")
    assert_refused(model, "does not exist", "mine.json?", tokenizer=tmp_path / "mien.json")
    assert_refused(model, "not a tokenizer's file", tokenizer=other / "model.safetensors")


def test_tokenizer_for_a_gguf(tmp_path):
    pytest.importorskip("gguf")
    path = checkpoints.gguf(tmp_path, edit=lambda writer: writer.add_tokenizer_pre("novel")).path
    assert_refused(path, "'novel'", "--tokenizer")
    original = checkpoints.safetensors(tmp_path / "original").path
    wanted = load(original)
    lone = shutil.copy(original / "tokenizer.json", tmp_path)
    for given in (original, lone):
        checkpoint = load(path, tokenizer=given)
        assert (checkpoint.tokenizer, checkpoint.text, checkpoint.notes) == (wanted.tokenizer, wanted.text, [])
    train(tmp_path, model_type="bpe", max_sentencepiece_length=2)
    assert "differ at" in load(path, tokenizer=tmp_path / "tokenizer.model").notes[0]


@pytest.mark.parametrize("writer", ["safetensors", "gguf"])
def test_chat_template_as_text_or_a_file(tmp_path, writer):
    if writer == "gguf":
        pytest.importorskip("gguf")
    path, template = getattr(checkpoints, writer)(tmp_path / "model").path, "é {{ messages }}\n" * 400
    (tmp_path / "a.jinja").write_text(template, encoding="utf-8-sig", newline="\r\n")
    edit_json(tmp_path / "a.json", chat_template=template)
    for given in (template, tmp_path / "a.jinja", str(tmp_path / "a.json")):
        assert load(path, chat_template=given).text.chat_templates == {"default": template}
    (tmp_path / "empty").touch()
    for given, word in (("b.jinja", "neither"), ("", "neither"), ("{% if %}", "not valid Jinja"), (tmp_path, "folder")):
        assert_refused(path, "--chat-template", word, chat_template=given)
    assert_refused(path, "holds no Jinja", chat_template=tmp_path / "empty")


def test_a_given_template_brings_its_end_marker_and_mends_a_broken_one(tmp_path):
    checkpoints.safetensors(tmp_path, eos_token_id=BOS)
    edit_json(tmp_path / "tokenizer_config.json", eos_token=SPECIALS[0], chat_template="{% for %}")
    own, given = load(tmp_path), load(tmp_path, chat_template=TEMPLATE)
    assert own.text.stop_ids == [BOS] and "--chat-template" in own.notes[0]
    assert (given.text.stop_ids, given.notes) == ([BOS, EOS], [])
    (tmp_path / "chat_template.jinja").touch()
    assert_refused(tmp_path, "chat_template.jinja is empty")
