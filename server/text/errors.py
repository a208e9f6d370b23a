"""The one exception that means "this request cannot be served"."""

# In the engine's error where the fault is the request's own: some grammars exceed llguidance's limits only midway.
GRAMMAR_FAILURE = "the grammar cannot continue"


class RequestError(ValueError):
    """`param` names the field at fault, and `status` is the HTTP status that reports it.

    `detail` may quote the caller's text, so only the caller sees it. Logs and traces get the `summary`.
    """

    def __init__(self, message: str, param: str | None = None, status: int = 400, detail: str = "") -> None:
        super().__init__(f"{message}: {detail}" if detail else message)
        self.summary = message
        self.param = param
        self.status = status


class ContextOverflow(RequestError):
    """The prompt, with the room for its reply, needs at least `tokens`, which is more than `limit`."""

    def __init__(self, message: str, param: str, tokens: int, limit: int) -> None:
        super().__init__(message, param)
        self.tokens = tokens
        self.limit = limit
