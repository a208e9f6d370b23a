"""What became of one HTTP request, for its log line and its trace. It holds nothing of a prompt or a reply."""

import json
import logging
from collections import Counter
from dataclasses import asdict, dataclass

from mlaserve.server.text.errors import RequestError

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Generated:
    """The part of a request that the engine ran. Times are in seconds, and None if no token came."""

    model: str
    n: int
    max_tokens: int
    temperature: float
    top_p: float
    finish_reasons: list[str]  # one per choice
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    queue_seconds: float | None = None
    prefill_seconds: float | None = None
    first_token_seconds: float | None = None  # since the request arrived
    decode_seconds: float | None = None


@dataclass(slots=True)
class Record:
    id: str
    method: str
    path: str
    arrived: float  # on the monotonic clock
    status: int = 0
    seconds: float = 0.0
    error: str | None = None
    generated: Generated | None = None

    def fail(self, error: RequestError) -> None:
        self.error = error.summary


def log_request(record: Record) -> None:
    fields = {
        "request_id": record.id,
        "method": record.method,
        "path": record.path,
        "status": record.status,
        "seconds": round(record.seconds, 6),
    }
    line = (
        f"Request {printable(record.id)}: {record.method} {record.path!r}, {record.status} after {record.seconds:.3f} s"
    )
    if generated := record.generated:
        reasons = Counter(generated.finish_reasons)
        fields["finish_reason"] = ",".join(sorted(reasons))
        fields |= {name: value for name, value in asdict(generated).items() if name != "finish_reasons"}
        line += f"; finish reason {fields['finish_reason']}"
        line += f"; {generated.prompt_tokens} prompt tokens ({generated.cached_tokens} cached)"
        line += f", {generated.completion_tokens} generated"
        if generated.first_token_seconds is not None:
            line += f"; queued {generated.queue_seconds:.3f} s, first token after {generated.first_token_seconds:.3f} s"
    if record.error:
        fields["error"] = record.error
        line += f"; error: {printable(record.error)}"
    logger.info(line, extra={"fields": fields})


def printable(text: str) -> str:
    """A caller's text must not break a line of the log."""
    return text if text.isprintable() else json.dumps(text)
