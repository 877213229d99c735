"""Every failure as an OpenAI error object."""

from typing import Any

from ..common.errors import EngineError, RequestError, TooCostlyError

UNSUPPORTED = "unsupported_parameter"  # OpenAI's error code


class ApiError(Exception):
    """A failure, with its status code. A reply carries that, and so does a batch's output."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """Give any exception its status."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, RequestError):
            return cls(400, str(error), error.param, error.code)
        if isinstance(error, TooCostlyError):
            return cls(400, str(error))
        if isinstance(error, EngineError):
            return cls(503, str(error))
        return cls(500, str(error))

    def body(self) -> dict[str, Any]:
        error = {"message": str(self), "type": self._type(), "param": self.param, "code": self.code}
        return {"error": error}

    def _type(self) -> str:
        if self.status >= 500:
            return "server_error"
        if self.status == 429:
            return "rate_limit_error"
        return "invalid_request_error"


def queue_full() -> ApiError:
    message = "The server's queue is full. Try again shortly."
    return ApiError(429, message, code="rate_limit_exceeded")
