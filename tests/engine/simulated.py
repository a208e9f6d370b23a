"""A device without a model. Its next token is a hash of all that it reads through the page table, so one wrong,
stale or unwritten slot changes a reply. With state slots it also has a windowed layer and a recurrent one, which keep
no more than `models/state.py` allows them, and must agree with the pages at every step."""

import copy

import numpy as np

from mlaserve.server.ipc.wire import CLEAR, SAMPLE, Result

VOCABULARY, STOP = 50, 0
WINDOW = 5
SHIFTING = (
    "shift"  # a grammar whose masks move each of a reply's first tokens by a number that the reply so far decides
)
SHIFTED_TOKENS = 12


def successor(context):
    return hash(tuple(context)) % VOCABULARY


def shift_after(reply):
    return 1 + hash(tuple(reply)) % 40 if len(reply) < SHIFTED_TOKENS else 0


def true_reply(prompt, sampling):
    tokens = list(prompt)
    shifting = sampling.constraint and sampling.constraint.grammar == SHIFTING
    while len(tokens) < len(prompt) + sampling.max_tokens:
        shift = shift_after(tokens[len(prompt) :]) if shifting else 0
        tokens.append((successor(tokens) + shift) % VOCABULARY)
        if tokens[-1] in sampling.stop_token_ids:
            break
    return tokens[len(prompt) :]


def folded(state, tokens):
    for token in tokens:
        state = hash((state, token))
    return state


class Ring:
    """A windowed layer's state."""

    def __init__(self, drafts):
        self.entries = [None] * (WINDOW + 2 * drafts)

    def write(self, position, value):
        self.entries[position % len(self.entries)] = value

    def check(self, values):
        """That the token after `values`, which are those of all positions, finds its window."""
        for position in range(max(len(values) - WINDOW + 1, 0), len(values)):
            assert self.entries[position % len(self.entries)] == values[position], "a stale window"


class Slot:
    def __init__(self, drafts):
        self.window = Ring(drafts)
        self.draft_window = Ring(drafts)
        self.recurrent = 0  # of the first `applied` tokens
        self.applied = 0
        self.unconfirmed = []  # the last step's drafts
        self.finite = True

    def advance(self, context, tokens, drafts):
        """`drafts`: how many of the tokens, at their end, may yet be rejected."""
        confirmed = len(context) - self.applied
        assert 0 <= confirmed <= len(self.unconfirmed), "a recurrent state of another position"
        self.recurrent = folded(self.recurrent, self.unconfirmed[:confirmed])
        assert self.recurrent == folded(0, context), "a recurrent state of another prefix"
        self.window.check(context)
        for position, token in enumerate(tokens, len(context)):
            self.window.write(position, token)
        certain = len(tokens) - drafts
        self.recurrent = folded(self.recurrent, tokens[:certain])
        self.applied = len(context) + certain
        self.unconfirmed = tokens[certain:]


class Row:
    def __init__(self, admit):
        self.state_slot = admit.state_slot
        self.limit = admit.prompt_length + admit.sampling.max_tokens - 1
        self.pages, self.length, self.pending, self.mask = {}, None, None, None


class Blind:
    """Reads nothing and always samples 1, for tests that count the steps of very long prompts."""

    def __init__(self, replica):
        self.replica = replica

    def run(self, plan, masks):
        sequences = len(plan.decode) // 4 + sum(chunk.following == SAMPLE for chunk in plan.chunks)
        chunks = len(plan.chunks)
        return Result(
            self.replica, np.array([1, 0, 1] * sequences, np.int32).tobytes(), [], [[]] * chunks, [False] * chunks
        )


class Device:
    """One replica. A slot holds (token, hash of the tokens up to it); the draft layer's holds the following token."""

    def __init__(self, replica, page_size, drafts, chance, state_slots=0):
        self.replica, self.page_size, self.drafts, self.chance = replica, page_size, drafts, chance
        self.rows, self.cache, self.draft_cache = {}, {}, {}
        self.slots = [None] * state_slots
        self.host = {}  # by pool and block

    def copy(self, order):
        if order.route == "from_host":
            value = self.host[order.pool, order.source]
        elif order.pool == "pages":
            places = [(order.source, offset) for offset in range(self.page_size)]
            value = [(self.cache[place], self.draft_cache[place]) for place in places]
        else:
            value = Slot(self.drafts) if order.source == CLEAR else self.slots[order.source]
        if order.route == "to_host":
            self.host[order.pool, order.target] = value if order.pool == "pages" else copy.deepcopy(value)
        elif order.pool == "pages":
            for offset, entries in enumerate(value):
                self.cache[order.target, offset], self.draft_cache[order.target, offset] = entries
        else:
            self.slots[order.target] = copy.deepcopy(value)

    def run(self, plan, masks):
        for order in plan.copies:
            self.copy(order)
        assert len({admit.row for admit in plan.admits}) == len(plan.admits), "one row was given out twice"
        self.rows |= {admit.row: Row(admit) for admit in plan.admits}
        for row, index, page in np.frombuffer(plan.pages, np.int32).reshape(-1, 3).tolist():
            self.rows[row].pages[index] = page
        for row, mask in plan.masks + masks:
            self.rows[row].mask = mask
        self.written, self.advanced, samples = set(), set(), []
        for row in (self.rows[index] for index in np.frombuffer(plan.decode, np.int32).tolist()):
            context = self._compute(row, row.length, row.pending, self.drafts)
            samples.append(self._commit(row, row.length, row.pending, context))
        for chunk in plan.chunks:
            row, tokens = self.rows[chunk.row], np.frombuffer(chunk.tokens, np.int32).tolist()
            context = self._compute(row, chunk.start, tokens)
            for position, following in enumerate([*tokens[1:], chunk.following], chunk.start):
                self._write_draft(row, position, following)
            if chunk.following == SAMPLE:
                samples.append(self._commit(row, len(context) - 1, tokens[-1:], context))
        faulty = [bool(self.slots) and not self._state(self.rows[chunk.row]).finite for chunk in plan.chunks]
        return Result(self.replica, np.array(samples, np.int32).tobytes(), [], [[]] * len(faulty), faulty)

    def _state(self, row):
        assert self.slots[row.state_slot], "a state slot was never cleared"
        return self.slots[row.state_slot]

    def _write_draft(self, row, position, following):
        self.draft_cache[self._slot(row, position)] = following
        if self.slots:
            self._state(row).draft_window.write(position, following)

    def _slot(self, row, position):
        return row.pages[position // self.page_size], position % self.page_size

    def _compute(self, row, start, tokens, drafts=0):
        slots = [self._slot(row, position) for position in range(start)]
        context = [self.cache[slot][0] for slot in slots]
        assert not start or self.cache[slots[-1]][1] == hash(tuple(context)), "a page was computed for another prefix"
        if self.drafts and start and start < row.limit:
            assert [self.draft_cache[slot] for slot in slots] == [*context[1:], tokens[0]], "stale draft KV"
        if self.slots and start < row.limit:
            assert row.state_slot not in self.advanced, "two rows share a state slot"
            self.advanced.add(row.state_slot)
            real = tokens[: row.limit - start]
            self._state(row).advance(context, real, min(drafts, len(real) - 1))
            if self.drafts:
                self._state(row).draft_window.check([*context, tokens[0]][1:])
        for position, token in enumerate(tokens, start):
            context.append(token)
            if position < row.limit:
                slot = self._slot(row, position)
                assert slot not in self.written, "two rows write one slot"
                self.written.add(slot)
                self.cache[slot] = token, hash(tuple(context))
        return context

    def _commit(self, row, start, pending, context):
        kept = [(successor(context[: start + 1]) + sum(row.mask or b"")) % VOCABULARY]
        while len(kept) < len(pending) and kept[-1] == pending[len(kept)] and row.mask is None:
            kept.append(successor(context[: start + 1 + len(kept)]))
        row.length, future = min(start + len(kept), row.limit), context[: start + 1] + kept
        for _ in range(self.drafts):
            future.append(successor(future) if self.chance.random() < 0.7 else 1)
        row.pending = future[start + len(kept) :]
        for position in range(start, min(start + len(kept) + max(self.drafts - 1, 0), row.limit)):
            self._write_draft(row, position, future[position + 1])
        return [len(kept), 0, *kept, *[0] * (1 + self.drafts - len(kept))]
