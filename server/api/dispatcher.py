"""Carries choices to the engine, and its outputs to the HTTP requests that wait for them."""

import asyncio
import itertools
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from mlaserve.server.api.job import Job
from mlaserve.server.api.metrics import Metrics
from mlaserve.server.api.record import printable
from mlaserve.server.api.replies import Reply
from mlaserve.server.engine.client import Engine
from mlaserve.server.ipc.messages import Abort, Output, Start, Update
from mlaserve.server.process.child import EngineDied
from mlaserve.server.text.errors import GRAMMAR_FAILURE, RequestError
from mlaserve.server.text.submissions import submissions

logger = logging.getLogger(__name__)

# A stream is dropped when one write has been stuck this long and this much more is waiting behind it.
STALL_SECONDS = 5.0
STALL_BYTES = 2**20


@dataclass(slots=True)
class _Sequence:
    job: Job
    index: int
    first: float = 0.0  # when its first and its latest output came
    latest: float = 0.0


class Dispatcher:
    """All but `_read` runs on the event loop. Text is made as outputs arrive, so no client can delay a stop string."""

    def __init__(self, engine: Engine, metrics: Metrics, max_sequences: int) -> None:
        self.engine = engine
        self.metrics = metrics
        self.failure: str | None = None
        self.on_stop: list[Callable[[], None]] = []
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
        for callback in self.on_stop:
            callback()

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
        choices = {next(self._ids): choice for choice in reply.choices}
        for index, submit in enumerate(submissions(choices, fanout=len(choices))):
            self.engine.send(submit)
            self._sequences[submit.id] = _Sequence(job, index)
            job.open.add(submit.id)
        return job

    def end(self, job: Job, error: RequestError | None = None) -> None:
        """Free whatever the job still has in the engine: because of `error`, or because its client has gone."""
        if not job.open:
            return
        if error:
            logger.error("Request %s failed: %s", printable(job.reply.id), error.summary)
        self.engine.send(Abort(list(job.open)))
        self.metrics.finished["error" if error else "abort"] += len(job.open)
        while job.open:
            del self._sequences[job.open.pop()]
        job.error = error or RequestError("the client has gone", status=499)
        job.ended = time.monotonic()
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
        metrics = self.metrics
        metrics.update(update.stats, now)
        tokens_before = metrics.computed_tokens
        for output in update.outputs:
            if sequence := self._sequences.get(output.id):  # unless it was aborted meanwhile
                try:
                    self._advance(sequence, output, now)
                except RequestError as error:  # a copy, whose lack of a traceback lets the job be freed at once
                    self.end(sequence.job, RequestError(str(error), error.param))
                except Exception:  # the other requests of this step must still get their tokens
                    logger.exception("Request %s hit a bug", printable(sequence.job.reply.id))
                    self.end(sequence.job, RequestError("internal error", status=500))
        if update.outputs:
            metrics.step_tokens.observe(metrics.computed_tokens - tokens_before)

    def _advance(self, sequence: _Sequence, output: Output, now: float) -> None:
        job = sequence.job
        metrics = self.metrics
        if output.finish == "error":
            reason = output.error or "the engine could not finish this request"
            return self.end(job, RequestError(reason, status=400 if GRAMMAR_FAILURE in reason else 500))
        choice = job.reply.choices[sequence.index]
        known = len(choice.tokens)
        choice.take(output)
        metrics.generation_tokens += len(choice.tokens) - known
        if known:
            metrics.between_tokens.observe(now - sequence.latest)
        elif output.start:
            self._note_start(sequence, output.start, now)
        sequence.latest = now
        if output.logprobs:
            job.reply.count_logprobs(len(output.logprobs))

        if job.reply.streams:
            if not job.reply.defers:
                job.events += job.reply.events(sequence.index, known)
            if job.writing_since and _is_stalled(job, now - job.writing_since):
                job.events.clear()
                return self.end(job, RequestError("the client stopped reading this stream", status=408))
            job.wake()
        if choice.finish:
            if not output.finish:
                self.engine.send(Abort([output.id]))
            del self._sequences[output.id]
            job.open.remove(output.id)
            self._note_finish(sequence, choice.finish, now)
            job.wake()

    def _note_start(self, sequence: _Sequence, start: Start, now: float) -> None:
        job = sequence.job
        sequence.first = now
        if not job.first_token:
            job.first_token = now
            job.queued_seconds = start.queued_seconds
        metrics = self.metrics
        metrics.prompt_tokens += len(job.reply.choices[sequence.index].prompt.ids)
        metrics.cached_tokens += start.cached_tokens
        metrics.first_token.observe(now - job.arrived)
        metrics.queue.observe(start.queued_seconds)
        metrics.prefill.observe(max(now - job.submitted - start.queued_seconds, 0))

    def _note_finish(self, sequence: _Sequence, reason: str, now: float) -> None:
        job = sequence.job
        choice = job.reply.choices[sequence.index]
        computed = len(choice.prompt.ids) - (choice.start.cached_tokens if choice.start else 0)
        metrics = self.metrics
        metrics.finished[reason] += 1
        metrics.latency.observe(now - job.arrived)
        metrics.inference.observe(max(now - job.submitted - (choice.start.queued_seconds if choice.start else 0), 0))
        metrics.decode.observe(now - sequence.first)
        metrics.prompt_length.observe(len(choice.prompt.ids))
        metrics.computed_length.observe(computed)
        metrics.reply_length.observe(len(choice.tokens))
        metrics.max_tokens.observe(choice.sampling.max_tokens)
        if len(choice.tokens) > 1:
            metrics.per_token.observe((now - sequence.first) / (len(choice.tokens) - 1))
        if not job.open:
            job.ended = now
            for first in range(0, len(job.reply.choices), job.reply.n):
                metrics.choices.observe(job.reply.n)
                metrics.longest_reply.observe(
                    max(len(one.tokens) for one in job.reply.choices[first : first + job.reply.n])
                )


def _is_stalled(job: Job, stuck_seconds: float) -> bool:
    return stuck_seconds > STALL_SECONDS and (job.reply.defers or len(job.events) > STALL_BYTES)
