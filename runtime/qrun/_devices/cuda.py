"""Runs steps on an NVIDIA GPU."""

import itertools
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from qrun._artifact import Image
from qrun._choices import CHOICE, SCORES, read_scores
from qrun._devices import cuda_match, cuda_spans
from qrun._devices.cuda_choices import Staging
from qrun._devices.cuda_collectives import Collectives
from qrun._devices.cuda_driver import Bytes, Driver, Handle
from qrun._devices.cuda_memory import Memory
from qrun._devices.cuda_program import Program
from qrun._plan import DRAFT, EMBEDDINGS, PIXELS, SPLICED, VISION, Plan
from qrun._request import Logprobs
from qrun._step import Floats, Indices, Limits, Step, padded, vision_counts

if TYPE_CHECKING:
    from qrun._devices.nccl import Nccl
    from qrun._ranks.links import Links

_IMAGE_INPUTS = ("splices", "places", "sights")


@dataclass
class _Flight:
    """Pinned memory for one step, which the GPU reads and writes after `submit` has returned."""

    inputs: Bytes
    sampled: Indices
    scores: NDArray[np.void]
    staging: Staging
    done: Handle
    outputs: int = 0
    scored: int = 0


class CudaDevice:
    overlaps = True

    def __init__(self, image: Image, limits: Limits, index: int = 0, peers: "Links | Nccl | None" = None) -> None:
        self._plan = plan = image.plan
        self._limits = limits
        self._driver = driver = Driver(index)
        self.description = f"cuda:{index} ({driver.name})"
        try:
            image = cuda_match.image_for(driver, image)
            self._memory = Memory(driver, image, limits)
            self._program = Program(driver, image, self._memory, Collectives(driver, peers) if peers else None)
            self.pages, self.window_pages, self.seats = self._memory.shares
            self._extras = sorted(plan.inputs() & {"window_slots", "seats", "starts", "long_ropes"})
            self._samples = "logits" in plan.buffers
            self._has_spans = bool(plan.state_bytes or peers)  # another rank may have the state
            input_bytes = _input_bytes(plan, limits, self._has_spans)
            self._inputs = driver.allocate(max(input_bytes, 16 * limits.patches))
            self._idle = deque(
                _Flight(
                    driver.allocate_pinned(input_bytes),
                    driver.allocate_pinned(4 * limits.outputs).view(np.int32),
                    driver.allocate_pinned(SCORES.itemsize * limits.outputs).view(SCORES),
                    Staging(driver, plan, self._memory),
                    driver.event(),
                )
                for _ in range(4 if DRAFT in plan.programs else 2)
            )
            self._in_flight: deque[_Flight] = deque()
        except BaseException:
            driver.close()
            raise

    def submit(self, step: Step) -> None:
        driver, flight = self._driver, self._idle.popleft()
        short_rows, tiles = _divide_attention(step, self._plan)
        pairs = _pair_up(step, self._plan) if step.guesses else ()
        flight.outputs = len(step.output_rows)
        choices = step.choices
        adjusted, scored = choices.counts(flight.outputs) if choices else (0, 0)
        flight.scored = scored * self._samples
        counts = {
            "tokens": len(step.tokens),
            "outputs": flight.outputs,
            "sequences": len(step.starts) - 1,
            "adjusted": adjusted,
            "scored": scored,
            "short_tokens": len(short_rows),
            "tiles": len(tiles),
            "processors": driver.processors,
            "spliced": 0 if step.spliced is None else len(step.spliced),
            "forks": len(step.forks),
            "pairs": len(pairs),
        }
        # The counts fix every length but that of "pages", which goes last, so a graph finds each array where it was.
        arrays: dict[str, NDArray[Any]] = {
            "tokens": step.tokens,
            "positions": step.positions,
            "lengths": step.lengths,
            "slots": step.slots,
            "page_starts": step.page_starts,
            "output_rows": step.output_rows,
            "sampling": step.sampling,
            "short_rows": short_rows,
            "tiles": tiles,
        }
        if choices and choices.flags:
            arrays["choices"] = np.frombuffer(choices.records, np.uint8)
        for name in self._extras:
            arrays[name] = getattr(step, name)
        if step.guesses or len(step.carried_rows):
            arrays |= {"pairs": np.array(pairs, np.int32), "forks": step.forks, "carried_rows": step.carried_rows}
        if step.spliced is not None:
            arrays |= {name: getattr(step, name) for name in _IMAGE_INPUTS}
        if self._has_spans:
            for name, spans in cuda_spans.divide(step, self._plan).items():
                arrays[name], counts[name] = spans, len(spans)
        if "window" in self._plan.caches:  # both groups' tables share one array, and so one address
            arrays["window_page_starts"] = step.window_page_starts + np.int32(len(step.pages))
            arrays["pages"] = np.concatenate((step.pages, step.window_pages))
        else:
            arrays["pages"] = step.pages
        addresses, used, staging = {}, 0, flight.inputs.data
        for name, array in arrays.items():
            addresses[name] = self._inputs + used
            staging[used : used + array.nbytes] = array.tobytes()
            used += -(-array.nbytes // 16) * 16
        addresses["window_pages"] = addresses["pages"]

        driver.enter()
        if choices:
            flight.staging.upload(choices)
        if len(step.seat_copies):
            self._copy_seats(step.seat_copies)
        if step.spliced is not None:
            self._upload_rows(SPLICED, step.spliced)
        driver.upload(self._inputs, flight.inputs[:used])
        self._program.run(counts, addresses, step.program)
        if flight.outputs and self._samples:
            driver.download(flight.sampled[: flight.outputs], self._memory.buffers["sampled"])
        if flight.scored:
            driver.download(flight.scores[: flight.scored], self._memory.buffers["scores"])
        driver.record(flight.done)
        self._in_flight.append(flight)

    def collect(self) -> Indices:
        flight = self._in_flight.popleft()
        self._idle.append(flight)
        self._driver.wait(flight.done)
        return flight.sampled[: flight.outputs].copy()

    def logprobs(self) -> list[Logprobs | None]:
        flight = self._idle[-1]
        return read_scores(flight.scores[: flight.scored]) if flight.scored else []

    def logits(self, outputs: int) -> NDArray[np.float32]:
        rows = np.empty((outputs, self._plan.logits_pitch), np.float32)
        if outputs:
            self._driver.enter()
            self._driver.download(rows, self._memory.buffers["logits"])
            self._driver.wait()
        return rows[:, : self._plan.vocabulary]

    def embed(self, pixels: Floats, places: Indices) -> Floats:
        driver, counts = self._driver, vision_counts(len(pixels), self._limits)
        rows = np.empty((counts["image_tokens"], self._plan.buffers[EMBEDDINGS].row_bytes // 4), np.float32)
        driver.enter()
        self._upload_rows(PIXELS, pixels)
        driver.upload(self._inputs, np.ascontiguousarray(places, np.int32))
        self._program.run(counts | {"processors": driver.processors}, {"patch_places": self._inputs}, VISION)
        driver.download(rows, self._memory.buffers[EMBEDDINGS])
        driver.wait()
        return rows

    def write(self, buffer: str, values: Indices) -> None:
        values = np.ascontiguousarray(values)
        self._driver.enter()
        self._driver.upload(self._memory.buffers[buffer], values)
        self._driver.wait()

    def read(self, buffer: str, count: int) -> Indices:
        values = np.empty(count, np.int32)
        self._driver.enter()
        self._driver.download(values, self._memory.buffers[buffer])
        self._driver.wait()
        return values

    def use(self, program: str) -> None:
        self._driver.enter()
        self._program.use(program)

    def close(self) -> None:
        self._idle.clear()  # their memory is about to go
        self._in_flight.clear()
        self._program.close()
        self._driver.close()

    def _upload_rows(self, buffer: str, values: Floats) -> None:
        """Memory that is not pinned has been read when the upload returns."""
        if buffer in self._plan.buffers:  # or else another rank has it
            self._driver.upload(self._memory.buffers[buffer], padded(values, self._plan.buffers[buffer]))

    def _copy_seats(self, pairs: Indices) -> None:
        for source, target in pairs.reshape(-1, 2).tolist():
            if source != target:
                for state, size in zip(self._memory.states, self._plan.state_bytes, strict=True):
                    self._driver.copy(state + target * size, state + source * size, size)


def _input_bytes(plan: Plan, limits: Limits, has_spans: bool) -> int:
    """Room for the largest step. Each array may need 16 bytes more for alignment."""
    sequences = min(limits.sequences, limits.tokens)
    tables = sum(sequences * -(-limits.context // group.page_tokens) for group in plan.caches.values())
    spans = 4 * (2 * sequences + limits.tokens) if has_spans else 0
    words = 20 * limits.tokens + 5 * limits.outputs + 2 * sequences + spans + tables
    return 4 * words + CHOICE.itemsize * limits.outputs + 512


def _divide_attention(step: Step, plan: Plan) -> tuple[Indices, Indices]:
    """The tokens for decode attention, and the (first token, count) of each tile for flash attention."""
    short_rows: list[int] = []
    tiles: list[tuple[int, int]] = []
    starts = step.starts.tolist()
    for start, stop in itertools.pairwise(starts):
        if stop - start <= plan.short_limit:
            short_rows += range(start, stop)
        else:
            tiles += [(at, min(plan.tile_tokens, stop - at)) for at in range(start, stop, plan.tile_tokens)]
    tiles.sort(key=lambda tile: -step.lengths[tile[0]])  # the longest start first, so the short fill the tail
    return np.array(short_rows, np.int32), np.array(tiles, np.int32)


def _pair_up(step: Step, plan: Plan) -> list[tuple[int, int]]:
    """Tokens that can share a read of the cache. An odd one out is given twice."""
    short = (span for span in itertools.pairwise(step.starts.tolist()) if span[1] - span[0] <= plan.short_limit)
    return [(row, min(row + 1, stop - 1)) for start, stop in short for row in range(start, stop, 2)]
