"""A request, as the scheduler knows it."""

import hashlib
import time
from array import array
from typing import TYPE_CHECKING

from mlaserve.server.messages import Logprob, Submit

if TYPE_CHECKING:
    from mlaserve.server.scheduler.guides import Guide


class Request:
    """It has no phases, only known tokens and how many of them are computed."""

    def __init__(self, submit: Submit, seed: int, page_size: int, lookahead: int) -> None:
        self.id, self.sampling, self.seed = submit.id, submit.sampling, seed
        self.tokens = array("i", submit.prompt)  # the prompt, then every confirmed sample
        self.prompt_length = len(submit.prompt)
        self.final_length = self.prompt_length + submit.sampling.max_tokens
        self.stop_ids = frozenset(submit.sampling.stop_token_ids)
        self.guide: Guide | None = None

        # While it runs:
        self.row = -1
        self.pages: list[int] = []
        self.planned = 0  # known tokens that are cached or in a plan
        self.published = 0  # leading pages that the prefix cache has been offered

        # For its first output:
        self.arrived = time.monotonic()
        self.queued_seconds = 0.0
        self.cached_tokens = 0
        self.prompt_logprobs: list[Logprob] = []

        self._page_size, self._lookahead = page_size, lookahead
        self._keys: list[bytes] = []

    @property
    def started(self) -> bool:
        return len(self.tokens) > self.prompt_length

    @property
    def scores_prompt(self) -> bool:
        return self.sampling.prompt_logprobs is not None and not self.started

    def page_keys(self) -> list[bytes]:
        """A digest of everything that each full page's contents depend on.

        The last known token is never covered: it has to be computed, for its logits. The draft layer's
        entries depend on the following token too, which is what `lookahead` is for.
        """
        size, keys = self._page_size, self._keys
        for start in range(len(keys) * size, len(self.tokens) - size, size):
            content = self.tokens[start : start + size + self._lookahead].tobytes()
            keys.append(hashlib.blake2b((keys[-1] if keys else b"") + content, digest_size=16).digest())
        return keys
