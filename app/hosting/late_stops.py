"""Stop strings that wait for the answer. One that matched within the reasoning would leave the client no content."""

from typing import NamedTuple

from nybble.engine.text_stream import TextStream, partial_match


class Lead(NamedTuple):
    """What a model may write before its answer."""

    openings: tuple[str, ...]  # it starts with one of these. There are none if the prompt has opened it
    ends: tuple[str, ...]  # it is over once each of these has come in turn, and the white space after the last


class LateStops(TextStream):
    def __init__(self, stream: TextStream, lead: Lead) -> None:
        """Goes on from where `stream` is."""
        vars(self).update(vars(stream))
        self._openings, self._ends = lead
        self._is_past = False

    def _screen(self, gained: str, may_stop: bool) -> str | None:
        if not self._is_past:
            text, self._held = self._held + gained, ""
            gained = self._pass_lead(text)
        if self._is_past:
            return super()._screen(gained, may_stop)
        self._held = gained
        return None

    def _pass_lead(self, text: str) -> str:
        """Returns the rest: the answer's start, or what may yet become a marker."""
        if self._openings:
            if not (start := text.lstrip()).startswith(self._openings):
                self._is_past = not any(each.startswith(start) for each in self._openings)
                return text
            self._openings = ()
        while self._ends and self._ends[0] in text:
            before, end, text = text.partition(self._ends[0])
            self._ready, self._ends = self._ready + before + end, self._ends[1:]
        length = partial_match(text, self._ends[0]) if self._ends else len(text) - len(text.lstrip())
        self._ready += text[:length]
        self._is_past = not self._ends and length < len(text)
        return text[length:]
