"""Keeping a caller's text from being read as the markers that steer the model."""

import re
import secrets
from typing import Any

from mlaserve.server.text.markers import Markers
from mlaserve.server.text.tokenizer import Tokenizer, any_of


class Escaper:
    """It puts `mark` inside each marker. The tokenizer then finds no marker there, and drops the mark."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.mark = "z" + secrets.token_hex(12)  # letters survive `tojson`, and no client can guess them
        self.cut = 2 * self.mark  # no token spans it
        self._controls = any_of(tokenizer.controls)
        self._control_starts = Markers(tokenizer.controls)

    def text(self, text: str, allowed: tuple[str, ...] = ()) -> str:
        """Escapes every marker that is not `allowed`, and any start of one that the next text might complete."""

        def broken(marker: re.Match[str]) -> str:
            return marker[0] if marker[0] in allowed else self._marked(marker[0], 0)

        text = self._controls.sub(broken, text)
        trimmed = text.rstrip()  # as a template may
        at = self._control_starts.unfinished(trimmed)
        return text if at == len(trimmed) else self._marked(text, at)

    def value(self, value: Any) -> Any:
        """The same for all texts in a JSON value."""
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if isinstance(value, dict):
            return {self.value(key): self.value(item) for key, item in value.items()}
        return self.text(value) if isinstance(value, str) else value

    def _marked(self, text: str, at: int) -> str:
        return text[: at + 1] + self.mark + text[at + 1 :]
