"""A refusal or a failure, in the shape that each API's clients expect."""

from starlette.responses import Response

from mlaserve.server.api.encoding import Json, encode
from mlaserve.server.api.protocol import MESSAGES_PATH, RESPONSES_PATH
from mlaserve.server.text.errors import ContextOverflow, RequestError

CLIENT_GONE = 499  # nginx's status for it. It is logged, but nobody is left to send it to

_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_VLLM_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}
_MESSAGES_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_RESPONSES_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_RESPONSES_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded", 500: "server_error", 503: "server_error"}


def error_response(error: RequestError, path: str) -> Response:
    """The path chooses the shape, because a request may be refused before it has a route."""
    if path.startswith(MESSAGES_PATH):
        body = messages_error(error)
    elif path.startswith(RESPONSES_PATH):
        body = responses_error(error)
    else:
        body = vllm_error(error)
    return Response(encode(body), error.status, _HEADERS.get(error.status), "application/json")


def vllm_error(error: RequestError) -> Json:
    kind = _VLLM_TYPES.get(error.status, "BadRequestError")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.status}}


def messages_error(error: RequestError) -> Json:
    message = str(error)
    if isinstance(error, ContextOverflow):  # Claude Code looks for these words, and compacts by the two figures
        message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum. {message}"
    fields: Json = {"type": _MESSAGES_TYPES.get(error.status, "invalid_request_error"), "message": message}
    if error.param == "thread":  # the SDKs' tool runners ask for one, and on this code go on without
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fields}


def responses_error(error: RequestError) -> Json:
    fields = {
        "message": str(error),
        "type": _RESPONSES_TYPES.get(error.status, "invalid_request_error"),
        "param": error.param,
        "code": _RESPONSES_CODES.get(error.status),
    }
    if isinstance(error, ContextOverflow):  # some clients go by the code, and others by the words
        fields["message"] = f"Your input exceeds the context window of this model. {error}"
        fields["param"] = "input"
        fields["code"] = "context_length_exceeded"
    elif error.param == "model" and error.status == 404:
        fields["code"] = "model_not_found"
    return {"error": fields}
