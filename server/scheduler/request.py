"""A request, as the scheduler knows it."""

import hashlib
import os
import time
from array import array
from typing import TYPE_CHECKING

from msgspec.structs import replace

from mlaserve.server.ipc.messages import Submit, TokenLogprob

if TYPE_CHECKING:
    from mlaserve.server.scheduler.guides import Guide


class Request:
    """It has no phases, only known tokens and how many of them are computed."""

    def __init__(
        self,
        submit: Submit,
        seed: int,
        page_size: int,
        lookahead: int,
        sibling: "Request | None",
        private: bool = False,
    ) -> None:
        """`sibling` has the same prompt and salt, which `submit` then lacks. A `private` one shares no page."""
        constraint = submit.sampling.constraint
        self.id = submit.id
        self.seed = seed
        self.sampling = replace(submit.sampling, constraint=None) if constraint else submit.sampling  # for the workers
        self.grammar = constraint.grammar if constraint else None
        self.priority = submit.priority
        self.fanout = submit.fanout
        self.replica = submit.replica
        self.handoff = submit.handoff
        self.salted = bool(submit.cache_salt) or private
        self.rank = (submit.priority, 0)  # its place in line: the priority, then the order of arrival
        # The prompt, then every confirmed sample.
        self.tokens: array[int] = sibling.tokens[: sibling.prompt_length] if sibling else array("i", submit.prompt)
        self.prompt_length: int = len(self.tokens)
        self.prompt_pages = (self.prompt_length - 1) // page_size  # those that a hit can cover
        self.final_length = self.prompt_length + submit.sampling.max_tokens
        self.stop_ids = frozenset(submit.sampling.stop_token_ids)
        self.guide: Guide | None = None

        # While it runs:
        self.row = -1
        self.planned = 0  # known tokens that are cached or in a plan; while it waits, an estimate
        self.mask_seconds = 0.0  # what its guide's last mask took

        # The cache manager's, while it runs:
        self.pages: list[int] = []
        self.state_slot = 0
        self.published = 0  # leading pages that the prefix cache has been offered

        # For its first output:
        self.arrived = time.monotonic()
        self.queued_seconds: float | None = None  # None: it has never run
        self.cached_tokens = 0
        self.external_tokens = 0
        self.prefetched_pages = 0  # from host memory, while it waited
        self.prompt_logprobs: list[TokenLogprob] = []  # not yet sent
        self.scored = 0  # prompt logprobs so far, sent or not

        self._page_size = page_size
        self._lookahead = lookahead
        # What precedes the first page. Its own hash function keeps a salt from imitating a page's key.
        self.salt_digest = hashlib.sha256(submit.cache_salt.encode()).digest()[:16] if submit.cache_salt else bytes(16)
        self._root = os.urandom(16) if private else self.salt_digest
        self._keys: list[bytes] = sibling.page_keys()[: self.prompt_pages] if sibling and not private else []

    @property
    def started(self) -> bool:
        return len(self.tokens) > self.prompt_length

    @property
    def remaining(self) -> int:
        """Known tokens still to plan. Meaningless once it decodes."""
        return len(self.tokens) - self.planned

    @property
    def scores_prompt(self) -> bool:
        return self.sampling.prompt_logprobs is not None and not self.started

    def page_keys(self) -> list[bytes]:
        """A digest of everything that each full page's contents depend on.

        The last known token is never covered: it has to be computed, for its logits. A drafter's
        state depends on `lookahead` following tokens too.
        """
        size = self._page_size
        keys = self._keys
        done = len(keys) * size
        if done + size < len(self.tokens):
            data = self.tokens[done:].tobytes()
            key = keys[-1] if keys else self._root
            page_bytes = size * self.tokens.itemsize
            covered = page_bytes + self._lookahead * self.tokens.itemsize
            for start in range(0, len(data) - page_bytes, page_bytes):
                key = hashlib.blake2b(key + data[start : start + covered], digest_size=16).digest()
                keys.append(key)
        return keys
