"""The figures and tables of an explanation's heads and neurons."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from analyses.explain.heads import at_strongest_position, strongest_heads
from analyses.explain.question import Question
from analyses.explain.units import POSITIONS_DRAWN, Units, component
from interp.report import figures
from interp.report.maps import component_maps
from interp.report.shaded import shaded_text
from interp.report.views import Table, View
from interp.report.words import counted, listed, number, quoted, visible
from interp.results.rows import by_size

_FIRST_COLUMNS = ["component", "effect", "position", "token"]
"""What a narrow screen shows of a table."""


def of_heads(question: Question, heads: Units, label: str) -> list[View]:
    table = heads.table
    each = at_strongest_position(table).drop(columns="position")
    top = strongest_heads(table)
    views = [
        *component_maps("Each head, at its strongest position", each, label),
        *_by_position("The strongest heads, by position", question, top.assign(row=top.component), label, "head", ""),
    ]
    for on_source, rows in _sides(_rows_along(heads), lambda name: component(name).site.keys_on_source):
        views.append(_where_heads_looked(question, heads, rows, on_source, label))
    aside = ", position 0 aside" if question.first_position else ""
    about = (
        f"All {heads.estimated:,} pairs of a head and a position were estimated, and these were measured. An "
        "estimate can be far off, so one that was not measured may yet matter. "
        f"A head looks at the token that has most of its attention{aside}; the key position is that token's."
    )
    if "direct" in table:
        about += (
            " Direct is what it writes to the logit of the answer's first token, less the wrong answer's or else the "
            "mean logit. That can far exceed its effect, since later heads may step in for it."
        )
    return [*views, Table("Measured heads", _measured(table, ["token", "looks_at"]), about)]


def of_neurons(question: Question, neurons: Units, label: str) -> list[View]:
    caption = "A cell is the layer's strongest neuron at that position."
    cells = _strongest_of_layers(neurons.table)
    views = _by_position("Neurons by layer and position", question, cells, label, "layer", caption)
    for on_source, rows in _sides(_rows_along(neurons), lambda name: component(name).site.on_source):
        views.append(_where_neurons_are_active(question, neurons, rows, on_source, label))
    measured = _measured(neurons.table, ["token"])
    about = f"{neurons.estimated:,} pairs of a neuron and a position were estimated, and these were measured."
    if neurons.positions_left_out:
        left_out = counted(neurons.positions_left_out, "position")
        about += f" To bound memory, the {left_out} that the answer needs least were left out."
    written = _written(neurons)
    if written:
        measured["promotes"] = [_ends(row, written)[0] for _, row in measured.iterrows()]
        about += (
            " A neuron promotes the tokens whose logits it raises most by the direct path, at its activation here. One "
            "in an early layer, or at an earlier position, acts through later layers, so its tokens may mean little."
        )
    return [*views, Table("Measured neurons", measured, about)]


def _rows_along(units: Units) -> pd.DataFrame:
    """Those that have a row of shaded text. The one that the finding names comes first, and is shown at first."""
    rows = units.table.loc[list(units.along)]
    named = rows[rows.exact].effect.idxmax()
    return rows.loc[[named, *rows.index.drop(named)]]


def _where_heads_looked(question: Question, heads: Units, rows: pd.DataFrame, on_source: bool, label: str) -> View:
    tokens = question.labels(on_source)
    values = np.array([heads.along[index] for index in rows.index])
    if question.is_causal and not on_source:
        values[np.arange(len(tokens)) > rows.position.to_numpy()[:, None]] = np.nan
    is_own_side = [component(name).site.on_source == on_source for name in rows.component]
    return shaded_text(
        "Where a head looked" + _side_name(question, on_source),
        question.spaced(tokens),
        values,
        value_title="attention",
        caption="From the outlined position, with nothing edited. Select a head here, in a map or in the table.",
        labels=_labels(rows),
        limits=1,
        signed=False,
        notes=[_effect(row, label) for _, row in rows.iterrows()],
        names=rows.component.tolist(),
        marks=rows.position.where(is_own_side, -1).tolist(),
    )


def _where_neurons_are_active(
    question: Question, neurons: Units, rows: pd.DataFrame, on_source: bool, label: str
) -> View:
    values = np.array([neurons.along[index] for index in rows.index])
    values[:, : question.first_position] = np.nan
    written = _written(neurons)
    return shaded_text(
        "Where a neuron is active" + _side_name(question, on_source),
        question.spaced(question.labels(on_source)),
        values,
        value_title="activation",
        caption="It was zeroed at the outlined position. Select a measured neuron in the map or the table.",
        labels=_labels(rows),
        notes=[f"{_effect(row, label)} {_promotes(row, written)}" for _, row in rows.iterrows()],
        names=rows.component.tolist(),
        marks=rows.position.tolist(),
    )


def _strongest_of_layers(table: pd.DataFrame) -> pd.DataFrame:
    """One neuron for each layer, which is the map's `row`, and position."""
    layers = [component(name).site for name in table.component]
    names = [f"{site.stack}.L{site.layer}".lstrip(".") for site in layers]
    cells = table.assign(row=names, depth=[site.layer for site in layers])
    return by_size(cells).drop_duplicates(["row", "position"]).sort_values("depth", kind="stable")


def _sides(rows: pd.DataFrame, is_on_source: Callable[[str], bool]) -> list[tuple[bool, pd.DataFrame]]:
    """An encoder's rows, and then a decoder's."""
    on_source = rows.component.map(is_on_source).astype(bool)
    return [(side, rows[on_source == side]) for side in (True, False) if (on_source == side).any()]


def _side_name(question: Question, on_source: bool) -> str:
    if question.batch.source is None:
        return ""
    return ": in the source" if on_source else ": in the output"


def _by_position(title: str, question: Question, cells: pd.DataFrame, label: str, noun: str, about: str) -> list[View]:
    """`cells` has one effect for each `row` of the map and position."""
    views: list[View] = []
    for on_source, rows in _sides(cells, lambda name: component(name).site.on_source):
        tokens = question.labels(on_source)
        positions = sorted(by_size(rows).position.unique()[:POSITIONS_DRAWN])
        caption = about
        if len(positions) == POSITIONS_DRAWN < len(question.positions(on_source)):
            caption += f" These are the {len(positions)} positions with the largest effects."
        grid = rows.set_index(["row", "position"])[["effect", "exact", "component"]].unstack()
        grid = grid.loc[rows.row.unique()]
        names = grid.component[positions].fillna("").to_numpy().tolist()
        heat_map = figures.heatmap(
            title + _side_name(question, on_source),
            grid.effect[positions],
            x=[f"{position} {visible(tokens[position])}" for position in positions],
            y=list(grid.index),
            x_title="position and token",
            y_title=noun,
            value_title=label,
            limit=float(cells.effect.abs().max()),
            caption=caption.strip(),
            names=[[f"{name} at {position}" for name, position in zip(row, positions, strict=True)] for row in names],
            estimated=grid.exact[positions].ne(True),
        )
        views.append(heat_map)
    return views


def _labels(rows: pd.DataFrame) -> list[str]:
    return [f"{row.component} at {row.position}, {quoted(row.token)}" for row in rows.itertuples()]


def _effect(row: pd.Series, label: str) -> str:
    how = "measured" if row.exact else "an estimate, not measured"
    return f"For {row.component} at position {row.position}, the {label} is {number(row.effect, 3)} ({how})."


def _measured(table: pd.DataFrame, token_columns: list[str]) -> pd.DataFrame:
    rows = table[table.exact].drop(columns="exact")
    rows = rows[[*_FIRST_COLUMNS, *rows.columns.drop(_FIRST_COLUMNS)]]
    as_tokens = {name: [[text] if isinstance(text, str) else [] for text in rows[name]] for name in token_columns}
    return rows.assign(**as_tokens)


def _written(neurons: Units) -> dict[str, pd.DataFrame]:
    if neurons.promoted is None:
        return {}
    return {str(name): rows for name, rows in neurons.promoted.groupby("component")}


def _ends(row: pd.Series, written: dict[str, pd.DataFrame]) -> tuple[list[str], list[str]]:
    """The tokens that a neuron raises most, and those that it lowers most. A negative activation swaps them."""
    if row.component not in written:
        return [], []
    tokens = written[row.component].token.tolist()
    raised, lowered = tokens[: len(tokens) // 2], tokens[len(tokens) // 2 :]
    return (raised, lowered) if row.activation >= 0 else (lowered, raised)


def _promotes(row: pd.Series, written: dict[str, pd.DataFrame]) -> str:
    raised, lowered = ([quoted(visible(token)) for token in tokens] for tokens in _ends(row, written))
    active = f"Its activation there is {number(row.activation, 3)}"
    return f"{active}, which promotes {listed(raised)}, and lowers {listed(lowered)}." if raised else f"{active}."
