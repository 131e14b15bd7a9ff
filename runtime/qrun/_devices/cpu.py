"""The CPU as a device: it maps the weights, resolves the plan once, and runs each step in one native call."""

import ctypes
import mmap
import os
import platform
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from qrun._artifact import Image
from qrun._choices import CHOICE, SCORES, Choices, mask_words, read_scores
from qrun._devices.cpu_checks import check_choices, check_indices
from qrun._devices.cpu_host import available_memory, usable_cores
from qrun._devices.cpu_pool import Pool, Program, instruction_sets, open_library, reserve
from qrun._errors import RunError
from qrun._pages import divide_memory
from qrun._plan import COLLECTIVES, EMBEDDINGS, PIXELS, SPLICED, TEXT, VISION, Argument, Launch, Plan
from qrun._request import Logprobs
from qrun._step import SAMPLING, Floats, Indices, Limits, Step, padded, vision_counts

if TYPE_CHECKING:
    from qrun._ranks.links import Links

MOST_THREADS = 1024
CACHE_SHARE = 0.8  # of the memory that the weights leave


class CpuDevice:
    overlaps = False

    def __init__(
        self, image: Image, limits: Limits, instructions: str | None = None, links: "Links | None" = None
    ) -> None:
        """`instructions` names an instruction set; the default is the best that this processor has."""
        plan = self._plan = image.plan
        self._links, self._limits = links, limits
        threads = usable_cores() if limits.threads is None else limits.threads
        if not 1 <= threads <= MOST_THREADS:
            raise RunError(f"--threads must be from 1 to {MOST_THREADS}, not {threads}.")
        library = cache(lambda file: open_library(image.kernels / file))
        # Of the architectures in a plan, all but the first have their name as a prefix.
        prefix = f"{platform.machine()}-" if f"{platform.machine()}-pool" in plan.kernels else ""
        pool_library = library(plan.kernels[f"{prefix}pool"].file)
        built = {name.partition("@")[2] for name in plan.kernels}
        self.instruction_sets = [name for name in instruction_sets(pool_library) if prefix + name in built]
        chosen = instructions or self.instruction_sets[0]
        if chosen not in self.instruction_sets:
            raise RunError(f"This processor cannot run {chosen} kernels. It runs {', '.join(self.instruction_sets)}.")
        self.description = f"CPU ({chosen}, {threads} thread{'s' * (threads > 1)})"

        self._weights: _Weights | None = _Weights(image)
        weights = self._weights.memory
        available = available_memory() // limits.sharers
        # Weights that crowd memory can be read again from their file, so the cache always gets a part.
        room = int(CACHE_SHARE * max(available - weights.size, available // 8))
        self._shares = shares = divide_memory(plan, limits, room)
        self.pages, self.window_pages, self.seats = shares
        caches = {
            name: [reserve(shares.of(name) * size) for size in group.page_bytes] for name, group in plan.caches.items()
        }
        states = [reserve(shares.seats * size) for size in plan.state_bytes]
        self._buffers = {
            # A kernel may read, but not use, one vector past the last row.
            name: reserve(buffer.row_bytes * limits.rows(buffer) + 64)
            for name, buffer in plan.buffers.items()
        }
        self._inputs = {name: np.zeros(size, np.int32) for name, size in _input_sizes(plan, limits).items()}
        self._inputs["sampling"] = np.zeros(limits.outputs, SAMPLING)
        self._choices = np.zeros(limits.outputs, CHOICE)
        self._patch_places = np.zeros((limits.patches, 4), np.int32)
        inputs = self._inputs | {"choices": self._choices, "patch_places": self._patch_places}

        @cache
        def kernel(name: str) -> int:
            entry = plan.kernels[f"{name}@{prefix}{chosen}"]
            return ctypes.cast(library(entry.file)[entry.symbol], ctypes.c_void_p).value or 0

        @cache
        def address(argument: Argument) -> int:
            match argument.kind:
                case "weight":
                    return weights.ctypes.data + image.data_start + image.tensors[argument.name][0]
                case "buffer":
                    return self._buffers[argument.name].ctypes.data + int(argument.value)
                case "cache":
                    return caches[argument.name][int(argument.value)].ctypes.data
                case "state":
                    return states[int(argument.value)].ctypes.data
                case "input":
                    return inputs[argument.name].ctypes.data
            raise RunError(f"This qrun cannot pass a {argument.kind} on the CPU. Upgrade it.")

        def parts(launches: Sequence[Launch]) -> Iterator[Program | Launch]:
            """One native call runs all that lies between two collectives."""
            for collective, run in groupby(launches, lambda launch: launch.kernel in COLLECTIVES):
                alike = list(run)
                yield from alike if collective else [Program(alike, kernel, address, threads)]

        self._programs = {name: list(parts(launches)) for name, launches in plan.programs.items()}
        self.use(TEXT)
        self._caches, self._states = caches, states
        self._latest = self._buffers["sampled"].view(np.int32)
        self._results: deque[tuple[Indices, list[Logprobs | None]]] = deque()
        self._logprobs: list[Logprobs | None] = []
        self._running = threading.Lock()  # `close` must not unmap memory under a step
        self._pool = Pool(pool_library, threads)
        self._stop = weakref.finalize(self, self._pool.stop)

    def submit(self, step: Step) -> None:
        with self._running:
            self._check_open()
            if step.program != TEXT:  # as on a GPU, a row that was not finite gives token 0
                sampled = np.maximum(self._latest.take(-1 - step.tokens, mode="clip"), 0)
                step = replace(step, tokens=np.where(step.tokens < 0, sampled, step.tokens))
            self._check(step)
            for name, array in self._inputs.items():
                values = getattr(step, name)
                array[: len(values)] = values
            outputs = len(step.output_rows)
            choices = step.choices if "logits" in self._buffers else None
            adjusted, scored = self._place(choices, outputs) if choices else (0, 0)
            if len(step.seat_copies):
                self._copy_seats(step.seat_copies)
            counts = {"tokens": len(step.tokens), "outputs": outputs, "sequences": len(step.starts) - 1}
            counts |= {"adjusted": adjusted, "scored": scored, "forks": len(step.forks)}
            if step.spliced is not None:
                counts["spliced"] = len(step.spliced)
                self._write_rows(SPLICED, step.spliced)
            self._run(self._parts if step.program == TEXT else self._programs[step.program], counts)
            logprobs = read_scores(np.frombuffer(self._buffers["scores"], SCORES, scored)) if scored else []
            self._results.append((self._latest[:outputs].copy(), logprobs))

    def collect(self) -> Indices:
        sampled, self._logprobs = self._results.popleft()
        return sampled

    def logprobs(self) -> list[Logprobs | None]:
        return self._logprobs

    def logits(self, outputs: int) -> NDArray[np.float32]:
        pitch = self._plan.logits_pitch
        rows = self._buffers["logits"][: 4 * outputs * pitch].view(np.float32).reshape(outputs, pitch)
        return rows[:, : self._plan.vocabulary].copy()

    def embed(self, pixels: Floats, places: Indices) -> Floats:
        with self._running:
            self._check_open()
            counts = vision_counts(len(pixels), self._limits)
            self._write_rows(PIXELS, pixels)
            self._patch_places[: len(pixels)] = places
            self._run(self._programs[VISION], counts)
            size = counts["image_tokens"] * self._plan.buffers[EMBEDDINGS].row_bytes
            return self._buffers[EMBEDDINGS][:size].view(np.float32).reshape(counts["image_tokens"], -1).copy()

    def write(self, buffer: str, values: Indices) -> None:
        self._buffers[buffer][: values.nbytes].view(np.int32)[:] = values.reshape(-1)

    def read(self, buffer: str, count: int) -> Indices:
        return self._buffers[buffer][: 4 * count].view(np.int32).copy()

    def use(self, program: str) -> None:
        self._parts = self._programs[program]

    def close(self) -> None:
        with self._running:
            self._stop()
            self._weights = None
            self._caches.clear()
            self._states.clear()
            self._buffers.clear()

    def _check_open(self) -> None:
        if self._weights is None:
            raise RunError("The device is closed.")
        self._weights.check_unchanged()

    def _write_rows(self, buffer: str, values: Floats) -> None:
        if buffer in self._buffers:  # or else another rank has it
            self.write(buffer, padded(values, self._plan.buffers[buffer]).view(np.int32))

    def _run(self, parts: Sequence[Program | Launch], counts: dict[str, int]) -> None:
        for part in parts:
            if isinstance(part, Program):
                part.set_counts(**counts)
                self._pool.run(part)
            else:
                self._exchange(part, counts)

    def _exchange(self, launch: Launch, counts: dict[str, int]) -> None:
        assert self._links
        buffer, rows, *ranks = launch.arguments
        data = self._buffers[buffer.name][: counts[rows.name] * self._plan.buffers[buffer.name].row_bytes]
        self._links.run(launch.kernel, data, [int(rank.value) for rank in ranks])

    def _place(self, choices: Choices, outputs: int) -> tuple[int, int]:
        """Put a step's Choices where the kernels look, and return their counts."""
        pitch, words = self._plan.logits_pitch, mask_words(self._plan.vocabulary)
        self._choices[:outputs] = np.frombuffer(choices.records, CHOICE)
        if choices.masks:
            np.concatenate(choices.masks, out=self._buffers["masks"].view(np.uint32)[: len(choices.masks) * words])
        for recount in choices.recounts:
            recount.write(self._buffers["tallies"].view(np.uint32)[2 * pitch * recount.row :], pitch)
        return choices.counts(outputs)

    def _copy_seats(self, pairs: Indices) -> None:
        for source, target in pairs.reshape(-1, 2).tolist():
            for state, size in zip(self._states, self._plan.state_bytes, strict=True):
                state[target * size : (target + 1) * size] = state[source * size : (source + 1) * size]

    def _check(self, step: Step) -> None:
        for name, array in self._inputs.items():
            if (size := len(getattr(step, name))) > len(array):
                raise RunError(f"A step has {size} {name}, and the device has room for {len(array)}.")
        check_indices(step, self._plan, self._shares, self._limits.tokens)
        if step.choices and "logits" in self._buffers:
            check_choices(step.choices, len(step.output_rows), len(self._choices), self._plan.vocabulary)


def _input_sizes(plan: Plan, limits: Limits) -> dict[str, int]:
    """An input is copied at every step, so those that the plan has no use for are left out."""
    sizes = dict.fromkeys(("tokens", "positions", "lengths"), limits.tokens) | {"output_rows": limits.outputs}
    for name, group in plan.caches.items():
        prefix = "" if name == "kv" else f"{name}_"
        sizes |= dict.fromkeys((f"{prefix}slots", f"{prefix}page_starts"), limits.tokens)
        sizes[f"{prefix}pages"] = limits.sequences * -(-limits.context // group.page_tokens)
    others = {"starts": limits.sequences + 1, "seats": limits.sequences, "long_ropes": limits.tokens}
    others |= dict.fromkeys(("forks", "carried_rows", "splices", "sights"), limits.tokens)
    others["places"] = 2 * limits.tokens
    used = plan.inputs()
    return sizes | {name: size for name, size in others.items() if name in used}


class _Weights:
    """The weights file, mapped. Renaming or deleting it does no harm, but a write shows through the mapping."""

    def __init__(self, image: Image) -> None:
        self._path = image.weights
        try:
            self._descriptor = os.open(self._path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor).atexit = False
            self._mapped_version = self._version()
            self.memory = np.frombuffer(mmap.mmap(self._descriptor, 0, prot=mmap.PROT_READ), np.uint8)
        except (OSError, ValueError) as error:
            raise RunError(f"Cannot map {self._path}: {error}. Copy the artifact afresh.") from None
        if image.data_start + max(stop for _, stop in image.tensors.values()) > self.memory.size:
            raise RunError(f"{self._path} is cut short. Copy the artifact afresh, or compile the model again.")

    def check_unchanged(self) -> None:
        if self._version() != self._mapped_version:
            raise RunError(
                f"{self._path} was modified while it was in use. Load the artifact again. "
                "To replace one that is running, move the new folder into place instead of copying over it."
            )

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns
