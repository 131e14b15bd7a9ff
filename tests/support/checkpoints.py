"""Seeded tiny checkpoints, written without any of our code, each with transformers' float32 logits.

    case = safetensors(tmp_path, "qwen3", dtype="float16", shard_size="100KB", head_dim=64)
    case = gptq(tmp_path, group_size=32, sym=False)
    case = gguf(tmp_path, "qwen2", types={"attn_v": "Q8_0", "": "Q4_0"}, shards=3)

Compile `case.path`, and compare with `case.logits` on `case.tokens`, or with `case.oracle(token_ids)`.
Other keywords go to the transformers config: see SIZES. Only `gguf` needs the gguf package.
"""

import json
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

SIZES = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MERGES = ["Ġ t", "h e", "Ġt he", "i n", "Ġ a", "e r", "o n", "l l", "he ll", "hell o", "Ġ Ġ", "r e", "a t", "Ġ w"]
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
BOS, TURN, EOS = range(256 + len(MERGES), 256 + len(MERGES) + 3)  # only the llama models put BOS before raw text
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QWEN2_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass
class Case:
    path: Path  # what to compile
    model: torch.nn.Module  # float32, holding exactly the values that the files stand for

    @cached_property
    def tokens(self):
        return np.random.default_rng(0).integers(self.model.config.vocab_size, size=48).tolist()

    @cached_property
    def logits(self):
        return self.oracle(self.tokens)

    @property
    def weights(self):
        return {name: tensor.numpy() for name, tensor in self.model.state_dict().items()}

    def oracle(self, token_ids):
        with torch.no_grad():
            return self.model(torch.tensor([list(token_ids)])).logits[0].numpy()


def relative_errors(got, want):
    """One for each position."""
    return np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)


@cache
def tokenizer(adds_bos=False):
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [merge.replace(" ", "") for merge in MERGES]
    made = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [tuple(m.split()) for m in MERGES]))
    made.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(QWEN2_SPLIT), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    made.decoder = decoders.ByteLevel()
    made.add_special_tokens(SPECIALS)
    if adds_bos:
        made.post_processor = processors.TemplateProcessing(f"{SPECIALS[0]} $A", special_tokens=[(SPECIALS[0], BOS)])
    return made


def random_model(architecture="llama", seed=0, dtype="float32", **config):
    """A float32 model whose values fit `dtype`. Attention is sharp and no norm is one, so that mistakes show."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = SIZES | {"bos_token_id": BOS, "eos_token_id": EOS} | config
    if not architecture.startswith("deepseek"):  # those take it for the size of the rope
        config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    plain = {"rope_type": "default", "rope_theta": 1000.0}
    by_type = {"full_attention": plain, "sliding_attention": plain | {"rope_theta": 100.0}}
    config["rope_parameters"] = deepcopy(config.get("rope_parameters", by_type if "gemma3" in architecture else plain))
    settings = AutoConfig.for_model(architecture, **config)
    model = AutoModelForCausalLM.from_config(settings, attn_implementation="eager", dtype=torch.float32)
    model.config.architectures = [type(model).__name__]
    for layer in model.model.layers if architecture == "gpt_oss" else ():
        layer.mlp.experts.limit = settings.swiglu_limit  # transformers 5.17 takes 7, whatever the config says
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "norm" in name:
            values = parameter + 0.25 * noise  # it starts at 1, or at 0 where 1 is added
        elif name.endswith("A_log"):
            values = torch.linspace(-6, 0, len(noise)) + 0.3 * noise  # some heads remember for hundreds of tokens
        elif name.endswith("sinks"):
            values = 1 + noise
        elif name.endswith("bias"):
            values = 0.3 * noise
        elif "embed_tokens" in name:
            values = 0.25 * noise
        else:
            inputs = parameter.shape[1 if architecture == "gpt_oss" else -1]
            values = noise * inputs**-0.5 * (1.2 if "q_proj" in name or "k_proj" in name else 1)
        parameter.copy_(values.to(getattr(torch, dtype)))
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_((0.2 * torch.randn(buffer.shape, generator=generator)).to(getattr(torch, dtype)))
    return model


def safetensors(folder, architecture="llama", *, dtype="bfloat16", shard_size="1GB", seed=0, **config):
    """Written by save_pretrained."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    folder = Path(folder)
    saved = random_model(architecture, seed, dtype, **config).to(getattr(torch, dtype))
    saved.save_pretrained(folder, max_shard_size=shard_size)
    _write_text(folder, architecture)
    return Case(folder, random_model(architecture, seed, dtype, **config))  # a cast would round the rope's table


def gptq(folder, architecture="llama", *, group_size=64, sym=True, version=1, dtype="float16", seed=0, **config):
    """Every projection rounded to the nearest of 16 levels, in GPTQ's layout. The head stays in `dtype`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    model, tensors = random_model(architecture, seed, dtype, **config), {}
    for name, parameter in model.named_parameters():
        if not name.endswith("_proj.weight"):
            tensors[name] = parameter.to(getattr(torch, dtype)).clone()
            continue
        weight = parameter.numpy()
        size = weight.shape[1] if group_size == -1 else group_size
        groups, starts = np.arange(weight.shape[1]) // size, np.arange(0, weight.shape[1], size)
        low, high = np.minimum.reduceat(weight, starts, 1), np.maximum.reduceat(weight, starts, 1)
        scales = (2 * np.maximum(-low, high) / 15 if sym else (high - low) / 15).astype(np.float16)
        zeros = np.full(scales.shape, 8) if sym else np.rint(-low / scales).clip(1, 15).astype(int)
        codes = (np.rint(weight / scales[:, groups]) + zeros[:, groups]).clip(0, 15).astype(int)
        weight[:] = (codes - zeros[:, groups]) * scales[:, groups].astype(np.float64)
        stored = {
            "qweight": pack_nibbles(codes).T,
            "qzeros": pack_nibbles(zeros.T - (version == 1)),
            "scales": scales.T,
            "g_idx": groups.astype(np.int32),
        }
        tensors |= {name.replace("weight", part): torch.from_numpy(array.copy()) for part, array in stored.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": "gptq", "bits": 4, "group_size": group_size, "sym": sym, "desc_act": False}
    settings["checkpoint_format"] = "gptq" if version == 1 else "gptq_v2"
    described = json.loads(model.config.to_json_string()) | {"dtype": dtype, "quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(described, indent=1))
    _write_text(folder, architecture)
    return Case(folder, model)


def pack_nibbles(fields):
    """Eight to an int32, along the last axis, lowest first."""
    words = (fields.reshape(len(fields), -1, 8).astype(np.int64) << np.arange(0, 32, 4)).sum(-1)
    return words.astype(np.uint32).view(np.int32)


def gguf(folder, architecture="llama", *, types="Q4_0", shards=1, seed=0, edit=None, **config):
    """Written by gguf-py. `types` is one type, or {part of a tensor's name: type}, where the first match holds.

    `edit(writer)` may add metadata or tensors before the file is written.
    """
    import gguf as library

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    model = random_model(architecture, seed, **config)
    settings, parameters = model.config, dict(model.named_parameters())
    types = {"": types} if isinstance(types, str) else types
    per_shard = -(-len(parameters) // shards) if shards > 1 else 0
    writer = library.GGUFWriter(folder / "tiny.gguf", architecture, split_max_tensors=per_shard)
    family = {name: member for member, name in library.MODEL_ARCH_NAMES.items()}[architecture]
    names = library.get_tensor_name_map(family, settings.num_hidden_layers)
    for name, parameter in parameters.items():
        stored_name, values = names.get_name(name, try_suffixes=(".weight", ".bias")), parameter.numpy()
        order = np.arange(len(values))
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            order = order.reshape(-1, 2, settings.head_dim // 2).swapaxes(1, 2).ravel()
        kind = "F32" if values.ndim == 1 else next(kind for part, kind in types.items() if part in stored_name)
        kind = library.GGMLQuantizationType[kind]
        stored = library.quantize(values[order], kind)
        values[order] = library.dequantize(stored, kind)
        writer.add_tensor(stored_name, stored, raw_dtype=kind)
    _describe_gguf(writer, model)
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Case(writer.format_shard_names(folder / "tiny.gguf")[0], model)


def _describe_gguf(writer, model):
    import gguf as library

    settings = model.config
    rope, size = settings.rope_parameters, settings.head_dim
    writer.add_block_count(settings.num_hidden_layers)
    writer.add_context_length(settings.max_position_embeddings)
    writer.add_embedding_length(settings.hidden_size)
    writer.add_feed_forward_length(settings.intermediate_size)
    writer.add_head_count(settings.num_attention_heads)
    writer.add_head_count_kv(settings.num_key_value_heads)
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_layer_norm_rms_eps(settings.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(library.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq.numpy()).astype(np.float32))
    tokens = [tokenizer().id_to_token(i) or f"[PAD{i}]" for i in range(settings.vocab_size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types([1 if i < BOS else 3 if i <= EOS else 5 for i in range(len(tokens))])
    writer.add_token_merges(MERGES)
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(EOS)
    writer.add_add_bos_token(settings.model_type == "llama")
    writer.add_chat_template(TEMPLATE)


def _write_text(folder, architecture):
    tokenizer(architecture == "llama").save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": SPECIALS[0], "eos_token": SPECIALS[2]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TEMPLATE}))
