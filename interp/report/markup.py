"""The templates, and tables as they need them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from interp.report.words import number, visible

TEMPLATES = Environment(
    loader=PackageLoader("interp.report", "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_LONG_TEXT = 32
"""A column with more letters than this in a cell is prose: it wraps, and on a narrow screen has lines of its own."""


@dataclass(frozen=True)
class Token:
    text: str
    value: str = ""
    colour: str = ""


@dataclass(frozen=True)
class Marked:
    """For a table's cell: a text in parts, some of which are highlighted."""

    parts: Sequence[tuple[str, bool]]
    style: Literal["removed", "added"]

    def __str__(self) -> str:
        return "".join(text for text, _ in self.parts)


@dataclass(frozen=True)
class Cell:
    text: str = ""
    value: float | None = None
    """What a numeric column sorts by."""
    tokens: tuple[Token, ...] = ()
    marked: Marked | None = None

    @property
    def is_long(self) -> bool:
        letters = len(self.text) + sum(len(token.text) + 1 for token in self.tokens)
        return self.marked is not None or letters > _LONG_TEXT


def cell(value: Any, strongest: float = 1.0) -> Cell:
    """A token whose number is the `strongest` has the deepest shade."""
    if isinstance(value, Marked):
        return Cell(marked=value)
    if isinstance(value, list | tuple):
        return Cell(tokens=_tokens(value, strongest))
    if value is None or pd.isna(value):
        return Cell()
    if isinstance(value, bool) or not isinstance(value, Real):
        return Cell(str(value))
    return Cell(f"{int(value):,}" if isinstance(value, Integral) else number(float(value)), float(value))


def _tokens(given: Sequence[Any], largest: float) -> tuple[Token, ...]:
    if not any(isinstance(token, tuple) for token in given):
        return tuple(Token(visible(str(token))) for token in given)
    return tuple(Token(visible(text), number(value), _shade(value, largest)) for text, value in given)


def _shade(value: float, largest: float) -> str:
    """Orange above zero and blue below, as `#rrggbbaa`."""
    colour = "#e69f00" if value > 0 else "#56b4e9"
    opacity = round(190 * abs(value) / largest)
    return f"{colour}{opacity:02x}"


def table_context(frame: pd.DataFrame, limit: int) -> dict[str, Any]:
    numeric = set(frame.select_dtypes("number").columns)
    values = list(frame.head(limit).itertuples(index=False))
    strongest = _strongest(values)
    rows = [[cell(value, strongest[str(row[0])] or 1) for value in row] for row in values]
    return {
        "columns": [(str(name), name in numeric) for name in frame.columns],
        "rows": rows,
        "long": {column for row in rows for column, each in enumerate(row) if each.is_long},
        "total": len(frame),
    }


def _strongest(rows: Sequence[Sequence[Any]]) -> dict[str, float]:
    """Of the shaded tokens. Rows that begin with one name, such as a neuron's, share a scale."""
    found: dict[str, float] = defaultdict(float)
    for row in rows:
        tokens = [token for value in row if isinstance(value, list | tuple) for token in value]
        sizes = [abs(token[1]) for token in tokens if isinstance(token, tuple)]
        found[str(row[0])] = max([found[str(row[0])], *sizes])
    return found


def settings_rows(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    def text(value: Any) -> str:
        if isinstance(value, Mapping):
            return ", ".join(f"{key}: {text(item)}" for key, item in value.items())
        if isinstance(value, list | tuple):
            return ", ".join(map(text, value))
        return number(value, 6) if isinstance(value, float) else str(value)

    return [(key, text(value)) for key, value in summary.items() if value is not None]
