"""Oddities of checkpoints that people publish. Each must give the logits and token ids of the original model."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer

from qcompile._checkpoint import load
from support import checkpoints, families, gguf_models, schemes
from support.editing import assert_matches, assert_refused, edit_json
from support.exported import GEMMA2, LONG_PHI

VISION_KEYS = {"mm.tokens_per_image": 256, "vision.block_count": 27, "vision.attention.layer_norm_epsilon": 1e-6}
MARKERS = ["<start_of_turn>", "<end_of_turn>"]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("stray", [{"rope_type": "default", "rope_theta": None}, {"rope_theta": 10000.0}])
def test_a_layer_types_rope_outranks_keys_beside_it(tmp_path, stray):
    from transformers import AutoConfig

    case = families.saved(tmp_path, "gemma3_text")
    ropes = config_of(tmp_path)["rope_parameters"]
    edit_json(tmp_path / "config.json", rope_parameters=ropes | stray)
    assert AutoConfig.from_pretrained(tmp_path).rope_parameters["full_attention"] == ropes["full_attention"]
    assert_matches(case)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_sizes_repeated_outside_text_config(tmp_path, family):
    case, inner = families.saved(tmp_path, family), config_of(tmp_path)
    repeated = {key: inner[key] for key in ("num_hidden_layers", "num_attention_heads", "hidden_size")}
    outer = {"model_type": family.removesuffix("_text"), "text_config": inner}
    (tmp_path / "config.json").write_text(json.dumps(outer | repeated))
    assert_matches(case)
    (tmp_path / "config.json").write_text(json.dumps(inner | outer | {"text_config": {}}))
    assert_matches(case)


def test_ministral_under_mistrals_names(tmp_path):
    kinds = ["full_attention", "sliding_attention"]
    case = checkpoints.safetensors(tmp_path, "ministral", layer_types=kinds, sliding_window=12)
    for model_type, name in (("ministral", "MistralForCausalLM"), ("mistral", "MinistralForCausalLM")):
        edit_json(tmp_path / "config.json", model_type=model_type, architectures=[name])
        assert_matches(case)
    edit_json(tmp_path / "config.json", architectures=["LlamaForCausalLM"])
    assert_refused(tmp_path, "LlamaForCausalLM", "not supported")


def with_experts(folder, stored):
    """A gpt-oss in which `stored(name, weights)` replaces each stack, given as a view of [experts, outputs, inputs]."""
    case = families.saved(folder, "gpt_oss")
    tensors = load_file(folder / "model.safetensors")
    for name, stack in case.model.state_dict().items():
        if ".experts." in name:
            del tensors[name]
            tensors |= stored(name, stack if name.endswith("bias") else stack.transpose(1, 2))
    return case, {name: torch.as_tensor(tensor).contiguous().clone() for name, tensor in tensors.items()}


def test_unsloths_gpt_oss(tmp_path):
    rng = np.random.default_rng(0)

    def modules(name, stack):
        found = {}
        for index, own in enumerate(stack):
            parts = {"bias": own}
            if not name.endswith("bias"):
                parts, exact = schemes.bnb().write(rng, *own.shape)
                own.copy_(torch.from_numpy(exact))
            found |= {f"{name.removesuffix('_bias')}s.{index}.{part}": tensor for part, tensor in parts.items()}
        return found

    case, tensors = with_experts(tmp_path, modules)
    save_file({n.replace("router", "router.linear"): t for n, t in tensors.items()}, tmp_path / "model.safetensors")
    assert not assert_matches(case).ignored


def test_gpt_oss_blocks_that_were_named_twice(tmp_path):
    rng = np.random.default_rng(0)

    def blocks(name, stack):
        if name.endswith("bias"):
            return {name: stack}
        count, rows, columns = stack.shape
        parts, exact = schemes.mxfp4_writer("blocks", "scales")(rng, count * rows, columns)
        stack.copy_(torch.from_numpy(exact).reshape(stack.shape))
        shapes = {"blocks": (count, rows, -1, 16), "scales": (count, rows, -1)}
        return {f"{name}_blocks_{part}": array.reshape(shapes[part]) for part, array in parts.items()}

    case, tensors = with_experts(tmp_path, blocks)
    save_file(tensors, tmp_path / "model.safetensors")
    assert not assert_matches(case).ignored


def test_a_gguf_that_describes_its_vision_tower(tmp_path):
    tower = dict.fromkeys(("v.blk.0.attn_q.weight", "mm.mm_input_projection.weight"), np.ones((2, 32), np.float32))

    def edit(keys, tensors):
        keys |= VISION_KEYS
        tensors |= tower

    assert assert_matches(gguf_models.convert(tmp_path, "gemma3_text", edit=edit)).ignored.keys() == tower.keys()


def test_a_gemma_gguf_without_its_rope_is_refused(tmp_path):
    """Ollama's own conversions leave the base, the scaling and the epsilon to its code."""

    def edit(keys, tensors):
        for key in [key for key in keys if key.startswith("rope.")]:
            del keys[key]
        keys |= VISION_KEYS

    assert_refused(gguf_models.convert(tmp_path, "gemma3_text", edit=edit).path, "gemma3.rope.freq_base")


@pytest.mark.parametrize("family", ["gemma", "gemma3_text"])
def test_googles_gemma_tokenizer(tmp_path, family):
    """Its files have no add_space_prefix, and store user-defined symbols as ordinary pieces."""
    from sentencepiece import SentencePieceTrainer

    SentencePieceTrainer.train(
        sentence_iterator=iter(["the user asks the model for a table", "hello there, said the model"] * 4),
        model_prefix=str(tmp_path / "pieces"),
        model_type="bpe",
        vocab_size=310,
        byte_fallback=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=[*MARKERS, "<table>", "\n", "\n\n"],
        minloglevel=2,
        num_threads=1,
    )
    original = SentencePieceProcessor(model_file=str(tmp_path / "pieces.model"))
    tokens = original.id_to_piece(list(range(len(original))))

    def edit(keys, tensors):
        kinds = [2, 3, 3] + [6 if re.fullmatch("<0x..>", token) else 1 for token in tokens[3:]]
        text = {"model": "llama", "pre": "default", "tokens": tokens, "token_type": kinds}
        text["scores"] = original.get_score(list(range(len(tokens))))
        keys |= {f".tokenizer.ggml.{key}": value for key, value in text.items()}

    checkpoint = load(gguf_models.convert(tmp_path, family, edit=edit).path)
    tokenizer = Tokenizer.from_str(checkpoint.tokenizer)
    for text in ("hello there", " the <table>\n\nuser", "<start_of_turn>user\nhello<end_of_turn>\n<start_of_turn>"):
        assert tokenizer.encode(text).ids == original.encode(text)
    assert tokenizer.decode(original.encode("<start_of_turn> the <table><end_of_turn>")) == " the <table>"
    assert original.piece_to_id(MARKERS[1]) in checkpoint.text.stop_ids


@pytest.mark.parametrize(("family", "options"), [("phi3", LONG_PHI), ("gemma2", GEMMA2)])
def test_onnx_nodes_in_any_order(tmp_path, family, options):
    """Builder 0.8 lists LongRoPE's switch and Gemma's casts before the nodes that they read."""
    pytest.importorskip("onnx")
    from support.onnx_models import export

    assert_matches(export(tmp_path, family, edit=lambda graph: graph.node.reverse(), **options))
