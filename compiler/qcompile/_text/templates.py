"""Chat templates, from a folder or from --chat-template."""

import os
from pathlib import Path
from typing import Any

from qcompile._errors import CompileError
from qcompile._json import Settings, read_json, read_text
from qcompile._text import encodable
from qrun._errors import RunError

FILES = ("chat_template.jinja", "chat_template.json")
MAX_CHARACTERS = 1 << 18  # compiling a template takes far more memory than its text
NAMED = "additional_chat_templates"


def read(folder: Path, options: Settings) -> dict[str, str]:
    """Files outrank tokenizer_config.json, as in transformers."""
    if "chat_template" not in options:
        options = Settings(read_json(folder / FILES[1], optional=True), str(folder / FILES[1]))
    paths = {path.stem: path for path in sorted(folder.glob(f"{NAMED}/*.jinja"))}
    if os.path.lexists(folder / FILES[0]):
        paths["default"] = folder / FILES[0]
    if empty := [path for path in paths.values() if not read_text(path)]:
        raise CompileError(f"{empty[0]} is empty. Download the file again, or remove it.")
    templates = _stated(options) | {name: read_text(path) for name, path in paths.items()}
    return encodable({name: template for name, template in templates.items() if template}, options.origin)


def given(typed: str | os.PathLike[str]) -> str:
    """The template in a file, or the text itself."""
    template = os.fspath(typed)
    path = Path(os.path.expanduser(template.replace("\0", "")))
    if template and os.path.exists(path):
        if path.is_dir():
            raise CompileError(f"--chat-template {path} is a folder. Name the template's file.")
        is_json = path.suffix.lower() == ".json"
        template = _stated(Settings(read_json(path), str(path))).get("default", "") if is_json else read_text(path)
        if "{" not in template:
            raise CompileError(f"{path} holds no Jinja chat template. Pass another file as --chat-template.")
    elif "{" not in template:
        raise CompileError(
            f"--chat-template {template[:200]!r} is neither a file nor a Jinja template. Check the path."
        )
    encodable({"default": template}, "--chat-template")
    if problem := fault(template):
        raise CompileError(f"--chat-template is not valid Jinja: {problem}. Repair it.")
    return template


def fault(template: str) -> str | None:
    """Why the runtime could not parse it."""
    from qrun._text.template import ChatTemplate

    if len(template) > MAX_CHARACTERS:
        raise CompileError(f"The chat template is over the limit of {MAX_CHARACTERS:,} characters. Replace it.")
    try:
        ChatTemplate(template, {})
    except RunError as error:
        return str(error.__context__)[:200].rstrip(".")
    return None


def _stated(settings: Settings) -> dict[str, str]:
    stated: Any = settings.values.get("chat_template", {})
    if isinstance(stated, str):
        stated = {"default": stated}
    elif isinstance(stated, list) and all(isinstance(entry, dict) for entry in stated):
        stated = {str(entry.get("name")): entry.get("template") for entry in stated}
    if not isinstance(stated, dict) or not all(isinstance(template, str) for template in stated.values()):
        raise settings.invalid("chat_template", "a template, or a list of named ones")
    return stated
