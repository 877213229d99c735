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
# The SDK's tool runner asks for a thread by default. On this, it sends whole conversations instead.
NO_THREADS = {"error_code": "thread_unsupported_request"}


def error_body(error: ApiError) -> Json:
    """The body of a refusal, which is also the event that ends a failed stream."""
    message = str(error)
    if error.code == "context_length_exceeded":
        message = f"{TOO_LONG}: {message}"
    kind = ERROR_TYPES.get(error.status, "invalid_request_error")
    fields: Json = {"type": kind, "message": message}
    if error.param == "thread":
        fields["details"] = NO_THREADS
    return {"type": "error", "error": fields}
