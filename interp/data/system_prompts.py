"""The system prompt of each row, when one is given beside a table."""

import re
from collections.abc import Sequence
from dataclasses import replace

from interp.data.promptfile import Row
from interp.data.roles import column_key
from interp.data.templates import check_filled, filled
from interp.errors import InputError, option, shown
from interp.models.chat import Conversation, said

_COLUMNS = ("system", "system_prompt", "system_message")


def system_prompts(rows: Sequence[Row], system: str | None, literal: bool) -> tuple[list[str | None], list[str]]:
    """One for each row, with its fields filled from the row's columns; and any warnings."""
    if system is None:
        return [None] * len(rows), _unread_column(rows)
    if not isinstance(system, str):
        raise InputError(f"system must be the text of a system prompt, not {shown(system)}")
    texts: list[str | None] = [system] * len(rows)
    warnings = []
    if not literal:
        own = filled([system] * len(rows), [row.others or {} for row in rows], unnamed=False)
        is_column = re.fullmatch(r"\{\w+\}", system) and any(text != system for text in own)
        texts = [None if is_column and text == system else text for text in own]  # an empty cell is no system prompt
        warnings = check_filled("system", [text or "" for text in texts], [row.place for row in rows])
    if kept := [row for row in rows if _has_system(row.turns or ())]:
        warnings.append(
            f"{len(kept):,} of {len(rows):,} conversations have a system turn, which is kept in place of the system "
            f"prompt that you gave. The first is {kept[0].place}."
        )
    return texts, warnings


def as_conversation(row: Row, system: str | None) -> Row:
    """A prompt that is plain text becomes the user's turn."""

    def opened(turns: Conversation) -> Conversation:
        return turns if system is None or _has_system(turns) else (said("system", system), *turns)

    corrupt = row.corrupt_turns or (row.corrupt and (said("user", row.corrupt),))
    turns = row.turns or (said("user", row.clean),)
    return replace(row, turns=opened(turns), corrupt_turns=opened(corrupt) if corrupt else None)


def _has_system(turns: Conversation) -> bool:
    return any(turn["role"] == "system" for turn in turns)


def _unread_column(rows: Sequence[Row]) -> list[str]:
    """Some data sets keep the system prompt beside the turns. In others, such a column names the model that spoke."""
    for row in rows:
        for name, cell in (row.others or {}).items():
            if column_key(name) in _COLUMNS and isinstance(cell, str) and cell.strip() not in row.clean:
                remedy = option("system", f"{{{name}}}")
                return [f"The column {name!r} is not in the prompts. If it holds their system prompts, give {remedy}."]
    return []
