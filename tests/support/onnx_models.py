"""Tiny decoders laid out as onnxruntime-genai's builder does it, with transformers' logits for the same weights.

    case = export(tmp_path, "qwen3", bits=4, zeros="packed", layout="split", embedding="int4")

`edit(graph)` may change the GraphProto before it is saved. Other keywords go to the transformers config.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper

from support import checkpoints

FLOATS = {"float32": TensorProto.FLOAT, "float16": TensorProto.FLOAT16, "bfloat16": TensorProto.BFLOAT16}
CONTRIBUTED = ("MatMulNBits", "GatherBlockQuantized", "GroupQueryAttention", "RotaryEmbedding", "SkipSimplified")
CONTRIBUTED += ("MoE", "QMoE")


def export(folder, architecture="llama", *, edit=None, external=True, **options):
    """bits:       2, 4 or 8, or None for float MatMuls
    zeros:      None, "packed" or "float"
    layout:     "packed" gives the attention one input, "split" three, and "separate" also has rope nodes
    embedding:  "float", "int4" or "uint4". With tie_word_embeddings, it is the head's tensor.

    LongRoPE's tables lie behind an If, or with the "separate" layout one after the other.
    """
    own = {"bits": 4, "block": 32, "zeros": None, "layout": "packed", "embedding": "float", "dtype": "float32"}
    own |= {"act_order": False, "norms_inside": False}
    own |= {key: options.pop(key) for key in list(options) if key in own}
    model = checkpoints.random_model(architecture, dtype=own["dtype"], **options)
    graph = _Writer(model, **own).graph()
    if edit:
        edit(graph)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx.data").unlink(missing_ok=True)
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    proto = helper.make_model(graph, opset_imports=versions, ir_version=10)
    onnx.save(proto, folder / "model.onnx", save_as_external_data=external, location="model.onnx.data")
    described = {
        "type": architecture.replace("gpt_oss", "gptoss"),
        "context_length": model.config.max_position_embeddings,
    }
    described |= {"eos_token_id": [checkpoints.EOS, 7], "decoder": {"filename": "model.onnx"}}
    search = {"do_sample": True, "temperature": 0.6, "top_k": 20, "num_beams": 1}
    (folder / "genai_config.json").write_text(json.dumps({"model": described, "search": search}))
    checkpoints._write_text(folder, architecture)
    return checkpoints.Case(folder, model)


def pack(fields, bits):
    """Along the last axis, lowest first, padded to a whole byte."""
    count = 8 // bits
    fields = np.pad(fields, [(0, 0)] * (fields.ndim - 1) + [(0, -fields.shape[-1] % count)])
    return (fields.reshape(*fields.shape[:-1], -1, count) << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)


def rows_of(module, widths):
    return [SimpleNamespace(weight=weight, bias=None) for weight in module.weight.split(widths)]


class _Writer:
    def __init__(self, model, **options):
        self.model, self.config, self.nodes, self.stored = model, model.config, [], []
        self.gemma = self.config.model_type.startswith("gemma")
        self.rng = np.random.default_rng(0)
        self.__dict__.update(options)

    def node(self, kind, *inputs, outputs=1, **attributes):
        name = f"{kind}_{len(self.nodes)}"
        made = [f"{name}/{index}" for index in range(outputs)]
        domain = "com.microsoft" if kind.startswith(CONTRIBUTED) else ""
        self.nodes.append(helper.make_node(kind, inputs, made, name, domain=domain, **attributes))
        return made[0] if outputs == 1 else made

    def tensor(self, role, kind, shape, content):
        self.stored.append(helper.make_tensor(f"{role}_{len(self.stored)}", kind, shape, content.tobytes(), raw=True))
        return self.stored[-1].name

    def floats(self, role, values):
        stored = torch.as_tensor(values).to(getattr(torch, self.dtype)).contiguous()
        return self.tensor(role, FLOATS[self.dtype], stored.shape, stored.view(torch.uint8).numpy())

    def integers(self, values):
        return self.node("Constant", value=onnx.numpy_helper.from_array(np.array(values, np.int64)))

    def number(self, value):
        stored = torch.tensor([value]).to(getattr(torch, self.dtype)).view(torch.uint8).numpy().tobytes()
        return self.node("Constant", value=helper.make_tensor("", FLOATS[self.dtype], [], stored, raw=True))

    def quantize(self, modules, bits, with_zeros, groups=None):
        """Gives the modules new weights, made from random codes, scales and zero points."""
        rows, columns = sum(len(module.weight) for module in modules), modules[0].weight.shape[1]
        blocks = -(-columns // self.block)
        codes = self.rng.integers(2**bits, size=(rows, blocks * self.block))
        zeros = 2 ** (bits - 1) - self.rng.integers(2, size=(rows, blocks)) * with_zeros
        scales = self.rng.uniform(2, 4, (rows, blocks)) * self.rng.choice([-1, 1], (rows, blocks))
        scales = torch.tensor(scales / 2**bits / columns**0.5).to(getattr(torch, self.dtype)).float().numpy()
        groups = np.arange(columns) // self.block if groups is None else groups
        weights = torch.tensor((codes[:, :columns] - zeros[:, groups]) * scales[:, groups])
        for module, part in zip(modules, weights.split([len(module.weight) for module in modules]), strict=True):
            module.weight.copy_(part)
        return codes, scales, zeros

    def weights(self, *modules):
        """The inputs of a product after its first, and its attributes."""
        weight = torch.cat([module.weight for module in modules])
        if not self.bits:
            return [self.floats("weight", weight.T)], {}
        rows, columns = weight.shape
        groups = self.rng.permutation(columns) // self.block if self.act_order else None
        codes, scales, zeros = self.quantize(modules, self.bits, bool(self.zeros), groups)
        packed = pack(codes.reshape(rows, -1, self.block), self.bits)
        inputs = [self.tensor("codes", TensorProto.UINT8, packed.shape, packed), self.floats("scales", scales), ""]
        if self.zeros == "packed":
            inputs[2] = self.tensor("zeros", TensorProto.UINT8, pack(zeros, self.bits).shape, pack(zeros, self.bits))
        elif self.zeros:
            inputs[2] = self.floats("zeros", zeros.ravel())
        if self.act_order:
            inputs.append(self.tensor("g_idx", TensorProto.INT32, [columns], groups.astype(np.int32)))
        return inputs, {"K": columns, "N": rows, "bits": self.bits, "block_size": self.block}

    def linear(self, source, *modules, weights=None):
        inputs, attributes = weights or self.weights(*modules)
        product = self.node("MatMulNBits" if attributes else "MatMul", source, *inputs, **attributes)
        if modules[0].bias is None:
            return product
        return self.node("Add", product, self.floats("bias", torch.cat([module.bias for module in modules])))

    def embed(self, head):
        table, hidden = self.model.model.embed_tokens, self.config.hidden_size
        if self.config.tie_word_embeddings and not self.bits:
            return self.node("Gather", self.node("Transpose", head[0], perm=[1, 0]), "input_ids")
        if self.config.tie_word_embeddings:
            shape = [len(table.weight), (hidden + -hidden % self.block) * self.bits // 8]
            inputs = [self.node("Reshape", head[0], self.integers(shape)), "input_ids", *head[1:]]
            rows = self.node("GatherBlockQuantized", *inputs, bits=self.bits, block_size=self.block)
            return self.node("Slice", rows, *map(self.integers, ([0], [hidden], [-1]))) if hidden % self.block else rows
        if self.embedding == "float":
            return self.node("Gather", self.floats("table", table.weight), "input_ids")
        signed = self.embedding == "int4"
        codes, scales, zeros = self.quantize([table], 4, not signed)
        kind = TensorProto.INT4 if signed else TensorProto.UINT4
        stored = self.tensor("table", kind, codes.shape, pack((codes.ravel() - 8 * signed) % 16, 4))
        points = "" if signed else self.tensor("zeros", kind, zeros.shape, pack(zeros.ravel(), 4))
        inputs = stored, "input_ids", self.floats("scales", scales), points
        return self.node("GatherBlockQuantized", *inputs, block_size=self.block)

    def norm_weight(self, module):
        return self.floats("norm", module.weight + self.gemma)

    def norm(self, module, stream, update=None):
        """The normed stream, and the stream with its update."""
        weight, epsilon = self.norm_weight(module), self.config.rms_norm_eps
        if not update:
            return self.node("SimplifiedLayerNormalization", stream, weight, epsilon=epsilon, axis=-1), stream
        return self.node("SkipSimplifiedLayerNormalization", stream, update, weight, epsilon=epsilon, outputs=4)[::3]

    def attention(self, index, module, normed, lengths, tables):
        size, (positions, *tables) = self.config.head_dim, tables
        if hasattr(module, "qkv_proj"):
            projections = rows_of(
                module.qkv_proj, [self.config.hidden_size, *[self.config.num_key_value_heads * size] * 2]
            )
        else:
            projections = module.q_proj, module.k_proj, module.v_proj
        widths, separate = [len(part.weight) for part in projections], self.layout == "separate"
        if separate:
            inputs = [self.linear(normed, part) for part in projections]
        elif self.layout == "split":
            inputs = self.node("Split", self.linear(normed, *projections), self.integers(widths), axis=-1, outputs=3)
        else:
            inputs = [self.linear(normed, *projections), "", ""]
        norms = [module.q_norm, module.k_norm] if hasattr(module, "q_norm") else []
        for place, norm in enumerate([] if self.norms_inside else norms):
            heads = self.norm(norm, self.node("Reshape", inputs[place], self.integers([0, -1, size])))[0]
            inputs[place] = self.node("Reshape", heads, self.integers([0, -1, widths[place]]))
        if separate:
            turned = int(size * self.config.rope_parameters.get("partial_rotary_factor", 1))
            for place in range(2):
                partial = {"rotary_embedding_dim": turned, "num_heads": widths[place] // size} if turned < size else {}
                inputs[place] = self.node("RotaryEmbedding", inputs[place], positions, *tables, **partial)
        inputs += [f"past.{index}.key", f"past.{index}.value", *lengths, *([] if separate else tables)]
        attributes = {"num_heads": widths[0] // size, "kv_num_heads": widths[1] // size, "scale": module.scaling}
        attributes |= {"do_rotary": int(not separate), "local_window_size": self.window(index)}
        attributes["softcap"] = getattr(self.config, "attn_logit_softcapping", None) or 0.0
        if hasattr(module, "sinks"):
            inputs += ["", "", self.floats("sinks", module.sinks)]
        if self.norms_inside:
            inputs += [""] * 5 + [self.norm_weight(norm) for norm in norms]
            attributes["qk_norm_epsilon"] = self.config.rms_norm_eps
        return self.linear(self.node("GroupQueryAttention", *inputs, outputs=3, **attributes)[0], module.o_proj)

    def window(self, index):
        kinds = getattr(self.config, "layer_types", None)
        slides = not kinds or kinds[index] == "sliding_attention"
        return (slides and getattr(self.config, "sliding_window", None)) or -1

    def angles(self, length, *kind):
        """Cosines and sines, from transformers' own rope at this length."""
        both = self.model.model.rotary_emb(torch.ones(1), torch.arange(length)[None], *kind)
        pairs = len(getattr(self.model.model.rotary_emb, "_".join([*kind, "inv_freq"])))
        return [table[0, :, :pairs] for table in both]

    def rope(self, total, *kind):
        """The positions, the cosines and the sines."""
        long = self.angles(self.config.max_position_embeddings, *kind)
        if "long_factor" not in self.config.rope_parameters:
            return "position_ids", *map(self.floats, ("cos", "sin"), long)
        short = self.angles(self.config.original_max_position_embeddings)
        limit = self.integers(len(short[0]))
        if self.layout == "separate":
            beyond = self.node("GreaterOrEqual", self.node("ReduceMax", "position_ids", keepdims=0), limit)
            shift = self.node("Mul", self.node("Cast", beyond, to=TensorProto.INT64), limit)
            tables = map(torch.cat, zip(short, long, strict=True))
            return self.node("Add", shift, "position_ids"), *map(self.floats, ("cos", "sin"), tables)
        branches = {}
        for side, tables in (("then_branch", long), ("else_branch", short)):
            names = [f"{side}/{self.floats('table', table)}" for table in tables]
            nodes = [helper.make_node("Constant", [], [name], value=self.stored.pop()) for name in names[::-1]]
            outputs = [helper.make_tensor_value_info(name, FLOATS[self.dtype], None) for name in names]
            branches[side] = helper.make_graph(nodes, side, [], outputs)
        return "position_ids", *self.node("If", self.node("Greater", total, limit), outputs=2, **branches)

    def mlp(self, module, normed):
        if hasattr(module, "experts"):
            return self.mixture(module, normed)
        if hasattr(module, "gate_up_proj"):
            gate, up = self.node("Split", self.linear(normed, module.gate_up_proj), axis=-1, num_outputs=2, outputs=2)
        else:
            gate, up = self.linear(normed, module.gate_proj), self.linear(normed, module.up_proj)
        if self.gemma:
            activated = self.node("Gelu", gate, approximate="tanh")
        else:
            activated = self.node("Mul", gate, self.node("Sigmoid", gate))
        return self.linear(self.node("Mul", activated, up), module.down_proj)

    def mixture(self, module, normed):
        logits = self.node("Reshape", self.linear(normed, module.router), self.integers([-1, len(module.router.bias)]))
        inputs, points = [], []
        for name in ("gate_up_proj", "down_proj"):
            stack = getattr(module.experts, name).transpose(1, 2)
            if self.bits:
                members = [SimpleNamespace(weight=weight) for weight in stack]
                stored = self.quantize(members, self.bits, bool(self.zeros))
                codes, scales, zeros = (part.reshape(*stack.shape[:2], -1) for part in stored)
                codes, zeros = (pack(part, self.bits) for part in (codes, zeros))
                inputs += [self.tensor("codes", TensorProto.UINT8, codes.shape, codes), self.floats("scales", scales)]
                points += [self.tensor("zeros", TensorProto.UINT8, zeros.shape, zeros) if self.zeros else ""]
            else:
                inputs.append(self.floats("experts", stack))
            inputs.append(self.floats("bias", getattr(module.experts, f"{name}_bias")))
        attributes = {
            "activation_type": "swiglu",
            "activation_alpha": 1.702,
            "activation_beta": 1.0,
            "swiglu_fusion": 1,
        }
        attributes |= {"swiglu_limit": self.config.swiglu_limit, "normalize_routing_weights": 1}
        attributes |= {"k": self.config.num_experts_per_tok}
        if not self.bits:
            return self.node("MoE", normed, logits, *inputs, **attributes)
        attributes |= {"expert_weight_bits": self.bits, "block_size": self.block}
        return self.node("QMoE", normed, logits, *inputs, "", "", "", *points, **attributes)

    def graph(self):
        body, one = self.model.model, self.integers([1])
        last = self.node("Sub", self.node("ReduceSum", "attention_mask", one, keepdims=0), one)
        total = self.node("Gather", self.node("Shape", "attention_mask"), self.integers(1))
        lengths = [self.node("Cast", length, to=TensorProto.INT32) for length in (last, total)]
        head = self.weights(self.model.lm_head)
        stream, update = self.embed(head[0]), None
        if self.gemma:
            stream = self.node("Mul", stream, self.number(round(self.config.hidden_size**0.5, 2)))
        by_kind = "full_attention" in self.config.rope_parameters
        kinds = [(kind,) for kind in self.config.layer_types] if by_kind else [()] * len(body.layers)
        ropes = {kind: self.rope(total, *kind) for kind in dict.fromkeys(kinds)}
        for index, layer in enumerate(body.layers):
            normed, stream = self.norm(layer.input_layernorm, stream, update)
            update = self.attention(index, layer.self_attn, normed, lengths, ropes[kinds[index]])
            if hasattr(layer, "pre_feedforward_layernorm"):
                update = self.norm(layer.post_attention_layernorm, update)[0]
                normed, stream = self.norm(layer.pre_feedforward_layernorm, stream, update)
                update = self.norm(layer.post_feedforward_layernorm, self.mlp(layer.mlp, normed))[0]
            else:
                normed, stream = self.norm(layer.post_attention_layernorm, stream, update)
                update = self.mlp(layer.mlp, normed)
        logits = self.linear(self.norm(body.norm, stream, update)[0], self.model.lm_head, weights=head)
        if cap := getattr(self.config, "final_logit_softcapping", None):
            logits = self.node("Mul", self.node("Tanh", self.node("Div", logits, self.number(cap))), self.number(cap))
        self.nodes.append(helper.make_node("Cast", [logits], ["logits"], to=TensorProto.FLOAT))
        inputs = dict.fromkeys(["input_ids", "attention_mask", "position_ids"], TensorProto.INT64)
        caches = [f"past.{index}.{part}" for index in range(len(body.layers)) for part in ("key", "value")]
        inputs |= dict.fromkeys(caches, FLOATS[self.dtype])
        declared = [helper.make_tensor_value_info(name, kind, None) for name, kind in inputs.items()]
        result = helper.make_tensor_value_info("logits", TensorProto.FLOAT, None)
        return helper.make_graph(self.nodes, "decoder", declared, [result], self.stored)
