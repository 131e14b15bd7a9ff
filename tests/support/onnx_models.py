"""Tiny decoders laid out as onnxruntime-genai's builder does it, with transformers' logits for the same weights.

    case = export(tmp_path, "qwen3", bits=4, zeros="packed", layout="split", embedding="int4")

`edit(graph)` may change the GraphProto before it is saved. Other keywords go to the transformers config.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper

from support import checkpoints

FLOATS = {"float32": TensorProto.FLOAT, "float16": TensorProto.FLOAT16, "bfloat16": TensorProto.BFLOAT16}
CONTRIBUTED = ("MatMulNBits", "GatherBlockQuantized", "GroupQueryAttention", "RotaryEmbedding", "SkipSimplified")


def export(folder, architecture="llama", *, edit=None, external=True, **options):
    """bits:       2, 4 or 8, or None for float MatMuls
    zeros:      None, "packed" or "float"
    layout:     "packed" gives the attention one input, "split" three, and "separate" also has rope nodes
    embedding:  "float", "int4" or "uint4". With tie_word_embeddings, it is the head's tensor.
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
    described = {"type": architecture, "context_length": model.config.max_position_embeddings}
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


class _Writer:
    def __init__(self, model, **options):
        self.model, self.config, self.nodes, self.stored = model, model.config, [], []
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

    def norm(self, module, stream, update=None):
        """The normed stream, and the stream with its update."""
        weight, epsilon = self.floats("norm", module.weight), self.config.rms_norm_eps
        if not update:
            return self.node("SimplifiedLayerNormalization", stream, weight, epsilon=epsilon, axis=-1), stream
        return self.node("SkipSimplifiedLayerNormalization", stream, update, weight, epsilon=epsilon, outputs=4)[::3]

    def attention(self, index, module, normed, lengths, tables):
        projections, size = (module.q_proj, module.k_proj, module.v_proj), self.config.head_dim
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
            inputs[:2] = [self.node("RotaryEmbedding", part, "position_ids", *tables) for part in inputs[:2]]
        inputs += [f"past.{index}.key", f"past.{index}.value", *lengths, *([] if separate else tables)]
        attributes = {"num_heads": widths[0] // size, "kv_num_heads": widths[1] // size, "scale": size**-0.5}
        attributes |= {"do_rotary": int(not separate), "local_window_size": -1, "softcap": 0.0}
        if self.norms_inside:
            inputs += [""] * 5 + [self.floats("norm", norm.weight) for norm in norms]
            attributes["qk_norm_epsilon"] = self.config.rms_norm_eps
        return self.linear(self.node("GroupQueryAttention", *inputs, outputs=3, **attributes)[0], module.o_proj)

    def graph(self):
        body, one = self.model.model, self.integers([1])
        angles = torch.outer(torch.arange(self.config.max_position_embeddings).float(), body.rotary_emb.inv_freq)
        gain = body.rotary_emb.attention_scaling
        tables = self.floats("cos", angles.cos() * gain), self.floats("sin", angles.sin() * gain)
        last = self.node("Sub", self.node("ReduceSum", "attention_mask", one, keepdims=0), one)
        total = self.node("Gather", self.node("Shape", "attention_mask"), self.integers(1))
        lengths = [self.node("Cast", length, to=TensorProto.INT32) for length in (last, total)]
        head = self.weights(self.model.lm_head)
        stream, update = self.embed(head[0]), None
        for index, layer in enumerate(body.layers):
            normed, stream = self.norm(layer.input_layernorm, stream, update)
            update = self.attention(index, layer.self_attn, normed, lengths, tables)
            normed, stream = self.norm(layer.post_attention_layernorm, stream, update)
            gate, up = self.linear(normed, layer.mlp.gate_proj), self.linear(normed, layer.mlp.up_proj)
            gated = self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)
            update = self.linear(gated, layer.mlp.down_proj)
        logits = self.linear(self.norm(body.norm, stream, update)[0], self.model.lm_head, weights=head)
        self.nodes.append(helper.make_node("Cast", [logits], ["logits"], to=TensorProto.FLOAT))
        inputs = dict.fromkeys(["input_ids", "attention_mask", "position_ids"], TensorProto.INT64)
        caches = [f"past.{index}.{part}" for index in range(len(body.layers)) for part in ("key", "value")]
        inputs |= dict.fromkeys(caches, FLOATS[self.dtype])
        declared = [helper.make_tensor_value_info(name, kind, None) for name, kind in inputs.items()]
        result = helper.make_tensor_value_info("logits", TensorProto.FLOAT, None)
        return helper.make_graph(self.nodes, "decoder", declared, [result], self.stored)
