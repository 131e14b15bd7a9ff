"""Runs the CUDA launches of one attention stage, on scattered pages and with NaN wherever nothing was written."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from emulator.rig import Boxes, from_bits, usable
from qcompile._matrix import narrowed
from qcompile._stages import AttendStage
from qcompile._targets.cuda import attention, latent
from qcompile._targets.cuda.program import Program
from qcompile_kernels.cuda.attention import PAGE_TOKENS, TILE_TOKENS
from qcompile_kernels.cuda.projection import DECODE_TOKENS


def on_card(stage, card):
    """With types that the card has."""
    output = replace(stage.output, dtype=usable(stage.output.dtype, card))
    stage = replace(stage, output=output, cache_dtype=usable(stage.cache_dtype, card))
    if isinstance(stage, AttendStage):
        return stage
    key_up, value_up = (narrowed(up, stage.cache_dtype) for up in (stage.latent.key_up, stage.latent.value_up))
    return replace(stage, latent=replace(stage.latent, key_up=key_up, value_up=value_up))


def lower(stage, card="sm90"):
    program, stage = Program(card), on_card(stage, card)
    (attention if isinstance(stage, AttendStage) else latent).attend(program, stage)
    return program


class PagedLayer:
    """Holds sequences of these lengths, with random sources. Those in `long` take the long rope.

    `layouts` has the Layout of each sequence that holds images. If `verifying` is set, short tokens go in pairs.
    """

    def __init__(self, rig, stage, lengths, long=(), layouts=None):
        self.layouts, self.verifying = layouts or {}, False
        self.rig, self.stage, self.program, self.long = rig, on_card(stage, rig.card), lower(stage, rig.card), long
        rng, counts = np.random.default_rng(0), [-(-length // PAGE_TOKENS) for length in lengths]
        self.sources = [rng.standard_normal((length, stage.source.width), np.float32) for length in lengths]
        self.tables = np.split(1 + rng.permutation(sum(counts)), np.cumsum(counts)[:-1])  # page 0 is nobody's
        self.window = getattr(stage, "window", 0)
        (page_bytes,) = self.program.caches["window" if self.window else "kv"].page_bytes
        self.cache = np.full((1 + sum(counts), page_bytes), 0xFF, np.uint8)
        self.weights = {}
        for name, packed in self.program.weights.packed.items():
            self.weights[name] = np.concatenate([piece().view(np.uint8).ravel() for piece in packed.pieces])
            assert self.weights[name].size == packed.size

    def fill(self):
        """Cache every sequence whole, without attending."""
        ropes = [launch for launch in self.program.launches if "rope" in launch.kernel]
        self.step([(i, 0, len(source)) for i, source in enumerate(self.sources)], ropes)

    def step(self, pieces, launches=None):
        """Each piece is a sequence, and the start and stop of its tokens. Returns their results."""
        program, stage, inputs = self.program, self.stage, self._inputs(pieces)
        tokens = len(inputs["positions"])
        counts = {"tokens": tokens, "short_tokens": len(inputs["short_rows"]), "tiles": len(inputs["tiles"])}
        counts["pairs"] = len(inputs["pairs"]) * self.verifying
        counts["spliced"] = sum((self.layouts[i].images[a:b] >= 0).sum() for i, a, b in pieces if i in self.layouts)
        if not counts["spliced"]:
            del inputs["places"], inputs["sights"]
        decode = tokens <= DECODE_TOKENS
        source, output = program.edge(stage.source).name, program.edge(stage.output, decode).name
        buffers = {
            name: np.full((buffer.row_count(tokens, 0), buffer.row_bytes), 0xFF, np.uint8)
            for name, buffer in program.buffers.items()
        }
        rows = np.concatenate([self.sources[i][start:stop] for i, start, stop in pieces])
        buffers[source].view(np.float32)[:, : stage.source.width] = rows
        buffers[output][:] = 0
        values = self.weights | inputs | buffers | {"kv": self.cache, "window": self.cache}

        def value_of(kind, name, value):
            if kind in ("int", "float", "null"):
                return {"int": int(value), "float": float(value), "null": None}[kind]
            if kind == "cache_map":
                return Boxes(self.cache.reshape(-1, program.caches[name].row_bytes), PAGE_TOKENS)
            return counts[name] if kind == "count" else values[name]

        for launch in launches or program.launches:
            if all(low <= counts[of] <= (np.inf if high is None else high) for of, low, high in launch.when):
                grid = [size * -(-counts.get(by, 1) // per) + plus for size, by, per, plus in launch.grid]
                self.rig.launch(program.kernels[launch.kernel], grid, *(value_of(*a) for a in launch.arguments))

        got = from_bits(buffers[output].view(np.uint16), stage.output.dtype)
        if decode:  # a lane's eight columns of every 32 are together
            got = got.reshape(len(got), -1, 4, 4, 2).swapaxes(2, 3).reshape(got.shape)
        assert not got[tokens:].any() and not got[:, stage.output.width :].any()
        return got[:tokens, : stage.output.width]

    def _inputs(self, pieces):
        lists = defaultdict(list, short_rows=[], tiles=[], pairs=[])
        for i, start, stop in pieces:
            first, count, positions = len(lists["positions"]), stop - start, np.arange(start, stop)
            freed = max(start + 1 - self.window, 0) // PAGE_TOKENS if self.window else 0
            axes, sights = np.stack([positions] * 3, 1), positions + 1
            if i in self.layouts:
                axes, _, sights = (each[start:stop] for each in self.layouts[i])
            lists["lengths"] += list(positions + 1)
            lists["positions"] += list(axes[:, 0])
            lists["places"] += list(axes[:, 1:])
            lists["sights"] += list(sights)
            lists["slots"] += list(self.tables[i][positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS)
            lists["page_starts"] += [len(lists["pages"]) + 1 - freed] * count
            lists["pages"] += [0, *self.tables[i][freed : -(-stop // PAGE_TOKENS)], 0]
            lists["long_ropes"] += [i in self.long] * count
            if count <= self.program.short_limit:
                lists["short_rows"] += range(first, first + count)
                lists["pairs"] += [(first + at, first + min(at + 1, count - 1)) for at in range(0, count, 2)]
            else:
                lists["tiles"] += [(first + at, min(count - at, TILE_TOKENS)) for at in range(0, count, TILE_TOKENS)]
        prefix = {name: "window_" for name in ("slots", "page_starts", "pages") if self.window}
        return {prefix.get(name, "") + name: np.array(values, np.int32) for name, values in lists.items()}

    def errors(self, pieces, wanted, heads):
        """Of each token's heads in this step, relative to their length. `wanted` has each sequence's true results."""
        want = np.concatenate([wanted[i][start:stop] for i, start, stop in pieces])
        want = want.reshape(len(want), heads, -1)
        return np.linalg.norm(self.step(pieces).reshape(want.shape) - want, axis=2) / np.linalg.norm(want, axis=2)
