"""A device without a model. Its next token is a hash of all that it reads through the page table, so one wrong,
stale or unwritten slot changes a reply."""

import numpy as np

from mlaserve.server.ipc.wire import SAMPLE, Result

VOCABULARY, STOP = 50, 0


def successor(context):
    return hash(tuple(context)) % VOCABULARY


def true_reply(prompt, sampling):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + sampling.max_tokens:
        tokens.append(successor(tokens))
        if tokens[-1] in sampling.stop_token_ids:
            break
    return tokens[len(prompt) :]


class Row:
    def __init__(self, admit):
        self.limit = admit.prompt_length + admit.sampling.max_tokens - 1
        self.pages, self.length, self.pending, self.masked = {}, None, None, False


class Blind:
    """Reads nothing and always samples 1, for tests that count the steps of very long prompts."""

    def __init__(self, replica):
        self.replica = replica

    def run(self, plan):
        sequences = len(plan.decode) // 4 + sum(chunk.following == SAMPLE for chunk in plan.chunks)
        chunks = len(plan.chunks)
        return Result(
            self.replica, np.array([1, 0, 1] * sequences, np.int32).tobytes(), [], [[]] * chunks, [False] * chunks
        )


class Device:
    """One replica. A slot holds (token, hash of the tokens up to it); the draft layer's holds the following token."""

    def __init__(self, replica, page_size, drafts, chance):
        self.replica, self.page_size, self.drafts, self.chance = replica, page_size, drafts, chance
        self.rows, self.cache, self.draft_cache = {}, {}, {}

    def run(self, plan):
        assert len({admit.row for admit in plan.admits}) == len(plan.admits), "one row was given out twice"
        self.rows |= {admit.row: Row(admit) for admit in plan.admits}
        for row, index, page in np.frombuffer(plan.pages, np.int32).reshape(-1, 3).tolist():
            self.rows[row].pages[index] = page
        for row, mask in plan.masks:
            self.rows[row].masked = mask is not None
        self.written, samples = set(), []
        for row in (self.rows[index] for index in np.frombuffer(plan.decode, np.int32).tolist()):
            samples.append(self._commit(row, row.length, row.pending, self._compute(row, row.length, row.pending)))
        for chunk in plan.chunks:
            row, tokens = self.rows[chunk.row], np.frombuffer(chunk.tokens, np.int32).tolist()
            context = self._compute(row, chunk.start, tokens)
            for position, following in enumerate([*tokens[1:], chunk.following], chunk.start):
                self.draft_cache[self._slot(row, position)] = following
            if chunk.following == SAMPLE:
                samples.append(self._commit(row, len(context) - 1, tokens[-1:], context))
        chunks = len(plan.chunks)
        return Result(self.replica, np.array(samples, np.int32).tobytes(), [], [[]] * chunks, [False] * chunks)

    def _slot(self, row, position):
        return row.pages[position // self.page_size], position % self.page_size

    def _compute(self, row, start, tokens):
        slots = [self._slot(row, position) for position in range(start)]
        context = [self.cache[slot][0] for slot in slots]
        assert not start or self.cache[slots[-1]][1] == hash(tuple(context)), "a page was computed for another prefix"
        if self.drafts and start and start < row.limit:
            assert [self.draft_cache[slot] for slot in slots] == [*context[1:], tokens[0]], "stale draft KV"
        for position, token in enumerate(tokens, start):
            context.append(token)
            if position < row.limit:
                slot = self._slot(row, position)
                assert slot not in self.written, "two rows write one slot"
                self.written.add(slot)
                self.cache[slot] = token, hash(tuple(context))
        return context

    def _commit(self, row, start, pending, context):
        kept = [successor(context[: start + 1])]
        while len(kept) < len(pending) and kept[-1] == pending[len(kept)] and not row.masked:
            kept.append(successor(context[: start + 1 + len(kept)]))
        row.length, future = min(start + len(kept), row.limit), context[: start + 1] + kept
        for _ in range(self.drafts):
            future.append(successor(future) if self.chance.random() < 0.7 else 1)
        row.pending = future[start + len(kept) :]
        for position in range(start, min(start + len(kept) + max(self.drafts - 1, 0), row.limit)):
            self.draft_cache[self._slot(row, position)] = future[position + 1]
        return [len(kept), 0, *kept, *[0] * (1 + self.drafts - len(kept))]
