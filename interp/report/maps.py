"""Heat maps of a table of components: layer by head, or component by position."""

from collections.abc import Mapping, Sequence

import pandas as pd
from numpy.typing import ArrayLike

from interp.models.sites import is_feature, is_neuron, parse_name
from interp.report import figures
from interp.report.views import Figure
from interp.results.rows import estimated_rows

STACK_NAMES = {"enc": "encoder", "dec": "decoder self-attention", "cross": "cross-attention"}
_NEURONS_DRAWN = 24


def component_maps(
    title: str, table: pd.DataFrame, value_title: str, *, value: str = "effect", signed: bool = True
) -> list[Figure]:
    """One map for each stack's heads, on one scale, and bars for the components that are not heads."""
    parts = [parse_name(name) for name in table.component]
    is_head = pd.Series([part is not None and part.head is not None for part in parts], table.index, dtype=bool)
    places = [(part.site.stack, part.site.layer, part.head) for part in parts if part and part.head is not None]
    heads = pd.DataFrame(places, columns=["stack", "layer", "head"])
    heads = heads.assign(value=table[value][is_head].to_numpy(), name=table.component[is_head].to_numpy())
    heads["estimated"] = estimated_rows(table)[is_head].to_numpy()
    if heads.duplicated(["stack", "layer", "head"]).any():  # several sites of one head
        heads, is_head = heads[:0], is_head & False
    views = []
    for stack, rows in heads.groupby("stack", sort=False):
        grid, names, estimated = (
            rows.pivot(index="layer", columns="head", values=column) for column in ("value", "name", "estimated")
        )
        views.append(
            figures.heatmap(
                f"{title}: {STACK_NAMES[str(stack)]}" if stack else title,
                grid,
                x=list(grid.columns),
                y=list(grid.index),
                x_title="head",
                y_title="layer",
                value_title=value_title,
                limit=float(heads.value.abs().max()),
                signed=signed,
                names=names.fillna("").to_numpy().tolist(),
                estimated=estimated.eq(True),
            )
        )
    if not is_head.all():
        rest = table[~is_head] if value == "effect" else table.loc[~is_head, ["component", value]]
        caption = ""
        if len(rest) > _NEURONS_DRAWN and all(is_neuron(name) or is_feature(name) for name in rest.component):
            caption = f"The {_NEURONS_DRAWN} largest of {len(rest):,} effects."
            rest = rest.sort_values(value, key=abs, ascending=False, kind="stable").head(_NEURONS_DRAWN)
        if estimated_rows(rest).any():
            rest = rest.assign(component=rest.component + estimated_rows(rest).map({True: " (estimate)", False: ""}))
        title = f"{title}: other components" if views else title
        views.append(figures.bars(title, rest, x="component", y=value, y_title=value_title, caption=caption))
    return views


def position_maps(
    title: str, table: pd.DataFrame, value_title: str, axes: Mapping[bool, pd.DataFrame] | None = None
) -> list[Figure]:
    """Components by position. For the source (True) and the output, `axes` has each position's `token` in one `row`."""
    on_source = [bool((part := parse_name(name)) and part.site.on_source) for name in table.component]
    views = []
    for side in dict.fromkeys(on_source):
        rows = table[[flag == side for flag in on_source]]
        grid = rows.pivot(index="component", columns="position", values="effect")
        grid = grid.loc[rows.component.unique(), rows.position.unique()]
        caption = ""
        if len(grid) > 40:
            caption = f"The 40 of {len(grid)} components with the largest effects."
            grid = grid[grid.abs().max(axis=1).rank(ascending=False, method="first") <= 40]
        labels, x_title = list(map(str, grid.columns)), "position"
        if axes:
            tokens = figures.token_labels([axes[side].token.to_dict()[position] for position in grid.columns])
            labels = [f"{token} ({position})" for token, position in zip(tokens, labels, strict=True)]
            x_title = f"position, with the token of example {axes[side].row.iloc[0]}"
        views.append(
            figures.heatmap(
                f"{title}: {'source' if side else 'output'} positions" if len(set(on_source)) > 1 else title,
                grid,
                x=labels,
                y=list(grid.index),
                x_title=x_title,
                y_title="component",
                value_title=value_title,
                limit=float(table.effect.abs().max()),
                caption=caption,
                names=[[f"{name} at {position}" for position in grid.columns] for name in grid.index],
                estimated=rows.assign(estimated=estimated_rows(rows))
                .pivot(index="component", columns="position", values="estimated")
                .loc[grid.index, grid.columns]
                .eq(True),
            )
        )
    return views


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
