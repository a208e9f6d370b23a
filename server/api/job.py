"""One HTTP request while the engine works on it."""

import asyncio
import time

from mlaserve.server.api.errors import CLIENT_GONE
from mlaserve.server.api.record import Generated, Record
from mlaserve.server.api.replies import Reply
from mlaserve.server.text.errors import RequestError


class Job:
    """Times are on the monotonic clock."""

    def __init__(self, reply: Reply, arrived: float) -> None:
        self.reply = reply
        self.arrived = arrived
        self.submitted = time.monotonic()
        self.first_token_at = 0.0  # when the first output of any choice came
        self.queued_seconds = 0.0  # of that choice
        self.ended = 0.0
        self.unfinished: set[int] = set()  # the engine's ids of its choices
        self.error: RequestError | None = None
        self.events = bytearray()  # of a stream, not yet written
        self.writing_since: float | None = None
        self._waiter: asyncio.Future[None] | None = None

    def changed(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def describe(self, record: Record) -> None:
        """Once it has ended."""
        reply = self.reply
        cut_off = "abort" if self.error and self.error.status == CLIENT_GONE else "error"
        firsts = reply.choices[:: reply.n]  # each prompt's first choice
        generated = Generated(
            model=reply.model,
            n=reply.n,
            max_tokens=max(choice.sampling.max_tokens for choice in firsts),
            temperature=firsts[0].sampling.temperature,
            top_p=firsts[0].sampling.top_p,
            finish_reasons=[reply.finish_reason(choice) or cut_off for choice in reply.choices],
            prompt_tokens=sum(len(choice.prompt.ids) for choice in firsts),
            cached_tokens=sum(choice.start.cached_tokens for choice in firsts if choice.start),
            completion_tokens=0 if reply.only_scores else sum(len(choice.tokens) for choice in reply.choices),
        )
        if self.first_token_at:
            generated.queue_seconds = self.queued_seconds
            generated.prefill_seconds = max(self.first_token_at - self.submitted - self.queued_seconds, 0)
            generated.first_token_seconds = self.first_token_at - self.arrived
            generated.decode_seconds = self.ended - self.first_token_at
        record.generated = generated
        if self.error:
            record.fail(self.error)
