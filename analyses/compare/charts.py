"""Figures of several tables of effects, all on one scale and with the same rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from interp.models.sites import is_head
from interp.report import figures
from interp.report.maps import COMPONENTS_DRAWN, component_maps, position_maps
from interp.report.views import Figure, HeatMap
from interp.results.effects import KEYS
from interp.results.rows import estimated_rows, measured_first

_BARS_DRAWN = 24


@dataclass(frozen=True, eq=False)
class Series:
    """A result's effects, or the difference of two."""

    name: str
    table: pd.DataFrame
    label: str
    position_labels: dict[str, str] = field(default_factory=dict)


def on_one_scale(every: Sequence[Series]) -> list[Figure]:
    """A map of each one's heads or positions, and one chart of all their other components."""
    by_position = [series for series in every if "position" in series.table]
    by_component = [series for series in every if "position" not in series.table]
    maps = [*_position_maps(by_position), *(view for series in by_component for view in _head_maps(series))]
    limit = max((view.largest for view in maps), default=0) or 1.0
    return [*(replace(view, limit=limit) for view in maps), *_bars(by_component)]


def curves(every: Sequence[Series], axis: str) -> Figure:
    label = every[0].label
    table = pd.concat([series.table.assign(series=series.name) for series in every]).rename(columns={"effect": label})
    return figures.lines("Side by side", table, x=axis, y=label, by="series", caption="Bands are 95% intervals.")


def _head_maps(series: Series) -> list[HeatMap]:
    views = component_maps(series.name, _distinct_rows(series.table), series.label)
    return [view for view in views if isinstance(view, HeatMap)]


def _position_maps(every: Sequence[Series]) -> list[HeatMap]:
    drawn, caption = _leading([series.table for series in every], COMPONENTS_DRAWN)
    maps = []
    for series in every:
        rows = _distinct_rows(series.table[series.table.component.isin(drawn)])
        for view in position_maps(series.name, rows, series.label):
            assert isinstance(view, HeatMap)
            labels = [series.position_labels.get(position, position) for position in view.x]
            maps.append(replace(view, x=labels, caption=f"{view.caption} {caption}".strip()))
    return maps


def _bars(every: Sequence[Series]) -> list[Figure]:
    """Of the components that no map holds."""
    tables = []
    for series in every:
        rows = _distinct_rows(series.table)
        if _head_maps(series):
            rows = rows[~rows.component.map(is_head)]
        names = pd.Series(series.name, rows.index).mask(estimated_rows(rows), f"{series.name} (estimate)")
        tables.append(rows.assign(series=names))
    drawn, caption = _leading(tables, _BARS_DRAWN)
    if not drawn:
        return []
    table = pd.concat(tables)
    has_maps = len(table) < sum(len(series.table) for series in every)
    title = "Other components" if has_maps else "Side by side"
    labels = {series.label.removeprefix("difference in ") for series in every}
    y_title = labels.pop() if len(labels) == 1 else "effect"
    rows = table[table.component.isin(drawn)]
    return [figures.bars(title, rows, x="component", y="effect", by="series", y_title=y_title, caption=caption)]


def _leading(tables: Sequence[pd.DataFrame], most: int) -> tuple[list[str], str]:
    """The components with the largest effects in any of the tables, and a caption if that leaves some out."""
    if not tables:
        return [], ""
    names = pd.concat(tables).sort_values("effect", key=abs, ascending=False).component.unique()
    caption = f"The {most} of {len(names):,} components with the largest effects." if len(names) > most else ""
    return list(names[:most]), caption


def _distinct_rows(table: pd.DataFrame) -> pd.DataFrame:
    keys = [key for key in KEYS if key in table]
    return measured_first(table).drop_duplicates(keys).sort_index()
