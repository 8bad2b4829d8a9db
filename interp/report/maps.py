"""Heat maps of a table of components: layer by head or expert, or component by position."""

from collections.abc import Mapping, Sequence
from operator import attrgetter

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from interp.models.sites import is_feature, is_neuron, parse_name
from interp.report import figures
from interp.report.views import Figure
from interp.report.words import visible
from interp.results.rows import by_size, estimated_rows

STACK_NAMES = {"enc": "encoder", "dec": "decoder self-attention", "cross": "cross-attention"}
_NUMBERS = {"head": attrgetter("head"), "expert": attrgetter("site.expert")}
_NEURONS_DRAWN = 24
COMPONENTS_DRAWN = 40


def component_maps(
    title: str, table: pd.DataFrame, value_title: str, *, value: str = "effect", signed: bool = True
) -> list[Figure]:
    """A map for each stack's heads and one for experts, and bars for the other components."""
    views: list[Figure] = []
    others = table
    for unit in _NUMBERS:
        cells, others = _split_cells(others, value, unit)
        for stack, rows in cells.groupby("stack", sort=False):
            grid = rows.pivot(index="layer", columns="number", values="value")
            names = rows.pivot(index="layer", columns="number", values="name")
            estimated = rows.pivot(index="layer", columns="number", values="estimated")
            subtitle = "experts" if unit == "expert" and views else STACK_NAMES.get(str(stack))
            heat_map = figures.heatmap(
                f"{title}: {subtitle}" if subtitle else title,
                grid,
                x=list(grid.columns),
                y=list(grid.index),
                x_title=unit,
                y_title="layer",
                value_title=value_title,
                limit=float(cells.value.abs().max()),
                signed=signed,
                names=names.fillna("").to_numpy().tolist(),
                estimated=estimated.eq(True),
            )
            views.append(heat_map)
    if len(others):
        bars_title = f"{title}: other components" if views else title
        views.append(_component_bars(bars_title, others, value, value_title))
    return views


def _split_cells(table: pd.DataFrame, value: str, unit: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The heads or the experts, with their places in a map, and the table's other rows."""
    number = _NUMBERS[unit]
    parts = [parse_name(name) for name in table.component]
    in_map = np.array([part is not None and number(part) is not None for part in parts], dtype=bool)
    places = [(part.site.stack, part.site.layer, number(part)) for part in parts if part and number(part) is not None]
    cells = pd.DataFrame(places, columns=["stack", "layer", "number"])
    if cells.duplicated().any():  # several sites of one head cannot share a cell
        return cells[:0], table
    cells["value"] = table[value].to_numpy()[in_map]
    cells["name"] = table.component.to_numpy()[in_map]
    cells["estimated"] = estimated_rows(table).to_numpy()[in_map]
    return cells, table[~in_map]


def _component_bars(title: str, rows: pd.DataFrame, value: str, value_title: str) -> Figure:
    if value != "effect":  # the intervals are the effect's
        rows = rows[["component", value]]
    caption = ""
    if len(rows) > _NEURONS_DRAWN and all(is_neuron(name) or is_feature(name) for name in rows.component):
        caption = f"The {_NEURONS_DRAWN} largest of {len(rows):,} effects."
        rows = by_size(rows, value).head(_NEURONS_DRAWN)
    labels = rows.component.mask(estimated_rows(rows), rows.component + " (estimate)")
    rows = rows.assign(component=labels)
    return figures.bars(title, rows, x="component", y=value, y_title=value_title, caption=caption)


def position_maps(
    title: str, table: pd.DataFrame, value_title: str, axes: Mapping[bool, pd.DataFrame] | None = None
) -> list[Figure]:
    """Components by position. For the source (True) and the output, `axes` has each position's `token` in one `row`."""
    on_source = np.array([_is_on_source(name) for name in table.component], dtype=bool)
    sides = list(dict.fromkeys(on_source.tolist()))
    limit = float(table.effect.abs().max())
    views = []
    for side in sides:
        own_title = title
        if len(sides) > 1:
            own_title = f"{title}: {'source' if side else 'output'} positions"
        axis = axes[side] if axes else None
        views.append(_position_map(own_title, table[on_source == side], value_title, limit, axis))
    return views


def _is_on_source(name: str) -> bool:
    part = parse_name(name)
    return part is not None and bool(part.site.on_source)


def _position_map(title: str, rows: pd.DataFrame, value_title: str, limit: float, axis: pd.DataFrame | None) -> Figure:
    rows = rows.assign(estimated=estimated_rows(rows))
    grid = rows.pivot(index="component", columns="position", values="effect")
    grid = grid.loc[rows.component.unique(), rows.position.unique()]
    caption = ""
    if len(grid) > COMPONENTS_DRAWN:
        caption = f"The {COMPONENTS_DRAWN} of {len(grid)} components with the largest effects."
        ranks = grid.abs().max(axis=1).rank(ascending=False, method="first")
        grid = grid[ranks <= COMPONENTS_DRAWN]
    estimated = rows.pivot(index="component", columns="position", values="estimated")
    labels = list(map(str, grid.columns))
    x_title = "position"
    if axis is not None:
        tokens = axis.token.to_dict()
        labels = [f"{visible(tokens[position])} ({position})" for position in grid.columns]
        x_title = f"position, with the token of example {axis.row.iloc[0]}"
    return figures.heatmap(
        title,
        grid,
        x=labels,
        y=list(grid.index),
        x_title=x_title,
        y_title="component",
        value_title=value_title,
        limit=limit,
        caption=caption,
        names=[[f"{name} at {position}" for position in grid.columns] for name in grid.index],
        estimated=estimated.loc[grid.index, grid.columns].eq(True),
    )


def alignment_figure(title: str, pattern: ArrayLike, source: Sequence[str], output: Sequence[str]) -> Figure:
    return figures.heatmap(
        title,
        pattern,
        x=figures.token_labels(source),
        y=figures.token_labels(output),
        x_title="source",
        y_title="written",
        value_title="attention",
        limit=1,
        signed=False,
    )
