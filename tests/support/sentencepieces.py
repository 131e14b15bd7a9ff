"""Awkward texts, and SentencePiece models trained on them."""

import io

import numpy as np
import pytest

FRAGMENTS = [
    "hello",
    " the",
    " ",
    "   ",
    "\n",
    "\t",
    "it's",
    "DON'T",
    "12345",
    "中文",
    "é",
    "e\u0301",
    "ﬁ",
    "🙂",
    "...",
]
LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
}


def texts(count, *extra):
    rng = np.random.default_rng(0)
    return ["".join(rng.choice([*FRAGMENTS, *extra], rng.integers(1, 12))) for _ in range(count)]


def train(folder, **options):
    sentencepiece = pytest.importorskip("sentencepiece")
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts(400)),
        model_writer=trained,
        vocab_size=380,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
