"""What a result is made of, as plain values. `page` and `notebook` draw them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float


class View:
    """One thing on a page."""


@dataclass(frozen=True)
class Text(View):
    text: str


@dataclass(frozen=True, eq=False)
class Table(View):
    """A cell that holds a list is drawn as a row of tokens. Pairs of a token and a number are shaded by the number."""

    title: str
    frame: pd.DataFrame
    caption: str = ""


@dataclass(frozen=True, eq=False)
class Figure(View):
    title: str
    figure: go.Figure
    caption: str = ""
    drawn: bool = True
    """If not, it is among a result's `figures`, but on no page."""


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
    """By edge number: `from`, `to`, `name` and `effect`."""
    steps: Sequence[Mapping[str, Any]]
    """For each `size`: its `faithfulness`, the `count` of its connected edges, and the `links` that are drawn."""
    chosen: int
    curve: go.Figure | None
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
