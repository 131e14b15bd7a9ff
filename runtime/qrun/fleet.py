"""The application builder for Ray Serve: give `qrun.fleet:build` to `serve run`, or as a config's import_path."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from qrun import _cli
from qrun._artifact import Artifact
from qrun._errors import RunError
from qrun._fleet.spec import Replicas, make_spec
from qrun._options import Options, flag

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["build"]

_NAMES = (*_cli.ENGINE_OPTIONS, "replicas", "served_model_name", "api_key", "allowed_origins", "allowed_media_domains")


def build(args: Mapping[str, Any]) -> "Application":
    """`args` has `artifact`, and any of the flags that a replica takes, spelled as `max_model_len` is."""
    try:
        given = _cli.main.make_context("qrun", _words(args)).params
        front = _cli.front(given)
    except click.ClickException as error:
        raise RunError(error.format_message()) from None
    options = Options(**{name: given[name] for name in _cli.ENGINE_OPTIONS})
    spec = make_spec(Artifact(given["artifact"]), options, front, given["replicas"] or Replicas())

    from qrun._fleet.application import application

    return application(spec)


def _words(args: Mapping[str, Any]) -> list[str]:
    """As a command line, so that values are read and checked as the command's are."""
    known = [flag(name).removeprefix("--").replace("-", "_") for name in _NAMES]
    if "artifact" not in args:
        raise RunError("qrun.fleet:build needs the argument artifact: the folder that qcompile wrote.")
    words = []
    for name, value in args.items():
        if value is None:
            raise RunError(f"The argument {name} is empty. Give it a value, or leave it out.")
        if name == "enable_prefix_caching":
            words.append(flag(name if click.BOOL.convert(str(value), None, None) else f"no_{name}"))
        elif name in known:
            words.append(f"{flag(name)}={','.join(map(str, value)) if isinstance(value, list) else value}")
        elif name != "artifact":
            raise RunError(f"qrun.fleet:build has no argument {name!r}. It takes artifact, {', '.join(known)}.")
    return [*words, "--", str(args["artifact"])]
