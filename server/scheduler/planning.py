"""Plans one step of one replica: its decode rows first, then chunks for what is left of the budget."""

import itertools
from array import array
from typing import NamedTuple

import numpy as np

from mlaserve.server.ipc.wire import SAMPLE, Admit, Chunk, Limits, ReplicaPlan
from mlaserve.server.scheduler.admission import admit, admit_overtakers
from mlaserve.server.scheduler.masks import MaskAllowance, next_mask, resting_rows
from mlaserve.server.scheduler.policy import RANK
from mlaserve.server.scheduler.request import Request
from mlaserve.server.scheduler.roster import NO_LOGPROBS, Roster


class PlannedStep(NamedTuple):
    """With the ticket that each row had, since it may change hands before the result comes."""

    plan: ReplicaPlan
    tokens: int
    decoding: int  # how many of its sequences are decode rows
    rows: np.ndarray  # of its sequences
    tickets: np.ndarray
    chunk_tickets: list[int]
    guided_rows: list[int]  # the decode rows whose masks are still to come


class StepPlanner:
    """Good for one call of `run`."""

    def __init__(self, roster: Roster, limits: Limits, decode_len: int) -> None:
        self._roster = roster
        self._limits = limits
        self._decode_len = decode_len
        self._plan = ReplicaPlan()
        self._new_pages: list[tuple[int, int, int]] = []  # as `ReplicaPlan.pages`
        self._guided_rows: list[int] = []
        self._tokens = 0

    def run(self) -> PlannedStep:
        roster = self._roster
        if roster.waiting.first:
            for request in admit_overtakers(roster):  # first, because one may take the row of a request that decodes
                self._add_admission(request)
        preemptions = roster.stats.preemptions
        rows = self._decode_rows()
        self._tokens = len(rows) * self._decode_len
        if roster.prefilling or roster.waiting.first:
            first_masks = MaskAllowance()  # one of their own, or they would never get a turn
            for request, size in self._divide_budget(may_admit=roster.stats.preemptions == preemptions).items():
                self._add_chunk(request, size, first_masks)
        if not self._tokens:  # a guide failed. The plan may not be sent, so nobody can start with it
            for admission in self._plan.admits:
                if admission.row in roster.running:
                    roster.preempt(roster.running[admission.row])
        return self._conclude(rows)

    def _decode_rows(self) -> np.ndarray:
        """Give every decoding request room for its step. Where pages run out, some request yields."""
        roster = self._roster
        columns = roster.columns
        ready = columns.decoding & (columns.min_length < columns.limit)
        if roster.guided:
            ready[resting_rows(roster, ready)] = False
        rows = ready.nonzero()[0]
        ahead = self._decode_len + self._limits.draft_positions
        needed = np.minimum(columns.max_length[rows] + ahead, columns.limit[rows])
        short = (needed > columns.room[rows]).nonzero()[0]
        preemptions = roster.stats.preemptions
        for row, positions in zip(rows[short].tolist(), needed[short].tolist(), strict=True):
            self._make_room(row, positions)
        if roster.stats.preemptions > preemptions:
            rows = rows[columns.decoding[rows]]
        if roster.guided:
            self._guided_rows = [row for row in roster.guided if ready[row]]
        columns.min_length[rows] += 1
        columns.max_length[rows] += self._decode_len
        return rows

    def _make_room(self, row: int, positions: int) -> None:
        """The row's own request may be the one that yields."""
        roster = self._roster
        page_size = roster.cache.page_size
        while (request := roster.running.get(row)) and len(request.pages) * page_size < positions:
            if roster.cache.grow(request):
                self._new_pages.append((row, len(request.pages) - 1, request.pages[-1]))
                roster.columns.room[row] = len(request.pages) * page_size
            else:
                roster.preempt(roster.policy.victim())

    def _divide_budget(self, may_admit: bool) -> dict[Request, int]:
        """The size of each chunk: first what is reserved for overtakers, then the rest in the order of the line."""
        roster = self._roster
        budget = self._limits.max_tokens - self._tokens
        cap = roster.policy.chunk_cap(roster.load)
        prefilling = sorted(roster.prefilling.values(), key=RANK)
        sizes = roster.policy.reserve(prefilling, roster.waiting.first, budget, cap)
        budget -= sum(sizes.values())
        prefilling.reverse()
        while budget:
            request = roster.waiting.first if may_admit else None
            if request and (not prefilling or request.rank < prefilling[-1].rank):
                may_admit = admit(roster, request)
                if not may_admit:
                    continue
                self._add_admission(request)
            elif prefilling:
                request = prefilling.pop()
            else:
                break
            reserved = sizes.get(request, 0)
            sizes[request] = min(reserved + budget, request.remaining, cap)
            budget -= sizes[request] - reserved
        return sizes

    def _add_admission(self, request: Request) -> None:
        sampling = request.sampling
        penalized = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        history = request.tokens.tobytes() if penalized else b""
        self._plan.admits.append(
            Admit(request.row, request.prompt_length, sampling, request.seed, history, request.state_slot)
        )
        self._new_pages += zip(itertools.repeat(request.row), itertools.count(), request.pages)

    def _add_chunk(self, request: Request, size: int, first_masks: MaskAllowance) -> None:
        start = request.planned
        end = self._roster.cache.chunk_end(request, start + size)
        if end < len(request.tokens):
            following = request.tokens[end]
        else:
            if request.guide:
                rests = self._tokens and first_masks.is_spent(request)  # but never in a step that has nothing else
                if rests or not self._add_first_mask(request, first_masks):
                    return
            following = SAMPLE
            self._roster.start_decoding(request)
        scores = request.sampling.prompt_logprobs if request.scores_prompt else None
        self._plan.chunks.append(Chunk(request.row, start, request.tokens[start:end].tobytes(), following, scores))
        self._tokens += end - start
        request.planned = end

    def _add_first_mask(self, request: Request, allowance: MaskAllowance) -> bool:
        """All its tokens are known, so this mask need not wait. False if the guide failed."""
        mask = next_mask(self._roster, request)
        allowance.charge(request)
        if mask:
            self._plan.masks.append(mask)
        return mask is not None

    def _conclude(self, decode_rows: np.ndarray) -> PlannedStep:
        roster = self._roster
        columns = roster.columns
        plan = self._plan
        plan.decode = decode_rows.astype(np.int32).tobytes()
        plan.copies = roster.cache.copies.copy()
        plan.transfers = roster.cache.transfers.copy()
        pages = [entry for entry in self._new_pages if entry[0] in roster.running]  # some have lost their rows again
        plan.pages = array("i", itertools.chain.from_iterable(pages)).tobytes()
        rows = decode_rows
        if sampling := [chunk.row for chunk in plan.chunks if chunk.following == SAMPLE]:
            rows = np.concatenate([rows, sampling])
        alternatives = columns.alternatives[rows]
        scored = (alternatives != NO_LOGPROBS).nonzero()[0]
        plan.logprobs = list(zip(scored.tolist(), alternatives[scored].tolist(), strict=True))
        chunk_tickets = [columns.ticket[chunk.row] for chunk in plan.chunks]
        return PlannedStep(
            plan, self._tokens, len(decode_rows), rows, columns.ticket[rows], chunk_tickets, self._guided_rows
        )
