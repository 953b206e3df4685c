"""An answer that is being written, as lines that are appended before the browser sees them.

To save the whole chat ten times a second would wear the disk. After a crash, the lines complete the saved chat.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from nybble.app.ui.chat.records import AnswerStats, ChatTurn


class Piece(BaseModel):
    version: Literal[1] = 1
    turn: str  # its id
    answer: str
    reasoning: str
    figures: AnswerStats | None


def append_piece(path: Path, before: ChatTurn, now: ChatTurn) -> None:
    answer, reasoning = now.answer[len(before.answer) :], now.reasoning[len(before.reasoning) :]
    piece = Piece(turn=now.id, answer=answer, reasoning=reasoning, figures=now.figures)
    with open(path, "a", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(piece.model_dump_json() + "\n")


def replay_pieces(path: Path, turn: ChatTurn) -> None:
    with suppress(FileNotFoundError, ValueError):  # the last line may be torn
        for line in path.read_bytes().splitlines():
            if (piece := Piece.model_validate_json(line)).turn == turn.id:
                turn.answer += piece.answer
                turn.reasoning += piece.reasoning
                turn.figures = piece.figures
