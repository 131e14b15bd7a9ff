"""Errors in the shape of OpenAI's API."""

from typing import Any

from qrun._options import BadValue
from qrun._request import ContextExceeded
from qrun._text.codec import NoChatTemplate


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @staticmethod
    def of(error: BadValue) -> "ApiError":
        if isinstance(error, NoChatTemplate):
            return ApiError(400, f"{error} Use /v1/completions.", error.name)
        code = "context_length_exceeded" if isinstance(error, ContextExceeded) else None
        return ApiError(400, str(error), error.name, code)

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}
