"""The Python interface to a loaded artifact."""

from __future__ import annotations

import reprlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from qrun._artifact import Artifact
from qrun._errors import RunError
from qrun._interrupts import deferred_interrupts
from qrun._options import BadValue, Options, ordered, whole_number
from qrun._request import NOT_FINITE_MESSAGE, Finish, Request, choose_sampling, room_for_reply, token_ids
from qrun._text.chat import Chat, read_chat
from qrun._text.codec import Codec
from qrun._text.reply import ChatReply, Reply, stop_strings
from qrun._vision.images import Counted, ImagePart, ImageReader, no_tower
from qrun._vision.settings import Picture

if TYPE_CHECKING:
    from PIL.Image import Image

    from qrun._runner import Chunking, Logits

    Images = Sequence[str | PathLike[str] | bytes | Image]


def load(
    path: str | Path,
    device: str | None = None,
    *,
    max_model_len: int | None = None,
    max_num_seqs: int | None = None,
    max_num_batched_tokens: int | None = None,
    gpu_memory_utilization: float | None = None,
    threads: int | None = None,
    kv_cache_memory_bytes: int | None = None,
    enable_prefix_caching: bool = True,
    kv_cache_dtype: str = "auto",
    speculate: str = "off",
    max_image_tokens: int | None = None,
) -> Engine:
    """Load an artifact and run its self-test. The options are those of the `qrun` command.

    `device` is "cpu", "cuda" or "cuda:N". The default is a GPU that the artifact supports, else the CPU.
    A split artifact starts a process for each rank, and takes a list such as "cuda:0,cuda:1".
    """
    options = Options(
        device=device,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        gpu_memory_utilization=gpu_memory_utilization,
        threads=threads,
        prefix_caching=enable_prefix_caching,
        kv_cache_memory_bytes=kv_cache_memory_bytes,
        kv_cache_dtype=kv_cache_dtype,
        speculate=speculate,
        max_image_tokens=max_image_tokens,
    )
    return Engine(Artifact(path), options)


class Engine:
    """A model on a device, as `load` returns it. Calls from several threads take turns."""

    def __init__(self, artifact: Artifact, options: Options, codec: Codec | None = None) -> None:
        from qrun._start import start

        self._codec = codec or Codec(artifact)
        self._runner, self._self_test = start(artifact, options)
        vision = self._codec.vision
        self._images = ImageReader(vision, self._runner.limits.image_tokens) if vision else None
        self._lock = threading.Lock()
        self._open = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Give the device's memory back."""
        with self._lock:
            if self._open:
                self._open = False
                self._runner.device.close()

    def tokenize(self, text: str) -> list[int]:
        """Adds no BOS. Special tokens in the text become their ids."""
        return self._codec.encode(text)

    def logits(self, token_ids: Sequence[int], step: Chunking = None, images: Images | None = None) -> Logits:
        """The logits after each token, as float32 [len(token_ids), vocabulary].

        Tokens are fed `step` at a time: 1 is the decode path, and None is all at once. A list gives the size
        of each chunk, and whatever it leaves comes last. Chunks are split further where the limits require.

        Each of `images` is a path, a file's bytes or a PIL image. The ids must hold its run of image tokens, as the
        model's processor in transformers writes them.
        """
        return self.logits_batch([token_ids], step, [images])[0]

    def logits_batch(
        self, batch: Sequence[Sequence[int]], step: Chunking = None, images: Sequence[Images | None] | None = None
    ) -> list[Logits]:
        """`logits` for each sequence, from one ragged batch. `images` has a list for each sequence."""
        batch = ordered("batch", batch, "a list of lists of token ids")
        lists = [None] * len(batch) if images is None else _listed(images, "a list with a list for each sequence")
        if len(lists) != len(batch):
            raise BadValue(f"images must have a list for each of the {len(batch)} sequences, not {len(lists)}.")
        matched = [self._match(ids, given) for ids, given in zip(batch, lists, strict=True)]
        pictures = list(map(self._pictures, matched))
        with self._turn() as check_interrupt:
            if not any(pictures):
                return self._runner.logits_batch(batch, step, check_interrupt)
            return self._runner.logits_batch(batch, step, check_interrupt, pictures)

    def generate(
        self,
        prompt: str | Sequence[int] | Sequence[Mapping[str, Any]],
        max_tokens: int | None = None,
        temperature: float | None = None,
        *,
        top_p: float | None = None,
        top_k: int | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        frequency_penalty: float | None = None,
        presence_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
    ) -> str:
        """Continue text or token ids, or answer a list of chat messages. Returns the new text alone.

        A message may have parts such as {"type": "image", "image": path, bytes or a PIL image}.

        The reply ends at an end token, a stop string, `max_tokens` or the end of the context. Sampling options
        that are not given come from the checkpoint.
        """
        codec = self._codec
        if ignore_eos not in (True, False):
            raise BadValue(f"ignore_eos must be True or False, not {ignore_eos!r}.")
        wanted = "a string, a list of token ids or a list of messages"
        items = codec.encode_raw(prompt) if isinstance(prompt, str) else ordered("prompt", prompt, wanted)
        chat = self._chat(items) if any(isinstance(item, Mapping) for item in items) else None
        request = self._request(
            chat.prompt if chat else items,
            max_tokens,
            temperature,
            ignore_eos,
            chat.images if chat else (),
            top_p=top_p,
            top_k=top_k,
            seed=seed,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            frequency_penalty=frequency_penalty,
            presence_penalty=presence_penalty,
        )
        pieces: list[str] = []
        reply = Reply(codec, () if chat else request.prompt, stop_strings(stop))
        self._stream(request, reply, lambda token, finish: pieces.append(reply.add(token, finish)))
        return "".join(pieces)

    def _chat(self, messages: object) -> Chat:
        return read_chat(self._codec, messages, context=self._runner.context, images=self._images)

    def _match(self, ids: object, images: object) -> list[Counted]:
        given = [] if images is None else _listed(images, "a list of paths, bytes or PIL images")
        if not (parts := [ImagePart(each, f"images[{index}]", is_url=False) for index, each in enumerate(given)]):
            return []
        if not self._images:
            raise no_tower(self._codec.name, parts[0].name)
        return self._images.match(token_ids(ids, self._runner.vocabulary, "token_ids"), parts, "token_ids")

    def _pictures(self, images: Sequence[Counted]) -> tuple[Picture, ...]:
        return tuple(map(self._images.decode, images)) if self._images else ()

    def _request(
        self,
        prompt: Sequence[object],
        max_tokens: int | None,
        temperature: float | None,
        ignore_eos: bool = False,
        images: Sequence[Counted] = (),
        **sampling: object,
    ) -> Request:
        settings = self._codec.settings
        ids = token_ids(prompt, self._runner.vocabulary, "prompt")
        room = room_for_reply(len(ids), self._runner.context, "prompt")
        return Request(
            ids,
            room if max_tokens is None else min(room, whole_number("max_tokens", max_tokens, 1)),
            choose_sampling(settings.generation, temperature, **sampling),
            frozenset(() if ignore_eos else settings.stop_ids),
            pictures=self._pictures(images),
        )

    def _stream(self, request: Request, reply: Reply | ChatReply, take: Callable[[int, Finish | None], object]) -> None:
        """`take` must add each token to the reply."""
        runner = self._runner
        with self._turn() as check_interrupt:
            runner.scheduler.add(0, request)
            try:
                while not reply.finish:
                    check_interrupt()
                    for _, token, finish in runner.advance():
                        if reply.finish:  # a stop string can end it among the tokens of one step
                            break
                        if finish == "not_finite":
                            raise RunError(NOT_FINITE_MESSAGE)
                        take(token, finish)
            finally:
                runner.drop_all()

    @contextmanager
    def _turn(self) -> Iterator[Callable[[], None]]:
        with self._lock, deferred_interrupts() as check_interrupt:
            if not self._open:
                raise RunError("This engine is closed. Call qrun.load again.")
            yield check_interrupt


def _listed(images: object, wanted: str) -> Sequence[object]:
    if not isinstance(images, list | tuple):
        raise BadValue(f"images must be {wanted}, not {reprlib.repr(images)}.", "images")
    return images
