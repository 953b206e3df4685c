"""Finds words in a chat, whatever their case and accents."""

import re
import unicodedata

from nybble.app.ui.chat.records import SavedChat

ACCENT = re.compile("[\u0300-\u036f]")
MAX_WORDS = 16
LEAD_WORDS, EXCERPT_LENGTH = 3, 120


def excerpt_with(query: str, chat: SavedChat) -> str | None:
    """The text around the query's first word. None unless the chat has them all."""
    words = _folded(query).split()[:MAX_WORDS] or [""]
    texts = [chat.system]
    for exchange in chat.exchanges:
        texts += [exchange.message, exchange.answer, *(f"{file.name}: {file.text}" for file in exchange.files)]
    whole = " ".join(texts)
    folded = _folded(whole)
    if not all(word in folded for word in words):
        return None
    # Folding changes lengths, but not the number of words.
    before = folded[: folded.index(words[0])]
    start = max(len(f"{before}.".split()) - 1 - LEAD_WORDS, 0)
    return ("… " if start else "") + " ".join(whole.split()[start : start + EXCERPT_LENGTH])[:EXCERPT_LENGTH]


def _folded(text: str) -> str:
    return ACCENT.sub("", unicodedata.normalize("NFD", text.casefold()))
