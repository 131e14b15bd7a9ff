"""The `qrun` command. Each mode imports what it needs, because start-up time counts."""

import json
import logging
import os
import re
import signal
import sys
import time
from dataclasses import fields, replace
from typing import Any

import click
from click.core import ParameterSource

from qrun import _build_flags
from qrun._artifact import Artifact
from qrun._errors import RunError
from qrun._fleet.spec import Front, Replicas
from qrun._locate import locate
from qrun._options import CACHE_DTYPES, SPECULATIONS, Options, flag
from qrun._version import VERSION

MODES = ("prompt", "chat", "check", "bench", "info")
ENGINE_OPTIONS = tuple(field.name for field in fields(Options))
# The modes in which each option has an effect.
USED_BY = {
    **dict.fromkeys(ENGINE_OPTIONS, ("serve", "prompt", "chat", "check", "bench")),
    **dict.fromkeys(("host", "port", "served_model_name", "api_key", "allowed_origins"), ("serve",)),
    **dict.fromkeys(("allowed_media_domains", "ray", "replicas", "ray_address"), ("serve",)),
    **dict.fromkeys(("bench_context", "bench_sequences"), ("bench",)),
    **dict.fromkeys(("max_tokens", "temperature"), ("prompt", "chat", "bench")),
    "raw": ("prompt",),
    "image": ("prompt", "chat"),
    "json": ("bench", "info"),
}
COUNT = click.IntRange(min=1)


def _byte_count(text: str) -> int:
    """As in vLLM, 1k is 1,000 and 1K is 1,024. With a B, only the i makes a unit binary."""
    if not (match := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgtKMGT])(i?B?)|B)?", text)):
        raise ValueError(f"{text!r} is not a size, such as 1000000, 64M or 2GiB.")
    number, unit, rest = match.groups("")
    base = 1024 if "i" in rest or (unit.isupper() and not rest) else 1000
    return int(float(number) * base ** " kmgt".index(unit.lower()))


def _ray_address(text: str) -> str:
    match = re.fullmatch(r"auto|(?:[\w.-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})", text, re.ASCII)
    if not match or int(match[1] or 0) > 65535:
        raise ValueError(f"{text!r} is neither auto nor the HOST:PORT of a cluster's head, such as 10.0.0.1:6379.")
    return text


@click.command(
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "token_normalize_func": lambda name: name.replace("_", "-"),
    }
)
@click.version_option(VERSION, message="qrun %(version)s")
@click.argument("artifact")
@click.option("--prompt", metavar="TEXT", help="Print the reply to TEXT, and nothing else.")
@click.option("--chat", is_flag=True, help="Chat in the terminal.")
@click.option("--check", is_flag=True, help="Verify every file's hash and run the self-test.")
@click.option("--bench", is_flag=True, help="Measure the engine's prefill and decode speed.")
@click.option("--info", is_flag=True, help="Describe the artifact. Needs no device.")
@click.option("--json", is_flag=True, help="With --bench or --info: print JSON.")
@click.option("--raw", is_flag=True, help="With --prompt: continue the text, without the chat template.")
@click.option("--image", metavar="FILE", multiple=True, help="With --prompt or --chat: show this image. Repeatable.")
@click.option("--max-tokens", type=COUNT, metavar="N", help="The longest reply. Default: no limit; 256 for --bench.")
@click.option("--temperature", type=click.FloatRange(0, 100), metavar="T", help="0 is greedy. Default: the model's.")
@click.option("--bench-context", type=COUNT, metavar="N", help="Prompt tokens for --bench. Default: 1024.")
@click.option("--bench-sequences", type=COUNT, metavar="N", default=1, help="Sequences at once for --bench.")
@click.option("--host", metavar="HOST", default="127.0.0.1", help="The address to listen on. Default: 127.0.0.1.")
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", default=8000, help="Default: 8000; 0 picks one.")
@click.option("--served-model-name", metavar="NAME", help="The model's name in the API.")
@click.option("--api-key", metavar="KEY", help="Require this key of clients. Or set QRUN_API_KEY.")
@click.option("--allowed-origins", metavar="URL,...|*", help="Let web pages of these origins call the API (CORS).")
@click.option("--allowed-media-domains", metavar="HOST,...", help="Fetch image URLs from these hosts. Default: none.")
@click.option("--ray", is_flag=True, help="Serve replicas through Ray Serve, on a local Ray by default.")
@click.option("--replicas", type=Replicas.parse, metavar="N|MIN-MAX", help="With --ray. A range scales. Default: 1.")
@click.option("--ray-address", type=_ray_address, metavar="HOST:PORT|auto", help="With --ray: join this cluster.")
@click.option(
    "--device",
    metavar="cpu|cuda|cuda:N[,cuda:N...]",
    help="A list gives one for each rank. Default: a GPU that the artifact supports, else the CPU.",
)
@click.option("--max-model-len", type=int, metavar="N", help="The context. Default: the model's, or what fits.")
@click.option("--max-num-seqs", type=int, metavar="N", help="Sequences in a batch. Default: 256 on a GPU, else 64.")
@click.option("--max-num-batched-tokens", type=int, metavar="N", help="Tokens in a step. Default: 2048, 512 on a CPU.")
@click.option("--gpu-memory-utilization", type=float, metavar="F", help="The share of the GPU to use. Default: 0.9.")
@click.option("--kv-cache-memory-bytes", type=_byte_count, metavar="SIZE", help="The most for the cache, such as 2GiB.")
@click.option("--kv-cache-dtype", type=click.Choice(CACHE_DTYPES), default="auto", help="fp8 holds twice the tokens.")
@click.option(
    "--speculate",
    type=click.Choice(SPECULATIONS),
    default="off",
    help="Guess tokens from the prompt, or with the model's multi-token head. Replies stay the same. Default: off.",
)
@click.option("--speculative-config", "-sc", hidden=True)
@click.option("--max-image-tokens", type=int, metavar="N", help="Shrink larger images. Default: 4096, 1024 on a CPU.")
@click.option(
    "--enable-prefix-caching/--no-enable-prefix-caching",
    "prefix_caching",
    default=True,
    help="Reuse the work on prompts that start alike. Default: on.",
)
@click.option("--threads", type=int, metavar="N", help="CPU threads. Default: every core.")
@_build_flags.accepted
def main(artifact: str, **given: Any) -> None:
    """Serve ARTIFACT over HTTP with OpenAI's and Anthropic's APIs, or use it in one of the modes below.

    ARTIFACT is a folder that qcompile wrote. A checkpoint or a Hugging Face id is compiled into a cache first.
    """
    _open_closed_streams()
    log = logging.getLogger("qrun")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinds, so children are ended too
    try:
        if (config := given["speculative_config"]) is not None:
            raise RunError(_speculation_advice(config))
        if advice := _build_flags.advice(artifact, given, _typed(given)):
            raise RunError(advice)
        _run(_mode(given), artifact, Options(**{name: given[name] for name in ENGINE_OPTIONS}), given)
    except BrokenPipeError:  # such as `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (RunError, OSError) as error:
        sys.exit(f"qrun: {error}")
    except MemoryError:
        sys.exit("qrun: Memory ran out. Lower --max-model-len or --max-num-seqs.")
    except KeyboardInterrupt:
        click.echo(err=True)
        sys.exit(130)


def _speculation_advice(config: str) -> str:
    method = re.search(r"ngram|mtp", config)
    remedy = f"Use --speculate {method[0]}" if method else "There are no draft models: use --speculate ngram or mtp"
    return f"--speculative-config is vLLM's flag. {remedy}, which chooses the number of guesses itself."


def _open_closed_streams() -> None:
    """A supervisor may start us without them. In this order each gets its own descriptor, before a socket can."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
            os.set_inheritable(getattr(sys, name).fileno(), True)


def _typed(given: dict[str, Any]) -> list[str]:
    """qrun's own flags, as they were on the command line. A key is not repeated, as stderr may go to a log."""
    words = []
    for name, value in given.items():
        typed = click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE
        if typed and name in (*MODES, *USED_BY):
            for each in value if isinstance(value, tuple) else [value]:
                shown = "KEY" if name == "api_key" else str(each)
                words += [_spelled(name, each)] if isinstance(each, bool) else [flag(name), shown]
    return words


def _spelled(name: str, value: object) -> str:
    return flag(name).replace("--", "--no-") if value is False else flag(name)


def _mode(given: dict[str, Any]) -> str:
    chosen = [mode for mode in MODES if given[mode] not in (None, False)]
    if len(chosen) > 1:
        raise click.UsageError(f"{' and '.join(map(flag, chosen))} cannot be combined. Choose one.")
    mode = chosen[0] if chosen else "serve"
    for name, modes in USED_BY.items():
        if mode not in modes and click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE:
            uses = " or ".join("serving" if each == "serve" else flag(each) for each in modes)
            raise click.UsageError(f"{_spelled(name, given[name])} has no effect here. It is for {uses}.")
    for name in ("replicas", "ray_address"):
        if given[name] and not given["ray"]:
            raise click.UsageError(f"{flag(name)} has no effect here. It is for --ray.")
    if given["image"] and given["raw"]:
        raise click.UsageError("--image and --raw cannot be combined, since the chat template places an image.")
    return mode


def front(given: dict[str, Any]) -> Front:
    """An empty host, name or key is an unset shell variable, and must not open the server to all."""
    key = ("QRUN_API_KEY", os.environ.get("QRUN_API_KEY"))
    if given["api_key"] is not None:
        key = ("--api-key", given["api_key"])
    for name, value in (("--host", given["host"]), ("--served-model-name", given["served_model_name"]), key):
        if value is not None and not value.strip():
            raise click.UsageError(f"{name} is empty. Give it a value, or leave it out.")
    # A key that came from a file ends in a newline, which no header can.
    origins, hosts = _origins(given["allowed_origins"]), _media_hosts(given["allowed_media_domains"])
    return Front(given["served_model_name"], key[1] and key[1].strip(), origins, hosts)


def _media_hosts(text: str | None) -> frozenset[str]:
    hosts = frozenset(re.findall(r"[^\s,]+", (text or "").lower()))
    for host in sorted(hosts):
        if not re.fullmatch(r"(?:[\w.-]+|\[[0-9a-f:]+\])(?::[1-9][0-9]{0,4})?", host, re.ASCII):
            raise click.UsageError(
                f"--allowed-media-domains takes hosts such as example.com or example.com:8080, not {host!r}."
            )
    return hosts


def _origins(text: str | None) -> frozenset[str]:
    """Separated by commas, or in a JSON list as for vLLM. A browser sends them in lower case, with no last slash."""
    words = re.findall(r"[^\s,\"']+", re.sub(r"^\[|(?<=[\s\"'[])\]$", "", (text or "").strip()))
    origins = frozenset(word.lower().removesuffix("/") for word in words)
    for origin in origins - {"*", "null"}:
        if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*]+", origin, re.ASCII):
            raise click.UsageError(f"--allowed-origins takes * or origins such as https://example.com, not {origin!r}.")
    return origins


def _run(mode: str, given_path: str, options: Options, given: dict[str, Any]) -> None:
    if mode == "serve":
        from qrun._server.start import listen, serve

        settings = front(given)
        listener = listen(given["host"], given["port"])
    if given["ray"]:
        from qrun._fleet import command

        command.import_ray(given["ray_address"])
    path = locate(given_path, options.device)
    # The runtime multiplies no matrices in NumPy, and a pool of BLAS threads takes time to start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    started = time.perf_counter()
    artifact = Artifact(path)
    if given["ray"]:
        command.run(artifact, options, settings, given["replicas"] or Replicas(), listener, given["ray_address"])
    elif mode == "serve":
        serve(artifact, options, listener, *settings)
    elif mode == "info":
        from qrun import _info

        facts = _info.gather(artifact)
        click.echo(json.dumps(facts, indent=2) if given["json"] else _info.describe(facts))
    elif mode == "bench":
        from qrun import _bench

        shape = _bench.Shape(given["bench_context"], given["max_tokens"], given["bench_sequences"])
        if options.max_num_seqs is None and shape.sequences > 64:
            options = replace(options, max_num_seqs=shape.sequences)
        figures = _bench.measure(artifact, options, shape, given["temperature"] or 0, started)
        click.echo(json.dumps(figures, indent=2) if given["json"] else _bench.describe(figures))
    else:
        from qrun import _terminal

        limits = given["max_tokens"], given["temperature"]
        if mode == "check":
            _terminal.check(artifact, options)
        elif mode == "chat":
            _terminal.chat(artifact, options, *limits, given["image"])
        else:
            _terminal.prompt(artifact, options, given["prompt"], given["raw"], *limits, given["image"])
