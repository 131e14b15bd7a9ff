"""Look into the JSON schemas of requests. They are untrusted, and need not be valid."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from qrun._options import BadValue

MOST_BYTES = 128 * 1024  # of all the schemas in one grammar
DEEPEST = 64
# llguidance recurses through references, and overflowing its stack would end the process.
MOST_REFERENCE_DEPTH = 2000
# Its time grows faster than these lists do.
MOST_ENTRIES = {"properties": 500, "required": 500, "prefixItems": 500, "items": 500, "patternProperties": 32}

Schema = Mapping[str, Any]
_MOST_BRANCHES = 64
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_ANY = frozenset([*_TYPES.values(), "null"])
_FEW_VALUES: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}
_DATA = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
ANNOTATIONS = frozenset(
    ["title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment", "$schema"]
)


def checked_size(schema: object, field: str) -> int:
    """The schema's bytes, if llguidance can safely be given it."""
    references: dict[str, int] = {}
    pending: list[tuple[object, int, str]] = [(schema, 1, "schema")]
    visited = 0
    while pending and (visited := visited + 1) <= MOST_BYTES:
        value, depth, role = pending.pop()
        if depth > DEEPEST:
            raise BadValue(f"{field} is nested more than {DEEPEST} levels deep. Simplify it.", field)
        if isinstance(value, list | tuple):
            pending += [(item, depth + 1, role) for item in value[:MOST_BYTES]]
        elif isinstance(value, Mapping):
            if role == "schema":
                _check_keywords(value, field)
                if isinstance(target := value.get("$ref"), str):
                    references[target] = max(depth, references.get(target, 0))
            for key, item in value.items():
                inner = "data" if key in _DATA else "names" if key in _BY_NAME else "schema"
                pending.append((item, depth + 1, {"schema": inner, "names": "schema", "data": "data"}[role]))
    if sum(references.values()) > MOST_REFERENCE_DEPTH:
        raise BadValue(f"{field} has too many $ref targets ({len(references)}). Simplify it.", field)
    if pending:
        return MOST_BYTES + 1
    try:
        return len(json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode())
    except (ValueError, TypeError) as error:
        raise BadValue(f"{field} is not valid JSON: {error}.", field) from None


def _check_keywords(schema: Schema, field: str) -> None:
    target = schema.get("$ref")
    if isinstance(target, str) and not target.startswith("#"):
        raise BadValue(
            f"{field} has the $ref {reprlib.repr(target)}, but nothing is fetched. Put that schema under $defs.", field
        )
    for key, most in MOST_ENTRIES.items():
        if isinstance(entries := schema.get(key), Mapping | list) and len(entries) > most:
            raise BadValue(f"{field} has more than {most} entries in one {key!r}. Simplify it.", field)


def resolved(schema: object, root: Schema) -> Schema:
    """With its $ref, and an allOf of one schema, merged in."""
    for _ in range(DEEPEST):
        if not isinstance(schema, Mapping):
            break
        key, target = "$ref", schema.get("$ref")
        if isinstance(target, str):
            target = _pointed_at(target, root)
        elif isinstance(parts := schema.get("allOf"), list) and len(parts) == 1:
            key, target = "allOf", parts[0]
        if not isinstance(target, Mapping):
            return schema
        schema = {**target, **{other: value for other, value in schema.items() if other != key}}
    return {}


def _pointed_at(pointer: str, root: object) -> object:
    if pointer != "#" and not pointer.startswith("#/"):
        return None
    for step in unquote(pointer).split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        root = root.get(step) if isinstance(root, Mapping) else None
    return root


def properties(schema: Schema) -> Mapping[str, Any]:
    found = resolved(schema, schema).get("properties")
    return found if isinstance(found, Mapping) else {}


def of_property(schema: Schema, key: str) -> object:
    return properties(schema).get(key, resolved(schema, schema).get("additionalProperties", {}))


def branches(schema: object, root: Schema) -> list[Schema]:
    """The alternatives of a union, each with the keywords that they share."""
    found: list[Schema] = []
    pending = [schema]
    for _ in range(_MOST_BRANCHES):
        if not pending:
            return found
        one = resolved(pending.pop(), root)
        key = next((key for key in ("anyOf", "oneOf") if isinstance(one.get(key), list)), None)
        if key is None:
            found.append(one)
        else:
            shared = {other: value for other, value in one.items() if other != key}
            pending += [shared | dict(part) if isinstance(part, Mapping) else shared for part in one[key]]
    return [resolved(schema, root)]


def _constants(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def types(schema: Schema) -> frozenset[str]:
    stated = schema.get("type")
    names = stated if isinstance(stated, list) else [stated]
    if known := _ANY.intersection(name for name in names if isinstance(name, str)):
        return known
    if values := _constants(schema):
        return frozenset(_TYPES.get(type(value), "null") for value in values)
    return _ANY


def is_free_text(schema: Schema) -> bool:
    """Whether every string is valid."""
    limits = ("enum", "const", "pattern", "format", "minLength", "maxLength", "allOf", "anyOf", "oneOf", "not", "$ref")
    return "string" in types(schema) and not any(key in schema for key in limits)


def choices(schema: Schema) -> list[str]:
    """The few values that it allows, as bare text, if that is all it allows."""
    values = _constants(schema) or _FEW_VALUES.get(str(schema.get("type")), [])
    if not all(value is None or isinstance(value, str | bool) for value in values):
        return []
    spellings = ((value,) if isinstance(value, str) else (json.dumps(value), str(value)) for value in values)
    return [spelling for each in spellings for spelling in each]
