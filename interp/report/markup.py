"""The templates, and tables as they need them."""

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


def cell(value: Any) -> Cell:
    if isinstance(value, Marked):
        return Cell(marked=value)
    if isinstance(value, list | tuple):
        return Cell(tokens=_tokens(value))
    if value is None or pd.isna(value):
        return Cell()
    if isinstance(value, bool) or not isinstance(value, Real):
        return Cell(str(value))
    return Cell(f"{int(value):,}" if isinstance(value, Integral) else number(float(value)), float(value))


def _tokens(given: Sequence[Any]) -> tuple[Token, ...]:
    if not any(isinstance(token, tuple) for token in given):
        return tuple(Token(visible(str(token))) for token in given)
    largest = max(abs(value) for _, value in given) or 1
    return tuple(Token(visible(text), number(value), _shade(value, largest)) for text, value in given)


def _shade(value: float, largest: float) -> str:
    """Orange above zero and blue below, as `#rrggbbaa`."""
    colour = "#e69f00" if value > 0 else "#56b4e9"
    opacity = round(190 * abs(value) / largest)
    return f"{colour}{opacity:02x}"


def table_context(frame: pd.DataFrame, limit: int) -> dict[str, Any]:
    numeric = set(frame.select_dtypes("number").columns)
    return {
        "columns": [(str(name), name in numeric) for name in frame.columns],
        "rows": [[cell(value) for value in row] for row in frame.head(limit).itertuples(index=False)],
        "total": len(frame),
    }


def settings_rows(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    def text(value: Any) -> str:
        if isinstance(value, Mapping):
            return ", ".join(f"{key}: {text(item)}" for key, item in value.items())
        if isinstance(value, list | tuple):
            return ", ".join(map(text, value))
        return number(value, 6) if isinstance(value, float) else str(value)

    return [(key, text(value)) for key, value in summary.items() if value is not None]
