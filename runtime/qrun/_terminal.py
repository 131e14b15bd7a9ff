"""The modes that talk to a terminal. In --prompt and --chat the answer goes to stdout, and reasoning to stderr."""

import io
import sys
from contextlib import suppress

import click

from qrun._artifact import Artifact
from qrun._engine import Engine
from qrun._errors import RunError
from qrun._options import BadValue, Options
from qrun._request import ContextExceeded, Finish, Request
from qrun._text.chat import read_chat
from qrun._text.codec import Codec, NoChatTemplate
from qrun._text.reply import ChatReply, Reply


def check(artifact: Artifact, options: Options) -> None:
    artifact.verify()
    with Engine(artifact, options) as engine:
        click.echo(f"Files: all {len(artifact.manifest['files'])} match their hashes.")
        click.echo(f"Self-test: passed on {engine._runner.device.description}: {engine._self_test}.")


def prompt(
    artifact: Artifact, options: Options, text: str, raw: bool, max_tokens: int | None, temperature: float | None
) -> None:
    codec = Codec(artifact)
    try:
        asked = None if raw else read_chat(codec, [{"role": "user", "content": text}])
    except NoChatTemplate as error:
        raise RunError(f"{error} Add --raw.") from None
    ids = asked.prompt if asked else codec.encode_raw(text)
    with Engine(artifact, options, codec) as engine:
        request = engine._request(ids, max_tokens, temperature)
        _show_reply(engine, request, asked.reply() if asked else Reply(codec, ids), [])


def chat(artifact: Artifact, options: Options, max_tokens: int | None, temperature: float | None) -> None:
    codec = Codec(artifact)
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
            click.echo(f"{artifact.name}. Ctrl-C stops a reply, /clear starts again and Ctrl-D ends.", err=True)
        history: list[dict[str, str]] = []
        while (line := _read_line(interactive)) not in (None, "/exit"):
            if line == "/clear":
                history = []
            elif line:
                messages, pieces = [*history, {"role": "user", "content": line}], list[str]()
                try:
                    asked = read_chat(codec, messages)
                    _show_reply(engine, engine._request(asked.prompt, max_tokens, temperature), asked.reply(), pieces)
                except (BadValue, KeyboardInterrupt) as error:
                    if not interactive:
                        raise
                    if isinstance(error, BadValue):
                        hint = " /clear starts a new chat." if isinstance(error, ContextExceeded) else ""
                        click.echo(f"{error}{hint}", err=True)
                        continue
                history = [*messages, {"role": "assistant", "content": "".join(pieces)}]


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
