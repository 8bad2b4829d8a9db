"""Worked examples before each prompt, drawn from the other rows of its table."""

import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from interp.data.messages import transcript
from interp.data.promptfile import Row
from interp.data.roles import names_meant
from interp.data.spacing import joined_text
from interp.errors import InputError, option
from interp.models.chat import Conversation, said
from interp.models.config import Config
from interp.models.text import Codec, TokenizerCodec


@dataclass(frozen=True, eq=False)
class Shots:
    pool: Sequence[Row]
    """The rows that have an answer."""
    count: int
    seed: int
    literal: bool
    separator: str
    config: Config
    """Of the model that the prompts must fit."""

    @classmethod
    def of(cls, rows: Sequence[Row], count: int, seed: int, codec: Codec, config: Config) -> "Shots":
        name = option("shots", count)
        if not isinstance(codec, TokenizerCodec) or not config.generates:
            raise InputError(f"{name} needs a model that has a tokenizer and writes text")
        if any(row.turns for row in rows):
            raise InputError(f"{name} is for prompts that are plain text; in a conversation, write the shots as turns")
        pool = [row for row in rows if row.answer]
        if not pool:
            raise InputError(f"{name} shows other rows with their answers, and these have none")
        has_lines = any("\n" in row.clean + row.answer for row in pool)
        return cls(pool, count, seed, codec.literal, "\n\n" if has_lines else "\n", config)

    def before(self, row: Row, held_out: Collection[str] = ()) -> Row:
        """The clean and the corrupt prompt get the same shots. In a conversation, each is two turns."""
        shots = self._drawn(row, held_out)
        if row.turns is not None:
            turns = _as_turns(shots, row.turns)
            twin = row.corrupt_turns and _as_turns(shots, row.corrupt_turns)
            corrupt = transcript(twin) if twin else None
            return replace(row, clean=transcript(turns), corrupt=corrupt, turns=turns, corrupt_turns=twin)
        opening = "".join(self._worked(shot) + self.separator for shot in shots)
        return replace(row, clean=opening + row.clean, corrupt=row.corrupt and opening + row.corrupt)

    def _worked(self, shot: Row) -> str:
        return shot.clean + shot.answer if self.literal else joined_text(shot.clean, shot.answer)

    def _drawn(self, row: Row, held_out: Collection[str]) -> list[Row]:
        """The seed and the prompt decide, so that copies of a row stay copies."""
        random = np.random.default_rng([self.seed, zlib.crc32(row.clean.encode(errors="replace"))])
        for tried in (min(4 * self.count + 16, len(self.pool)), len(self.pool)):  # a few are nearly always enough
            candidates = (self.pool[at] for at in random.choice(len(self.pool), tried, replace=False))
            usable = (shot for shot in candidates if shot.clean not in held_out and not _gives_away(shot, row))
            shots = list(islice(usable, self.count))
            if len(shots) == self.count:
                return shots
        among = "that are not held out and do" if held_out else "that do"
        raise InputError(
            f"{option('shots', self.count)} needs as many other rows {among} not give its answer away, and there are "
            f"{len(shots):,}; ask for fewer, or add rows"
        )


def _gives_away(shot: Row, row: Row) -> bool:
    """Whether it has the row's clean or corrupt prompt, or states the same fact in other words or in reverse."""
    fact = _fact(row)
    return shot.clean in (row.clean, row.corrupt) or (len(fact) > 1 and fact == _fact(shot))


def _fact(row: Row) -> set[str]:
    """The answer, with the subject or else the template's values."""
    cells = row.others or {}
    subjects = [str(cells[name]) for name in names_meant("subject", cells)]
    values = [row.clean[start:stop] for places in row.fields.values() for start, stop in places]
    return {text.strip().casefold() for text in (*(subjects or values), row.answer)}


def _as_turns(shots: Sequence[Row], turns: Conversation) -> Conversation:
    """After any system turn, and before the user's."""
    worked = [turn for shot in shots for turn in (said("user", shot.clean), said("assistant", shot.answer.strip(" ")))]
    return (*turns[:-1], *worked, turns[-1])
