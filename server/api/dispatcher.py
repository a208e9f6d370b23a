"""Carries choices to the engine, and its outputs to the HTTP requests that wait for them."""

import asyncio
import itertools
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from mlaserve.server.api.metrics import Metrics
from mlaserve.server.api.replies import Reply
from mlaserve.server.engine.child import EngineDied
from mlaserve.server.engine.client import Engine
from mlaserve.server.messages import Abort, Output, Submit, Update
from mlaserve.server.text.errors import GRAMMAR_FAILURE, RequestError

logger = logging.getLogger(__name__)

# A stream is dropped when one write has been stuck this long and this much more is waiting behind it.
STALL_SECONDS, STALL_BYTES = 5.0, 2**20


class Job:
    """One HTTP request in flight."""

    def __init__(self, reply: Reply, arrived: float) -> None:
        self.reply, self.arrived = reply, arrived
        self.submitted = time.monotonic()
        self.open: set[int] = set()  # the engine's ids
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


@dataclass(slots=True)
class _Sequence:
    job: Job
    index: int
    first: float = 0.0  # when its first and its latest output came
    latest: float = 0.0


class Dispatcher:
    """All but `_read` runs on the event loop. Text is made as outputs arrive, so no client can delay a stop string."""

    def __init__(self, engine: Engine, metrics: Metrics, max_sequences: int) -> None:
        self.engine, self.metrics = engine, metrics
        self.failure: str | None = None
        self._max_sequences = max_sequences
        self._sequences: dict[int, _Sequence] = {}
        self._ids = itertools.count()
        self._stopping = threading.Event()
        self._reader: threading.Thread | None = None

    def start(self, on_failure: Callable[[], object]) -> None:
        self._reader = threading.Thread(target=self._read, args=(asyncio.get_running_loop(), on_failure), daemon=True)
        self._reader.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._reader:
            self._reader.join()

    def check_room(self, count: int) -> None:
        if self.failure:
            raise RequestError(f"the engine has failed: {self.failure}", status=503)
        if count > self._max_sequences:  # no retry could help, so not a 429
            raise RequestError(f"{count} choices exceed --max-num-queued-reqs {self._max_sequences}", "n")
        if len(self._sequences) + count > self._max_sequences:
            raise RequestError(f"the queue is full: it holds {self._max_sequences} sequences", status=429)

    def submit(self, reply: Reply, arrived: float) -> Job:
        self.check_room(len(reply.choices))
        job = Job(reply, arrived)
        for index, choice in enumerate(reply.choices):
            id = next(self._ids)
            self.engine.send(Submit(id, choice.prompt.ids, choice.sampling))
            self._sequences[id] = _Sequence(job, index)
            job.open.add(id)
        return job

    def end(self, job: Job, error: RequestError | None = None) -> None:
        """Free whatever the job still has in the engine: because of `error`, or because its client has gone."""
        if not job.open:
            return
        if error:
            logger.error("Request %s failed: %s", job.reply.id, error)
        self.engine.send(Abort(list(job.open)))
        self.metrics.finished["error" if error else "abort"] += len(job.open)
        while job.open:
            del self._sequences[job.open.pop()]
        job.error = error or RequestError("the client has gone", status=499)
        job.wake()

    def end_all(self, error: RequestError) -> None:
        for job in {sequence.job for sequence in self._sequences.values()}:
            self.end(job, error)

    def _read(self, loop: asyncio.AbstractEventLoop, on_failure: Callable[[], object]) -> None:
        try:
            while not self._stopping.is_set():
                if update := self.engine.receive(0.2):
                    loop.call_soon_threadsafe(self._deliver, update)
        except Exception as error:
            logger.critical("The engine has failed: %s", error, exc_info=not isinstance(error, EngineDied | ValueError))
            self.failure = str(error)
            loop.call_soon_threadsafe(self.end_all, RequestError(f"the engine has failed: {error}", status=500))
            loop.call_soon_threadsafe(on_failure)

    def _deliver(self, update: Update) -> None:
        now = time.monotonic()
        self.metrics.update(update.stats, now)
        for output in update.outputs:
            if sequence := self._sequences.get(output.id):  # unless it was aborted meanwhile
                try:
                    self._advance(sequence, output, now)
                except Exception:  # the other requests of this step must still get their tokens
                    logger.exception("Request %s hit a bug", sequence.job.reply.id)
                    self.end(sequence.job, RequestError("internal error", status=500))

    def _advance(self, sequence: _Sequence, output: Output, now: float) -> None:
        job, metrics = sequence.job, self.metrics
        if output.finish == "error":
            reason = output.error or "the engine could not finish this request"
            return self.end(job, RequestError(reason, status=400 if GRAMMAR_FAILURE in reason else 500))
        choice = job.reply.choices[sequence.index]
        known = len(choice.tokens)
        choice.take(output)
        metrics.generation_tokens += len(choice.tokens) - known
        if known:
            metrics.between_tokens.observe(now - sequence.latest)
        elif start := output.start:
            sequence.first = now
            metrics.prompt_tokens += len(choice.prompt.ids)
            metrics.first_token.observe(now - job.arrived)
            metrics.queue.observe(start.queued_seconds)
            metrics.prefill.observe(max(now - job.submitted - start.queued_seconds, 0))
        sequence.latest = now

        if job.reply.streams:
            job.events += job.reply.events(sequence.index, known)
            if job.writing_since and now - job.writing_since > STALL_SECONDS and len(job.events) > STALL_BYTES:
                job.events.clear()
                return self.end(job, RequestError("the client stopped reading this stream", status=408))
            job.wake()
        if choice.finish:
            if not output.finish:
                self.engine.send(Abort([output.id]))
            del self._sequences[output.id]
            job.open.remove(output.id)
            metrics.finished[choice.finish] += 1
            metrics.latency.observe(now - job.arrived)
            metrics.decode.observe(now - sequence.first)
            metrics.prompt_length.observe(len(choice.prompt.ids))
            metrics.reply_length.observe(len(choice.tokens))
            if len(choice.tokens) > 1:
                metrics.per_token.observe((now - sequence.first) / (len(choice.tokens) - 1))
            job.wake()
