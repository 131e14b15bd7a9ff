"""--hf-overrides: changes to a model's config, in config.json's spelling whatever the container."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from qcompile._architectures import rope, wrappers
from qcompile._containers import Contents
from qcompile._errors import CompileError
from qcompile._json import Settings

Overrides = Mapping[str, Any]
FLAG = "--hf-overrides"
EXAMPLE = """Quote a JSON object, as in --hf-overrides '{"max_position_embeddings": 8192}'."""
QUANTIZATION = "quantization_config"
IDENTITY = ("model_type", "architectures")
NESTED = (*wrappers.SECTIONS, *rope.SECTIONS, QUANTIZATION)  # merged key by key; any other value is replaced
MAX_KEYS = 64


def parse(given: str | Overrides | None) -> dict[str, Any]:
    if given is None:
        return {}
    try:
        text = given if isinstance(given, str) else json.dumps(dict(given) if isinstance(given, Mapping) else given)
        parsed = json.loads(text)
        json.dumps(parsed, allow_nan=False, ensure_ascii=False).encode()  # it goes into the manifest
    except (TypeError, ValueError, RecursionError) as error:
        raise CompileError(f"{FLAG} is not valid JSON: {error}. {EXAMPLE}") from None
    if not isinstance(parsed, dict):
        raise CompileError(f"{FLAG} is not a JSON object. {EXAMPLE}")
    if len(list(_leaves(parsed))) > MAX_KEYS:
        raise CompileError(f"{FLAG} has more than {MAX_KEYS} keys. Give only those that change.")
    return parsed


def config(stated: Settings, overrides: Overrides) -> Settings:
    """The language model's config, with the overrides."""
    own = wrappers.unwrap(stated)
    if not overrides:
        return own
    changes = _flattened(overrides)
    named = {key: value for key in IDENTITY if (value := changes.pop(key, None)) not in (None, stated.values.get(key))}
    if named:  # one of the two is enough to choose the architecture
        changes |= dict.fromkeys(IDENTITY) | named
    if "max_position_embeddings" in changes:
        changes[rope.CONTEXT_LIMIT] = changes["max_position_embeddings"]
    if rope_changes := _rope_changes(changes):
        changes |= dict.fromkeys((*rope.SECTIONS, *rope.BASE_KEYS))
        old = rope.parameters(own)
        if (old.get("rope_type"), old.get("factor")) == ("linear", 1):  # how GGUF says that there is no scaling
            old = rope.merged(old, {"rope_type": "default"})
        changes["rope_parameters"] = rope.merged(old, rope_changes)
        if rope.ORIGINAL in rope_changes:
            changes.setdefault(rope.ORIGINAL, None)  # a top-level one would outrank it
        if "partial_rotary_factor" in rope_changes:
            changes.setdefault("rotary_dim", None)  # and so would this
    return Settings(dict.fromkeys(own.nulls) | own.values | changes, f"{own.origin} with {FLAG}")


def apply(contents: Contents, overrides: Overrides) -> Contents:
    changed, changes = replace(contents, config=config(contents.config, overrides)), _flattened(overrides)
    if QUANTIZATION in changes:
        stated = {} if changes[QUANTIZATION] is None else contents.quantization.values | _object(changes, QUANTIZATION)
        changed = replace(changed, quantization=Settings(stated, changed.config.origin))
    rope_changes = _rope_changes(changes)
    if rope_changes and (baked := contents.tensors.get(rope.DIVISORS)):
        if "rope_type" not in rope_changes:
            raise CompileError(
                f"The model's rope scaling is baked into {baked}, so {FLAG} cannot adjust it. "
                "Give a whole rope_scaling with its rope_type, which replaces that."
            )
        tensors = {name: tensor for name, tensor in contents.tensors.items() if tensor is not baked}
        ignored = contents.ignored | {baked.name: f"rope scaling that {FLAG} replaces"}
        changed = replace(changed, tensors=tensors, ignored=ignored)
    return changed


def require_effect(overrides: Overrides, stated: Settings, attempt: Callable[[Overrides], object]) -> None:
    """Refuse a change that nothing reads. Readers check their values, so those are the keys that may hold nonsense."""
    for path, value in _leaves(overrides):
        if len(path) == 1 and path[0] in stated and stated.values[path[0]] == value:
            continue
        try:
            attempt(_spoiled(overrides, path))
        except CompileError:
            continue
        checked = "its spelling and the rope_type" if set(path[:-1]) & set(rope.SECTIONS) else "its spelling"
        remedy = "Use --dtype." if path[-1] in ("dtype", "torch_dtype") else f"Check {checked}, or leave it out."
        raise CompileError(f"{FLAG}: {'.'.join(path)[:100]} would have no effect on this model. {remedy}")


def _flattened(overrides: Overrides) -> dict[str, Any]:
    changes = {key: value for key, value in overrides.items() if key not in wrappers.SECTIONS}
    for name in wrappers.SECTIONS:
        changes |= _object(overrides, name) if name in overrides else {}
    return changes


def _rope_changes(changes: Overrides) -> dict[str, Any]:
    found = {key: changes[key] for key in rope.BASE_KEYS if key in changes}
    if any(changes.get(name, {}) is None for name in rope.SECTIONS):
        found["rope_type"] = "default"
    for name in rope.SECTIONS:
        if changes.get(name) is not None:
            found = rope.merged(found, _object(changes, name))
    return found


def _object(changes: Overrides, key: str) -> dict[str, Any]:
    if not isinstance(changes[key], dict):
        raise CompileError(f"{FLAG}: {key} is {changes[key]!r:.60}, but must be an object. Correct it.")
    return dict(changes[key])


def _leaves(overrides: Overrides, above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in overrides.items():
        if key in NESTED and isinstance(value, dict) and len(above) < 2:
            yield from _leaves(value, (*above, key))
        else:
            yield (*above, key), value


def _spoiled(overrides: Overrides, path: tuple[str, ...]) -> Overrides:
    return {**overrides, path[0]: _spoiled(overrides[path[0]], path[1:]) if path[1:] else [[None]]}
