"""A failure as Anthropic's error object."""

from ...common.messages import TOO_LONG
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
# The SDK's tool runner asks for a thread by default. On this, it sends whole conversations instead.
NO_THREADS = {"error_code": "thread_unsupported_request"}


def error_body(error: ApiError) -> Json:
    """The body of a refusal, which is also the event that ends a failed stream."""
    message = str(error)
    if error.code == TOO_LONG:  # On these words of Anthropic's, agents shorten their conversation.
        message = f"prompt is too long: {message}"
    kind = ERROR_TYPES.get(error.status, "invalid_request_error")
    fields: Json = {"type": kind, "message": message}
    if error.param == "thread":
        fields["details"] = NO_THREADS
    return {"type": "error", "error": fields}
