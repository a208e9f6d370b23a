"""Ending a reply at the caller's stop strings."""

from mlaserve.server.text.markers import Markers
from mlaserve.server.text.parser import ReplyParser, Stretch


class StopFinder:
    """With a parser, stops count only in the content: not in the reasoning, in a call, or in their markup."""

    def __init__(self, stops: Markers, keeps_stop: bool, parser: ReplyParser | None) -> None:
        self._stops = stops
        self._keeps_stop = keeps_stop
        self._parser = parser
        self._held = ""  # the start of what may become a stop string
        self.found: str | None = None

    def feed(self, text: str, last: bool, may_stop: bool) -> str:
        """The text that is now certain to come before any stop."""
        certain = []
        for stretch in self._parser.classify(text, last) if self._parser else [Stretch(text, True)]:
            text = self._held + stretch.text
            self._held = ""
            certain.append(self._before_stop(text, may_stop) if stretch.is_content else text)
            if self.found:
                break
        return "".join(certain) + (self._held if last else "")

    def _before_stop(self, text: str, may_stop: bool) -> str:
        at, stop = self._stops.find(text)
        if stop and may_stop:
            self.found = stop
            return text[: at + len(stop)] if self._keeps_stop else text[:at]
        while stop:  # too early to count, and must not be found again
            skipped, stop = self._stops.find(text[at + 1 :])
            at += 1 + skipped
        self._held = text[at:]
        return text[:at]
