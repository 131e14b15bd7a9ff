"""A request's JSON, taken apart field by field, so that whatever is left over can be named."""

import json
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from qrun._options import BadValue
from qrun._server.errors import ApiError

# Fields that would change a reply and that we do not implement, each with the values that ask for nothing.
Unsupported = Mapping[str, tuple[Any, ...]]

_KINDS = {str: "a string", bool: "true or false", dict: "an object", list: "a list"}


class Fields:
    """Null is the same as left out."""

    def __init__(self, value: object, name: str = "") -> None:
        if not isinstance(value, dict):
            raise BadValue(f"{name or 'The body of a request'} must be a JSON object.", name or None)
        self.name = name
        self.known_as: dict[str, str] = {}  # this API's names for those that errors from shared code use
        self._left = {key: item for key, item in value.items() if item is not None}
        self._parts: list[Fields] = []

    @staticmethod
    def parse(body: bytes | bytearray) -> "Fields":
        try:
            return Fields(json.loads(body))
        except (ValueError, RecursionError) as error:
            raise BadValue(f"The request's body is not valid JSON: {error}.") from None

    def __contains__(self, key: str) -> bool:
        return key in self._left

    def path(self, key: str) -> str:
        return f"{self.name}.{key}" if self.name else key

    def peek(self, key: str) -> Any:
        return self._left.get(key)

    def take(self, key: str, kind: type | None = None, default: Any = None) -> Any:
        value = self._left.pop(key, None)
        if value is not None and kind and not isinstance(value, kind):
            raise BadValue(f"{self.path(key)} must be {_KINDS[kind]}, not {reprlib.repr(value)}.", self.path(key))
        return default if value is None else value

    def need(self, key: str, kind: type | None = None) -> Any:
        if key not in self:
            raise BadValue(f"{self.path(key)} is required.", self.path(key))
        return self.take(key, kind)

    def one_of(self, key: str, *allowed: str | None) -> Any:
        if (value := self.take(key)) not in allowed:
            names = ", ".join(filter(None, allowed))
            raise BadValue(f"{self.path(key)} must be one of {names}, not {reprlib.repr(value)}.", self.path(key))
        return value

    def part(self, key: str) -> "Fields":
        """An object of options, which is empty if it is left out."""
        self._parts.append(Fields(self.take(key, dict, {}), self.path(key)))
        return self._parts[-1]

    def each(self, key: str) -> Iterator["Fields"]:
        for index, item in enumerate(self.take(key, list, ())):
            yield Fields(item, f"{self.path(key)}[{index}]")

    def blocks(self, key: str, text_type: str) -> Iterator["Fields"]:
        """Content, where a string is short for one block of text."""
        if isinstance(self.peek(key), str):
            return iter([Fields({"type": text_type, "text": self.take(key)}, self.path(key))])
        return self.each(key)

    def drop(self, *keys: str) -> None:
        """These never change a reply."""
        for key in keys:
            self._left.pop(key, None)

    def refuse(self, unsupported: Unsupported) -> None:
        for key in [key for key in self._left if key in unsupported]:
            if self._left.pop(key) not in (neutral := unsupported[key]):
                remedy = f"Leave it out, or set it to {json.dumps(neutral[0])}." if neutral else "Leave it out."
                raise not_supported(self.path(key), self.path(key), remedy)

    def redirect(self, other_names: Mapping[str, str]) -> None:
        """To ignore another API's name for one of our fields would answer another question than was asked."""
        for key in [key for key in self._left if key in other_names]:
            if self._left.pop(key) not in ("", []):
                message = f"This route does not take {key}. Use {other_names[key]}."
                raise ApiError(400, message, key, "unsupported_parameter")

    def unread(self) -> list[str]:
        return [*map(self.path, sorted(self._left)), *(name for part in self._parts for name in part.unread())]

    def in_own_words(self, error: ApiError) -> ApiError:
        if not (name := error.param):
            return error
        for shared, own in self.known_as.items():
            name = name.replace(shared, own)
        message = name + str(error).removeprefix(error.param) if str(error).startswith(error.param) else str(error)
        return ApiError(error.status, message, name, error.code)


def not_supported(what: str, param: str, remedy: str) -> ApiError:
    return ApiError(400, f"This server does not support {what}. {remedy}", param, "unsupported_parameter")


def unsupported_type(item: Fields, kind: object, remedy: str) -> ApiError:
    return not_supported(f"the type {reprlib.repr(kind)} of {item.name}", item.path("type"), remedy)
