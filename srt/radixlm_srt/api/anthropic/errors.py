"""A failure as Anthropic's error object."""

from ..errors import ApiError
from ..service import Json

# By status.
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
TOO_LONG = "prompt is too long"  # Anthropic's words, on which agents shorten their conversation


def error_body(error: ApiError) -> Json:
    """The body of a refusal, which is also the event that ends a failed stream."""
    message = str(error)
    if error.code == "context_length_exceeded":
        message = f"{TOO_LONG}: {message}"
    kind = ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}
