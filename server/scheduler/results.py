"""Takes in a step's result: extends the requests, ends them, and commits what they wrote to the cache."""

from operator import getitem
from typing import Literal

import numpy as np

from mlaserve.server.ipc.messages import Output, PlainOutputs, Start, TokenLogprob
from mlaserve.server.ipc.wire import KEPT_COUNT, KEPT_TOKENS, SAMPLE, Result
from mlaserve.server.scheduler.planning import PlannedStep
from mlaserve.server.scheduler.request import Request
from mlaserve.server.scheduler.roster import Roster

FAULT_MESSAGE = (
    "the model's result was not finite, or an expert answered with nothing but zeros; "
    "the reply was stopped rather than continued wrongly"
)
LOGPROBS_AT_ONCE = 2**18  # of a prompt; more than these are sent ahead of its first token


def _kept_lists(kept: np.ndarray, tokens: np.ndarray) -> list[list[int]]:
    lists = tokens.tolist()
    if (kept == tokens.shape[1]).all():
        return lists
    return list(map(getitem, lists, map(slice, kept.tolist())))


class ResultReader:
    def __init__(self, roster: Roster, decode_len: int) -> None:
        self._roster = roster
        self._outputs = roster.outputs
        self._page_size = roster.cache.page_size
        self._decode_len = decode_len
        self._offsets = np.arange(decode_len)

    def read(self, step: PlannedStep, result: Result) -> None:
        self._read_chunks(step, result)
        samples = np.frombuffer(result.samples, np.int32).reshape(len(step.rows), KEPT_TOKENS + self._decode_len)
        alive = self._roster.columns.ticket[step.rows] == step.tickets
        if self._decode_len > 1:
            verified = alive[: step.decoding].nonzero()[0]
            self._settle_drafts(step.rows[verified], accepted=samples[verified, KEPT_COUNT] - 1)
        kept = samples[:, KEPT_COUNT]
        tokens = samples[:, KEPT_TOKENS:]
        plain = alive & self._uneventful(step.rows, kept, tokens)
        self._append(step.rows[plain], kept[plain], tokens[plain])

        logprobs = {index: scores for (index, _), scores in zip(step.plan.logprobs, result.logprobs, strict=True)}
        others = (alive & ~plain).nonzero()[0]
        rows = step.rows[others].tolist()
        for index, row, own in zip(others.tolist(), rows, _kept_lists(kept[others], tokens[others]), strict=True):
            self._extend(self._roster.running[row], own, logprobs.get(index))

    def _uneventful(self, rows: np.ndarray, kept: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Whether each row's tokens only have to be noted and sent on, as nearly all do."""
        notable = (tokens < 0) | self._roster.is_stop.take(tokens, mode="clip")
        if self._decode_len > 1:
            notable &= self._offsets < kept[:, None]
        return (kept < self._roster.columns.until_event[rows]) & ~notable.any(1)

    def _append(self, rows: np.ndarray, kept: np.ndarray, tokens: np.ndarray) -> None:
        """What `_extend` would do for uneventful rows. With thousands of them, a Python loop would outlast a step."""
        columns = self._roster.columns
        columns.until_event[rows] -= kept
        counts = columns.recent_count[rows]
        columns.recent[rows[:, None], counts[:, None] + self._offsets] = tokens  # the next overwrite rejected drafts
        columns.recent_count[rows] = counts + kept
        if len(rows):
            flat = tokens[self._offsets < kept[:, None]]
            self._outputs.append(PlainOutputs(columns.request_id[rows].tobytes(), kept.tobytes(), flat.tobytes()))

    def _read_chunks(self, step: PlannedStep, result: Result) -> None:
        roster = self._roster
        chunks = zip(step.plan.chunks, step.chunk_tickets, result.faulty, result.prompt_logprobs, strict=True)
        for chunk, ticket, faulty, scores in chunks:
            if roster.columns.ticket[chunk.row] != ticket:
                continue
            request = roster.running[chunk.row]
            if scores:
                self._take_scores(request, scores[request.scored - chunk.start :])  # a preempted one has had some
            if faulty:
                self._fault(request)
            elif chunk.following != SAMPLE:
                roster.cache.commit(request, chunk.start + chunk.size)

    def _take_scores(self, request: Request, scores: list[TokenLogprob]) -> None:
        request.scored += len(scores)
        request.prompt_logprobs += scores
        if len(request.prompt_logprobs) * (1 + (request.sampling.prompt_logprobs or 0)) > LOGPROBS_AT_ONCE:
            self._outputs.append(Output(request.id, [], prompt_logprobs=request.prompt_logprobs))
            request.prompt_logprobs = []

    def _settle_drafts(self, rows: np.ndarray, accepted: np.ndarray) -> None:
        """The plan had to allow for none and for all of the drafts."""
        drafts = self._decode_len - 1
        columns = self._roster.columns
        columns.min_length[rows] += accepted
        columns.max_length[rows] -= drafts - accepted
        stats = self._roster.stats
        stats.drafts += len(rows)
        stats.draft_tokens += len(rows) * drafts
        stats.accepted_tokens += int(accepted.sum())
        for position in range(drafts):
            stats.accepted_by_position[position] += int(np.count_nonzero(accepted > position))

    def _extend(self, request: Request, tokens: list[int], logprobs: list[TokenLogprob] | None) -> None:
        self._roster.catch_up(request)
        known = request.tokens
        start = None
        if len(known) == request.prompt_length:
            scores = request.prompt_logprobs if request.scores_prompt else None
            start = Start(request.cached_tokens, request.queued_seconds or 0.0, scores, request.external_tokens)
        finish: Literal["stop", "length"] | None = None
        for count, token in enumerate(tokens, 1):
            if token < 0:
                return self._fault(request)
            known.append(token)
            if token in request.stop_ids or len(known) == request.final_length:
                finish = "stop" if token in request.stop_ids else "length"
                tokens = tokens[:count]
                logprobs = logprobs and logprobs[:count]
                break
            if request.guide:
                try:
                    request.guide.advance(token)
                except ValueError as error:
                    return self._roster.fail(request, str(error))
        self._outputs.append(Output(request.id, tokens, finish, logprobs, start))
        if len(known) > (request.published + 1) * self._page_size:
            self._roster.cache.commit(request, len(known) - 1)  # the last token is only sampled so far
        if finish:
            self._roster.vacate(request)
        elif logprobs is None and not request.guide:
            event = min(request.final_length, (request.published + 1) * self._page_size + 1)
            self._roster.columns.until_event[request.row] = event - len(known)

    def _fault(self, request: Request) -> None:
        self._roster.stats.sentinel_hits += 1
        self._roster.cache.withdraw(request)  # the cause may lie in state that seemed sound when it was committed
        self._roster.fail(request, FAULT_MESSAGE)
