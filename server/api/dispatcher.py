"""Carries choices to the engine, and its outputs to the HTTP requests that wait for them."""

import asyncio
import itertools
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from mlaserve.server.api.errors import CLIENT_GONE
from mlaserve.server.api.job import Job
from mlaserve.server.api.metrics import Metrics
from mlaserve.server.api.record import printable
from mlaserve.server.api.replies import Reply
from mlaserve.server.engine.client import Engine
from mlaserve.server.ipc.messages import Abort, Output, Start, Update
from mlaserve.server.process.child import EngineDied
from mlaserve.server.text.choice import Choice
from mlaserve.server.text.errors import GRAMMAR_FAILURE, RequestError
from mlaserve.server.text.submissions import submissions

logger = logging.getLogger(__name__)

# A stream is dropped when one write has been stuck this long and this much more is waiting behind it.
STALL_SECONDS = 5.0
STALL_BYTES = 2**20


@dataclass(slots=True)
class _Sequence:
    """A choice that is in the engine."""

    job: Job
    index: int  # among its reply's choices
    first_output_at: float = 0.0
    latest_output_at: float = 0.0

    @property
    def choice(self) -> Choice:
        return self.job.reply.choices[self.index]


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
            submit.handoff = reply.handoffs[index] if reply.handoffs else None
            self.engine.send(submit)
            self._sequences[submit.id] = _Sequence(job, index)
            job.unfinished.add(submit.id)
        return job

    def end(self, job: Job, error: RequestError | None = None) -> None:
        """Free whatever the job still has in the engine: because of `error`, or because its client has gone."""
        if not job.unfinished:
            return
        if error:
            logger.error("Request %s failed: %s", printable(job.reply.id), error.summary)
        self.engine.send(Abort(list(job.unfinished)))
        self.metrics.finished["error" if error else "abort"] += len(job.unfinished)
        while job.unfinished:
            del self._sequences[job.unfinished.pop()]
        job.error = error or RequestError("the client has gone", status=CLIENT_GONE)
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
            sequence = self._sequences.get(output.id)
            if sequence and not sequence.choice.finish:  # unless it was aborted, or met a stop string, meanwhile
                try:
                    self._advance(sequence, output, now)
                except Exception as error:  # the other requests of this step must still get their tokens
                    self._fail(sequence.job, error)
        if update.outputs:
            metrics.step_tokens.observe(metrics.computed_tokens - tokens_before)

    def _fail(self, job: Job, error: Exception) -> None:
        if isinstance(error, RequestError):  # a copy, whose lack of a traceback lets the job be freed at once
            return self.end(job, RequestError(str(error), error.param))
        logger.exception("Request %s hit a bug", printable(job.reply.id))
        self.end(job, RequestError("internal error", status=500))

    def _advance(self, sequence: _Sequence, output: Output, now: float) -> None:
        job = sequence.job
        metrics = self.metrics
        if output.finish == "error":
            reason = output.error or "the engine could not finish this request"
            return self.end(job, RequestError(reason, status=400 if GRAMMAR_FAILURE in reason else 500))
        choice = sequence.choice
        known = len(choice.tokens)
        choice.take(output)
        metrics.generation_tokens += len(choice.tokens) - known
        if known:
            metrics.between_tokens.observe(now - sequence.latest_output_at)
        elif output.start:
            self._note_start(sequence, output.start, now)
        sequence.latest_output_at = now
        if output.logprobs:
            job.reply.count_logprobs(len(output.logprobs))
        if choice.finish and not output.finish:  # a stop string, of which the engine knows nothing
            self.engine.send(Abort([output.id]))
        if choice.verdict and not choice.verdict.done():
            verdict = asyncio.wrap_future(choice.verdict)
            verdict.add_done_callback(lambda _: self._publish_validated(output.id, known))
        else:
            self._publish(sequence, output.id, known, now)

    def _publish_validated(self, id: int, first: int) -> None:
        """A reply's last tokens wait for the check against its schema, which decides how it is said to end."""
        if sequence := self._sequences.get(id):
            try:
                self._publish(sequence, id, first, time.monotonic())
            except Exception as error:
                self._fail(sequence.job, error)

    def _publish(self, sequence: _Sequence, id: int, first: int, now: float) -> None:
        """Pass a choice's tokens from `first` on, and its end, to its request."""
        job = sequence.job
        if job.reply.streams:
            if not job.reply.defers:
                job.events += job.reply.events(sequence.index, first)
            if job.writing_since and _is_stalled(job, now - job.writing_since):
                job.events.clear()
                return self.end(job, RequestError("the client stopped reading this stream", status=408))
            job.wake()
        if finish := sequence.choice.finish:
            del self._sequences[id]
            job.unfinished.remove(id)
            self._note_finish(sequence, "error" if sequence.choice.schema_error else finish, now)
            job.wake()

    def _note_start(self, sequence: _Sequence, start: Start, now: float) -> None:
        job = sequence.job
        sequence.first_output_at = now
        if not job.first_token_at:
            job.first_token_at = now
            job.queued_seconds = start.queued_seconds
        metrics = self.metrics
        metrics.prompt_tokens += len(sequence.choice.prompt.ids)
        metrics.cached_tokens += start.cached_tokens
        metrics.external_tokens += start.external_tokens
        metrics.first_token.observe(now - job.arrived)
        metrics.queue.observe(start.queued_seconds)
        metrics.prefill.observe(max(now - job.submitted - start.queued_seconds, 0))

    def _note_finish(self, sequence: _Sequence, reason: str, now: float) -> None:
        job = sequence.job
        choice = sequence.choice
        start = choice.start or Start(cached_tokens=0, queued_seconds=0.0, prompt_logprobs=None)
        decode_seconds = now - sequence.first_output_at
        metrics = self.metrics
        metrics.finished[reason] += 1
        metrics.latency.observe(now - job.arrived)
        metrics.inference.observe(max(now - job.submitted - start.queued_seconds, 0))
        metrics.decode.observe(decode_seconds)
        metrics.prompt_length.observe(len(choice.prompt.ids))
        metrics.computed_length.observe(len(choice.prompt.ids) - start.cached_tokens)
        metrics.reply_length.observe(len(choice.tokens))
        metrics.max_tokens.observe(choice.sampling.max_tokens)
        if len(choice.tokens) > 1:
            metrics.per_token.observe(decode_seconds / (len(choice.tokens) - 1))
        if not job.unfinished:
            self._note_job_end(job, now)

    def _note_job_end(self, job: Job, now: float) -> None:
        job.ended = now
        n = job.reply.n
        for first in range(0, len(job.reply.choices), n):
            siblings = job.reply.choices[first : first + n]
            self.metrics.choices.observe(n)
            self.metrics.longest_reply.observe(max(len(choice.tokens) for choice in siblings))


def _is_stalled(job: Job, stuck_seconds: float) -> bool:
    return stuck_seconds > STALL_SECONDS and (job.reply.defers or len(job.events) > STALL_BYTES)
