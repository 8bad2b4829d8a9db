"""What a result is made of, as plain values. `page` and `notebook` draw them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Bool, Float

from interp.results.arrays import without_places


class View:
    """One thing on a page."""

    @property
    def name_in_notes(self) -> str:
        """What to call it if it has to be left out."""
        title = getattr(self, "title", "") or "a view"
        return f'"{title}"'


@dataclass(frozen=True)
class Text(View):
    text: str
    title: str = ""
    """If it has one, it opens a part of the page, and its text is that part's finding."""


@dataclass(frozen=True, eq=False)
class Table(View):
    """A cell that holds a list is drawn as a row of tokens. Pairs of a token and a number are shaded by the number."""

    title: str
    frame: pd.DataFrame
    caption: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "frame", without_places(self.frame))


@dataclass(frozen=True, eq=False)
class Figure(View):
    """What a result's `figures` hold: a `Plot` or a `HeatMap`."""

    title: str
    caption: str = field(default="", kw_only=True)
    on_page: bool = field(default=True, kw_only=True)
    """If not, it is among a result's `figures` alone."""


@dataclass(frozen=True, eq=False)
class Plot(Figure):
    """Lines, bars or points, which plotly draws."""

    figure: go.Figure


@dataclass(frozen=True)
class CellTexts:
    """Words for each cell of a heat map, by row and column."""

    main: list[list[str]]
    minor: list[list[str]]
    """A second line, in smaller type."""
    described: list[list[str]]
    """What pointing at the cell tells."""


@dataclass(frozen=True, eq=False)
class HeatMap(Figure):
    """Made by `figures.heatmap`, and drawn by `heat_maps`. Its text is plain, and the first row is on top."""

    values: Float[np.ndarray, "y x"]
    x: list[str]
    y: list[str]
    x_title: str
    y_title: str
    value_title: str
    limit: float
    """Where the scale ends."""
    signed: bool
    """Whether the scale is centred on zero, with blue above and red below. If not, it starts at zero."""
    names: list[list[str]] | None
    """Which component each cell is, so that a click can select it."""
    estimated: Bool[np.ndarray, "y x"] | None
    """If some cells are only estimates, the others are outlined."""
    texts: CellTexts | None = None

    @property
    def largest(self) -> float:
        return float(np.nanmax(np.abs(self.values), initial=0))


@dataclass(frozen=True, eq=False)
class ShadedText(View):
    """Made by `shaded.shaded_text`: running text, each token shaded by a number. One row is drawn at a time."""

    title: str
    caption: str
    tokens: list[str]
    values: Float[np.ndarray, "row token"]
    """NaN where a token has none."""
    value_title: str
    labels: list[str]
    """Of the rows. Without `names`, they run on as text above the tokens, and a click on one shows its row."""
    limits: list[float]
    """Where each row's scale ends."""
    signed: bool
    notes: list[str] | None
    """What is said of each row while it is shown."""
    names: list[str] | None
    """Which component each row is of, so that selecting it shows the row."""
    marks: list[int] | None
    """The token that is outlined in each row, or -1."""


@dataclass(frozen=True, eq=False)
class Panel:
    """Some heads' attention on one example."""

    example: str
    group: str
    heads: Sequence[str]
    queries: Sequence[str]
    keys: Sequence[str]
    pattern: Float[np.ndarray, "head query key"]
    cross: bool = False
    causal: bool = False


@dataclass(frozen=True, eq=False)
class Attention(View):
    title: str
    panels: Sequence[Panel]
    caption: str = ""
    first: str = ""
    """The head that is drawn until another is chosen, if not the first of the panels."""


@dataclass(frozen=True, eq=False)
class Diagram(View):
    """A circuit as a graph, at each of some sizes."""

    title: str
    layers: Sequence[Sequence[str]]
    """All the model's nodes, from the embeddings to the logits."""
    links: Mapping[int, Mapping[str, Any]]
    """By edge number: `from`, `to` and `name`; and, or else None, the estimated `effect`, the faithfulness that is lost
    when it is `removed` from the chosen circuit, and whether it is `stable`."""
    steps: Sequence[Mapping[str, Any]]
    """For each `size` on the curve: its `faithfulness` and `kl_faithfulness`, the `count` of its edges, the `links`
    that are drawn, and how many `inputs` and `outputs` each node has."""
    chosen: int
    curve: go.Figure | None
    caption: str = ""


@dataclass(frozen=True, eq=False)
class NeuronGraph(View):
    """One prompt's embeddings, neurons and answer, on a grid of positions and layers."""

    title: str
    tokens: Sequence[str]
    """Of each column."""
    nodes: pd.DataFrame
    """Each `node`'s `kind`, `component`, `position` and `effect`; its `column`, `row` and `row_label`; the `label` that
    is drawn with it, and a `note` for when it is selected."""
    edges: pd.DataFrame
    """`source`, `target`, `weight`, and the `share` that sets a line's width."""
    caption: str = ""


@dataclass(frozen=True, eq=False)
class Profile:
    """What a result adds to the page's account of a selected head."""

    measure: str
    effects: pd.DataFrame
    """`component`, `effect`, `low` and `high`, of each component."""
    examples: Mapping[str, Sequence[tuple[str, float]]] = field(default_factory=dict)
    """The examples that each component matters most for, with its effect on them."""
    panels: Sequence[Panel] = ()
    least: Mapping[str, Sequence[tuple[str, float]]] = field(default_factory=dict)


class Reportable:
    """What a page or an output folder needs of a result."""

    title: str
    finding: str
    views: Sequence[View]
    warnings: Sequence[str]
    summary: Mapping[str, Any]
    """The settings and headline figures, as JSON can hold them."""
    tables: Mapping[str, pd.DataFrame]
    """Each is saved as `NAME.csv`."""
    profile: Profile | None
    files: Mapping[str, bytes]
    """Whatever else is saved, by name."""
