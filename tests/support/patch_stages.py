"""A tower's own stages side by side in one program, each with edges of its own, and what torch makes of them."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from cpu import rig
from qcompile import _stages
from qcompile._stages import Edge, Opening, Scaling
from qrun._plan import EMBEDDINGS, PIXELS, VISION
from qrun._step import Limits

LIMITS = Limits(tokens=40, outputs=40, sequences=2, context=64, threads=3, patches=180, image_tokens=45)
TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
PIXEL_WIDTH, TEXT_WIDTH = 147, 150
TOKEN_ROWS = np.random.default_rng(0).standard_normal((9, TEXT_WIDTH), np.float32)


def make_stages(dtype, heads):
    """By name. `heads` are triples of their number, their size and whether they turn."""
    rng, stages = np.random.default_rng(0), {}

    def add(name, kind, width, source_width, *options, dtype=dtype, rows="patches"):
        stages[name] = kind(Edge(name, width, dtype, rows), Edge(f"{name}-in", source_width, rows="patches"), *options)

    stages["pixels"] = _stages.PixelsStage(Edge("patch", PIXEL_WIDTH, dtype, "patches"))
    table = rng.standard_normal((6, 6, 531), np.float32)
    stages["place"] = _stages.PlaceStage(Edge("place", 531, rows="patches"), table)
    for name, width, abreast, own in (("norm", 1150, 1, dtype), ("f32-norm", 70, 1, "f32"), ("merge", 37, 4, dtype)):
        weight, bias = rng.standard_normal((2, width), np.float32)
        rows = "image_tokens" if abreast > 1 else "patches"
        add(name, _stages.LayerNormStage, abreast * width, width, Scaling(weight, 1e-3), bias, dtype=own, rows=rows)
    add("gelu", _stages.ActivateStage, 539, 539, "gelu", dtype="f32")
    add("gelu_tanh", _stages.ActivateStage, 539, 539, "gelu_tanh", 0.25)
    add(EMBEDDINGS, _stages.PoolStage, 150, 150, 4, dtype="f32", rows="image_tokens")
    for count, size, turns in heads:
        frequencies = (100.0 ** -np.linspace(0, 1, size // 4)).astype(np.float32) if turns else None
        options = count, size, size**-0.5, frequencies
        add(f"attend{count}x{size}", _stages.PatchAttendStage, count * size, 3 * count * size, *options)
    return stages


def with_text(stages):
    """The text's logits are its spliced embeddings."""
    embed = rig.feed(TOKEN_ROWS, "logits")
    return [embed, _stages.SpliceStage(embed.output), Opening(VISION), *stages.values()]


def places_of(rows, columns):
    """The four patches of a token are consecutive."""
    row, column = np.mgrid[:rows, :columns].reshape(2, rows // 2, 2, -1, 2).swapaxes(2, 3).reshape(2, -1)
    return np.stack(np.broadcast_arrays(row, column, rows, columns), axis=1).astype(np.int32)


def expected(stage, source, places):
    x, places = torch.tensor(source).double(), torch.tensor(places).long()
    match stage:
        case _stages.PlaceStage():
            table, size = torch.tensor(stage.table).double().permute(2, 0, 1)[None], places[0, 2:].tolist()
            stretched = functional.interpolate(table, size, mode="bilinear", align_corners=True)[0]
            x = x + stretched[:, places[:, 0], places[:, 1]].T
        case _stages.LayerNormStage():
            weight, bias = torch.tensor(stage.scaling.weight).double(), torch.tensor(stage.bias).double()
            x = functional.layer_norm(x, x.shape[1:], weight, bias, stage.scaling.epsilon)
        case _stages.ActivateStage():
            x = functional.gelu(x, approximate="none" if stage.kind == "gelu" else "tanh") * stage.gain
        case _stages.PoolStage():
            x = x.reshape(-1, stage.count, x.shape[1]).mean(1)
        case _stages.PatchAttendStage():
            heads = x.reshape(len(x), 3, stage.heads, -1).permute(1, 2, 0, 3)
            if stage.frequencies is not None:
                angles = (places[:, :2, None] * torch.tensor(stage.frequencies).double()).flatten(1).repeat(1, 2)
                first, second = heads[:2].chunk(2, -1)
                heads[:2] = heads[:2] * angles.cos() + torch.cat([-second, first], -1) * angles.sin()
            heads = heads.to(TYPES[stage.output.dtype]).double()
            x = functional.scaled_dot_product_attention(*heads, scale=stage.scale).transpose(0, 1)
    return x.reshape(-1, stage.output.width).numpy()


def run(device, stages, places, make_source):
    """Returns each stage's source, and its output with the padding. `make_source` takes a shape."""
    buffers, sources = device._plan.buffers, {}

    def buffer(edge):
        return next(name for name in buffers if name.split(".")[0] == edge.role)

    for name, stage in stages.items():
        edge = getattr(stage, "source", stage.output)
        sources[name] = make_source((len(places), edge.width)).astype(np.float32)
        if name != PIXELS:
            padding = buffers[buffer(edge)].row_bytes // 4 - edge.width
            device.write(buffer(edge), np.pad(sources[name], ((0, 0), (0, padding))).view(np.int32))
    tokens = len(device.embed(sources[PIXELS], places))
    for name, stage in stages.items():
        rows, held = len(places) if stage.output.rows == "patches" else tokens, buffer(stage.output)
        words = torch.tensor(device.read(held, rows * buffers[held].row_bytes // 4))
        yield name, sources[name], words.view(TYPES[stage.output.dtype]).reshape(rows, -1).double().numpy()


def check_against_torch(device, stages, rows, columns):
    """First a larger image leaves NaN in every buffer's rows."""
    for _ in run(device, stages, places_of(rows + 2, columns), partial(np.full, fill_value=np.nan)):
        pass
    rng, places = np.random.default_rng(rows), places_of(rows, columns)
    for name, source, got in run(device, stages, places, lambda shape: rng.normal(0.5, 1.5, shape)):
        edge = stages[name].output
        limit = {"f32": 1e-5, "f16": 2**-10, "bf16": 2**-7}[edge.dtype]  # the odds and the result are rounded
        assert rig.row_errors(got[:, : edge.width], expected(stages[name], source, places)).max() < limit, name
        assert not got[:, edge.width :].any(), name


def check_splice(device):
    tokens = np.arange(37) % len(TOKEN_ROWS)
    plain, splices = rig.lone_step(tokens.tolist()), np.full(37, -1, np.int32)
    splices[[0, 5, 6, 20, 36]] = 3, 0, 1, 2, 4
    spliced = np.random.default_rng(1).standard_normal((5, TEXT_WIDTH), np.float32)
    step = replace(plain, spliced=spliced, splices=splices, places=plain.positions.repeat(2), sights=plain.lengths)
    want = np.where(splices[:, None] < 0, TOKEN_ROWS[tokens], spliced[splices])
    np.testing.assert_array_equal(rig.run(device, step)[1], want)
    np.testing.assert_array_equal(rig.run(device, plain)[1], TOKEN_ROWS[tokens])
