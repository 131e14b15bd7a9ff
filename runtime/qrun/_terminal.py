"""The modes that talk to a terminal. In --prompt and --chat the answer goes to stdout, and reasoning to stderr."""

import io
import os
import shlex
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress

import click

from qrun._artifact import Artifact
from qrun._engine import Engine
from qrun._errors import RunError
from qrun._options import BadValue, Options
from qrun._request import ContextExceeded, Finish, Request
from qrun._text.codec import Codec, NoChatTemplate
from qrun._text.messages import Message, content_of
from qrun._text.reply import ChatReply, Reply
from qrun._vision.images import ImagePart, ImageReader, no_tower


def check(artifact: Artifact, options: Options) -> None:
    artifact.verify()
    with Engine(artifact, options) as engine:
        click.echo(f"Files: all {len(artifact.manifest['files'])} match their hashes.")
        click.echo(f"Self-test: passed on {engine._runner.device.description}: {engine._self_test}.")


def prompt(
    artifact: Artifact,
    options: Options,
    text: str,
    raw: bool,
    max_tokens: int | None,
    temperature: float | None,
    paths: Sequence[str] = (),
) -> None:
    codec = Codec(artifact)
    images = [_attach(codec, path) for path in paths]
    try:
        ids = codec.encode_raw(text) if raw else codec.encode_chat([_question([], text)])
    except NoChatTemplate as error:
        raise RunError(f"{error}{'' if images else ' Add --raw.'}") from None
    with Engine(artifact, options, codec) as engine:
        if raw:
            _show_reply(engine, engine._request(ids, max_tokens, temperature), Reply(codec, ids), [])
        else:
            _answer(engine, [_question(images, text)], max_tokens, temperature, [])


def chat(
    artifact: Artifact, options: Options, max_tokens: int | None, temperature: float | None, paths: Sequence[str] = ()
) -> None:
    codec = Codec(artifact)
    images = [_attach(codec, path) for path in paths]  # for the next message
    try:
        codec.encode_chat([{"role": "user", "content": "Hello"}])
    except NoChatTemplate as error:
        raise RunError(f"{error} Use --prompt TEXT --raw.") from None
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives input() line editing)
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # so that the codec refuses the line that has a bad byte
    with Engine(artifact, options, codec) as engine:
        if interactive:
            attaching = " /image FILE adds an image to the next message." if codec.vision else ""
            keys = "Ctrl-C stops a reply, /clear starts again and Ctrl-D ends."
            click.echo(f"{artifact.name}. {keys}{attaching}", err=True)
        history: list[Message] = []
        while (line := _read_line(interactive)) not in (None, "/exit"):
            pieces = list[str]()
            try:
                if line == "/clear":
                    history, images = [], []
                elif line and line.split()[0] == "/image":
                    images.append(_attach(codec, _typed_path(line.removeprefix("/image").strip())))
                elif line:
                    messages, images = [*history, _question(images, line)], []
                    with suppress(*[KeyboardInterrupt] * interactive):
                        _answer(engine, messages, max_tokens, temperature, pieces)
                    history = [*messages, {"role": "assistant", "content": "".join(pieces)}]
            except BadValue as error:
                if not interactive:
                    raise
                hint = " /clear starts a new chat." if isinstance(error, ContextExceeded) else ""
                click.echo(f"{error}{hint}", err=True)


def _attach(codec: Codec, path: str) -> ImagePart:
    """The file is read and checked at once: before the model loads, and before anything can change it."""
    if not codec.vision:
        raise no_tower(codec.name, path)
    warnings.filterwarnings("ignore", module="PIL")
    (image,) = ImageReader(codec.vision, 1).count([ImagePart(path, path, is_url=False)])
    return ImagePart(image.source, path, is_url=False)


def _typed_path(text: str) -> str:
    """A terminal quotes the name of a file that is dropped on it."""
    if not text:
        raise BadValue("Name the file, as in /image photo.jpg.")
    with suppress(ValueError):
        if not os.path.exists(text) and len(words := shlex.split(text)) == 1:
            return words[0]
    return text


def _question(images: Sequence[ImagePart], text: str) -> Message:
    return {"role": "user", "content": content_of([*images, text])}


def _answer(
    engine: Engine, messages: list[Message], max_tokens: int | None, temperature: float | None, pieces: list[str]
) -> None:
    asked = engine._chat(messages)
    request = engine._request(asked.prompt, max_tokens, temperature, images=asked.images)
    _show_reply(engine, request, asked.reply(), pieces)


def _read_line(interactive: bool) -> str | None:
    try:
        return input("> " if interactive else "").removeprefix("\N{BYTE ORDER MARK}").strip()
    except EOFError:
        click.echo(err=True, nl=interactive)
        return None


def _show_reply(engine: Engine, request: Request, reply: Reply | ChatReply, pieces: list[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the terminal's encoding may lack a character

    line_open = False  # on stderr

    def show(text: str, reasoning: bool = False) -> None:
        nonlocal line_open
        if line_open and not reasoning:
            print("\n", file=sys.stderr)
        line_open = reasoning
        if not reasoning:
            pieces.append(text)
        print(text, end="", file=sys.stderr if reasoning else sys.stdout, flush=True)

    def take(token: int, finish: Finish | None) -> None:
        if isinstance(reply, Reply):
            show(reply.add(token, finish))
            return
        for delta in reply.add(token, finish):
            show(delta.text, reasoning=delta.kind == "reasoning")

    try:
        engine._stream(request, reply, take)
    finally:
        if line_open:
            print(file=sys.stderr)
        if reply.tokens:
            print(flush=True)
    if reply.finish == "length" and len(request.prompt) + reply.tokens == engine._runner.context:
        click.echo(f"qrun: The reply was cut at the end of the context, {engine._runner.context} tokens.", err=True)
