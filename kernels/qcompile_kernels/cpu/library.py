"""The shared libraries of a cpu artifact: a thread pool, and the model's kernels once for each instruction set."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from qcompile_kernels.activation import Activation, ClampedSwiglu
from qcompile_kernels.cpu.attention import (
    LATENT_HEADS,
    PAGE_TOKENS,
    SEGMENT,
    SOFTMAX_FLOATS,
    AttentionShape,
    LatentShape,
    Shape,
)
from qcompile_kernels.cpu.layout import PANEL, Layout
from qcompile_kernels.cpu.schedule import AVX2_READING, LEAST_TASKS, MOST_ABREAST, Reading
from qcompile_kernels.source import Source
from qcompile_templates import read, render

ROW_RUN = 16  # rows in one task of a kernel that works row by row
EPILOGUES = ("store", "add", "gate")
DELTA_COLUMNS = 64  # a recurrent state's columns are padded to this, the widest strip
MOST_TAPS = 64
PATCH_QUERIES = 128  # in one task of a tower's attention
LARGEST_PATCH_HEAD = 512  # that task keeps its queries on the stack, and sums a score in one float32 chain
POOL_FILE = "pool.so"

Walk = Literal["project", "project_heads", "project_experts"]  # how tasks map to panels and rows; they share tiles

_HEADERS = ("attend.h", "choices.h", "decode.h", "dot.h", "project.h", "rows.h", "sample.h", "vector.h")
_HEADERS_OF = {"recur": ("delta.h",), "route": ("experts.h", "route.h"), "vision": ("patches.h", "patch_attend.h")}
# The sources are vectorised and unrolled already, and the compiler's own attempts would double the build time.
_OPTIONS = (
    *("-std=gnu11", "-O2", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"),
    *("-fno-vectorize", "-fno-slp-vectorize", "-fno-unroll-loops", "-fomit-frame-pointer"),
)


@dataclass(frozen=True)
class InstructionSet:
    """Tiles are (rows of activations, vectors), as large as the registers allow."""

    name: str
    processor: str
    lanes: int
    tiles: tuple[tuple[int, int], ...]  # of quantized projections, by rising rows
    dense_vectors: tuple[int, ...]  # float weights' tiles are quick to build, so there is one for 1, 2, 3... rows
    attention_tile: tuple[int, int]
    latent_keys: int  # in a tile of LATENT_HEADS queries
    flags: str = ""  # in /proc/cpuinfo, to name the tuner's card; at load, pool.c decides
    reading: Reading = Reading()  # noqa: RUF009 (a tuple); for a plan that leaves it to the kernel

    @property
    def file(self) -> str:
        return f"{self.name}.so"

    def tiles_for(self, layout: Layout) -> tuple[tuple[int, int], ...]:
        return self.tiles if layout.encoding.quantized else tuple(enumerate(self.dense_vectors, 1))


_AVX2 = "x86_64+avx2+fma+f16c"
_AVX512 = "x86_64_v4+avx512vnni-prefer_256_bit"
_AVX512_TILES = ((1, 2), (2, 2), (4, 2), (6, 2))
_AVX2_TILES = ((1, 4), (2, 2), (4, 2))
_NEON_DENSE = (8, 8, 4, 4)
MACHINES = {
    "x86_64": (
        InstructionSet("avx512", _AVX512, 16, _AVX512_TILES, (2,) * 8, (6, 4), 4, "avx512_vnni avx512bw"),
        InstructionSet("avx2", _AVX2, 8, _AVX2_TILES, (4, 4, 2, 2, 2, 2), (6, 2), 3, "avx2 fma f16c", AVX2_READING),
        InstructionSet("portable", "x86_64", 4, ((1, 2),), (8, 4, 2, 2), (4, 2), 2),
    ),
    "aarch64": (
        InstructionSet("dotprod", "generic+dotprod", 4, ((1, 8), (4, 2)), _NEON_DENSE, (6, 4), 4, "asimddp"),
        InstructionSet("portable", "generic", 4, ((1, 4), (4, 2)), _NEON_DENSE, (6, 4), 4),
    ),
}


def prefixes(machines: Sequence[str]) -> dict[str, str]:
    """What each architecture's files and kernels start with. A qrun that expects only one finds the first."""
    return {machine: f"{machine}-" if index else "" for index, machine in enumerate(machines)}


def rounded_bytes(layout: Layout, columns: int) -> int:
    """The size of a row of activations once rounded for this layout: each block has three 4-byte fields too."""
    return layout.blocks(columns) * (layout.block + 12)


def activation_terms(activation: Activation) -> tuple[float, float, float, float]:
    """The struct Activation of rows.h."""
    if isinstance(activation, ClampedSwiglu):
        return activation.limit, activation.slope, 0, 1
    slope = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(x)) / 2 is sigmoid(2 x)
    return {"silu": (math.inf, 1, 0, 0), "gelu_tanh": (math.inf, slope, 0.044715 * slope, 0)}[activation]


@dataclass
class Library:
    """Collects the kernels that a plan needs. Each method returns a kernel's name."""

    gate_run: int
    _projected: dict[str, Layout] = field(default_factory=dict)
    _embedded: dict[str, Layout] = field(default_factory=dict)
    _walks: set[tuple[str, Walk]] = field(default_factory=set)
    _attentions: set[Shape] = field(default_factory=set)
    _used: set[str] = field(default_factory=set)

    def use(self, name: str) -> str:
        """A kernel, or a part of one, that is the same for every model and is left out of those that lack it."""
        self._used.add(name)
        return name

    def embed(self, layout: Layout) -> str:
        self._embedded[layout.name] = layout
        return f"embed_{layout.name}"

    def round(self, layout: Layout) -> str:
        self._projected[layout.name] = layout
        return f"round{layout.block}"

    def project(self, layout: Layout, walk: Walk = "project") -> str:
        self._projected[layout.name] = layout
        self._walks.add((layout.name, walk))
        return f"{walk}_{layout.name}"

    def cache(self, shape: Shape) -> str:
        self._attentions.add(shape)
        return f"cache_{shape.name}"

    def split(self, shape: Shape) -> str:
        self._attentions.add(shape)
        return f"split_{shape.name}"

    def attend(self, shape: Shape) -> str:
        self._attentions.add(shape)
        return f"attend_{shape.name}"

    def sources(self, machine: str, prefix: str = "") -> list[Source]:
        def source(file: str, processor: str, text: str, headers: tuple[str, ...] = ()) -> Source:
            options = ("-target", f"{machine}-linux-gnu.2.17", f"-mcpu={processor}", *_OPTIONS)
            return Source(prefix + file, "zig", text, options, tuple((name, read(f"cpu/{name}")) for name in headers))

        sets = MACHINES[machine]
        headers = tuple(sorted({*_HEADERS, *(name for used in self._used for name in _HEADERS_OF.get(used, ()))}))
        kernels = [source(each.file, each.processor, self._render(each, headers), headers) for each in sets]
        return [*kernels, source(POOL_FILE, sets[-1].processor, read("cpu/pool.c"))]

    def _render(self, instructions: InstructionSet, headers: tuple[str, ...]) -> str:
        constants = {
            "PANEL": PANEL,
            "PAGE_TOKENS": PAGE_TOKENS,
            "LATENT_HEADS": LATENT_HEADS,
            "SEGMENT": SEGMENT,
            "SOFTMAX_FLOATS": SOFTMAX_FLOATS,
            "DELTA_COLUMNS": DELTA_COLUMNS,
            "MOST_TAPS": MOST_TAPS,
            "GATE_RUN": self.gate_run,
            "ROW_RUN": ROW_RUN,
            "MOST_ABREAST": MOST_ABREAST,
            "LEAST_TASKS": LEAST_TASKS,
            "OWN_PREFETCH": instructions.reading.prefetch,
            "OWN_ABREAST": instructions.reading.abreast,
            "MOST_TILE_ROWS": max(instructions.tiles[-1][0], len(instructions.dense_vectors)),
            **{f"EPILOGUE_{name.upper()}": number for number, name in enumerate(EPILOGUES)},
            **{f"USES_{name}": 1 for name in sorted(self._used)},
        }
        if "vision" in self._used:
            constants |= {"PATCH_QUERIES": PATCH_QUERIES, "LARGEST_PATCH_HEAD": LARGEST_PATCH_HEAD}
            constants |= zip(("PATCH_TILE_ROWS", "PATCH_TILE_VECTORS"), instructions.attention_tile, strict=True)
        layouts = sorted((self._projected | self._embedded).items())
        walks = {name: sorted(walk for owner, walk in self._walks if owner == name) for name, _ in layouts}
        shapes = sorted(self._attentions, key=lambda shape: shape.name)
        return render(
            "cpu/library.c.jinja",
            instructions=instructions,
            constants=constants,
            headers=headers,
            blocks=sorted({layout.block for layout in self._projected.values() if layout.rounds}),
            codecs=[(layout, walks[name], name in self._embedded) for name, layout in layouts],
            attentions=[shape for shape in shapes if isinstance(shape, AttentionShape)],
            latents=[shape for shape in shapes if isinstance(shape, LatentShape)],
        )
