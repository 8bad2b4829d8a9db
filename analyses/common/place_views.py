"""Figures of results that have a row for each component and position, each beside its controls."""

from collections.abc import Mapping

import pandas as pd

from interp.models.sites import is_head, parse_name
from interp.report import figures
from interp.report.maps import component_maps, position_maps
from interp.report.views import View
from interp.report.words import percent, with_interval

_POSITIONS_DRAWN = 4


def place_name(row: pd.Series) -> str:
    return f"{row.component} ({position_name(row.position)})" if "position" in row else str(row.component)


def position_name(position: object) -> str:
    return "last token" if position in (-1, "last") else f"position {position}"


def share_with_interval(row: pd.Series) -> str:
    return with_interval(row.effect, row.low, row.high, percent)


def would_settle(needed: int | None, examples: str = "examples") -> str:
    """The end of a sentence about what is unclear, with `needed` from `verdicts.examples_needed`."""
    return "" if needed is None else f"; about {needed:,} {examples} would settle it"


def by_place(
    title: str, table: pd.DataFrame, y_title: str, own: str, controls: Mapping[str, str], caption: str
) -> list[View]:
    """The `effect`, called `own`, with its interval, and the columns that `controls` names.

    Many positions are one heat map, and many heads another; their controls are then in the table alone.
    """
    parts = {title: table}
    if "position" in table:
        parts = {f"{title}: {position_name(place)}": rows for place, rows in table.groupby("position", sort=False)}
    if len(parts) > _POSITIONS_DRAWN:
        return list(position_maps(title, table, y_title))
    views: list[View] = []
    for named, rows in parts.items():
        if len(rows) > 16 and all(map(is_head, rows.component)):
            views += component_maps(named, rows, y_title, signed=bool((rows.effect < 0).any()))
            continue
        series = [rows[["component", "effect", "low", "high"]].assign(series=own)]
        series += [rows[["component"]].assign(effect=rows[name], series=text) for name, text in controls.items()]
        long = pd.concat(series).rename(columns={"effect": y_title})
        draw = figures.lines if len(rows) > 1 and all(map(_in_stream, rows.component)) else figures.bars
        views.append(draw(named, long, x="component", y=y_title, by="series", caption=caption))
    return views


def _in_stream(name: str) -> bool:
    part = parse_name(name)
    return part is not None and part.site.kind.startswith("resid")
