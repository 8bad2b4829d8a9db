"""Format 2 of a stored result, such as `scores.safetensors`.

Every field name and every `Literal` below is part of the format, and is used nowhere else: code converts to and from
these records by hand. To change one, raise `FORMAT` and add a step to `migrations.py`. How tables and arrays are
written is in `encoding.py`.
"""

from typing import Annotated, Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, model_validator

FORMAT = 2

FileName = Annotated[str, Field(pattern=r"^[^./\\:][^/\\:]*$")]
"""Saving a result writes a file of this name, so it may not lead out of the folder."""


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, arbitrary_types_allowed=True, defer_build=True)


class TermRecord(Record):
    values: np.ndarray
    """`[row, example]`. An example with NaN does not count in that row."""
    gaps: np.ndarray | None
    """`[example]`. If there are any, the mean of the values is taken as a share of their mean."""
    jump: float = 0.0
    """For a metric of generated text, how far an example's value moves when it does. It widens the interval."""


class EffectsRecord(Record):
    """The values that every effect and interval is computed from. A row's effect is the sum of its terms."""

    rows: pd.DataFrame
    examples: pd.DataFrame
    example_ids: np.ndarray
    """Copies of one example share an id."""
    terms: list[TermRecord] = Field(min_length=1)
    baseline: np.ndarray | None
    statistic: Literal["mean", "proportion", "paired_proportion"]
    """Which interval applies: Student's, Wilson's or Tango's."""
    rows_considered: int | None
    """How many rows there were, if these were picked from them on the same examples."""

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        count = len(self.examples)
        _require_columns(self.rows, "component")
        _require_shape("example_ids", self.example_ids, count)
        _require_shape("baseline", self.baseline, count)
        for term in self.terms:
            _require_shape("values", term.values, len(self.rows), count)
            _require_shape("gaps", term.gaps, count)
        return self


class TextRecord(Record):
    kind: Literal["text"] = "text"
    text: str
    title: str = ""


class TableRecord(Record):
    kind: Literal["table"] = "table"
    title: str
    caption: str
    table: pd.DataFrame


class CellTextsRecord(Record):
    """Each is by row and column."""

    main: list[list[str]]
    minor: list[list[str]]
    described: list[list[str]]


class HeatMapRecord(Record):
    kind: Literal["heat_map"] = "heat_map"
    title: str
    caption: str
    on_page: bool
    values: np.ndarray
    """`[row, column]`, the first row on top."""
    row_labels: list[str]
    column_labels: list[str]
    row_title: str
    column_title: str
    value_title: str
    limit: float
    """The scale ends here, and starts at its negative if it is `signed`, else at zero."""
    signed: bool
    cell_names: list[list[str]] | None
    estimated: np.ndarray | None
    """True for each cell that was not measured."""
    cell_texts: CellTextsRecord | None = None

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        shape = (len(self.row_labels), len(self.column_labels))
        _require_shape("values", self.values, *shape)
        _require_shape("estimated", self.estimated, *shape)
        for name, texts in self.cell_texts or ():
            _require_shape(name, np.array(texts, dtype=object), *shape)
        return self


class ShadedTextRecord(Record):
    kind: Literal["shaded_text"] = "shaded_text"
    title: str
    caption: str
    tokens: list[str] = Field(min_length=1)
    values: np.ndarray
    """`[row, token]`. Each of the lists below has an item for each row."""
    value_title: str
    signed: bool
    row_labels: list[str]
    row_limits: list[float]
    row_notes: list[str] | None
    row_components: list[str] | None
    row_marked_tokens: list[int] | None

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        _require_shape("values", self.values, len(self.row_labels), len(self.tokens))
        for name, items in self:
            if name.startswith("row_") and items is not None:
                _require_shape(name, np.array(items, dtype=object), len(self.row_labels))
        return self


class PlotlyRecord(Record):
    """A figure in plotly's own JSON schema."""

    data: list[dict[str, Any]]
    layout: dict[str, Any]


class PlotRecord(Record):
    kind: Literal["plot"] = "plot"
    title: str
    caption: str
    on_page: bool
    plotly: PlotlyRecord


class PanelRecord(Record):
    """Some heads' attention on one example."""

    example: str
    group: str
    heads: list[str]
    queries: list[str]
    keys: list[str]
    pattern: np.ndarray
    """`[head, query, key]`."""
    cross: bool
    causal: bool


class AttentionRecord(Record):
    kind: Literal["attention"] = "attention"
    title: str
    caption: str
    panels: list[PanelRecord]
    first_head: str


class EdgeRecord(Record):
    id: int
    name: str
    sender: str
    receiver: str
    effect: float | None
    removed: float | None = None
    stable: bool | None = None


class CircuitSizeRecord(Record):
    size: int
    faithfulness: float
    connected_edges: int
    drawn_edge_ids: list[int]
    kl_faithfulness: float | None = None
    inputs: dict[str, int] | None = None
    """Of each node, drawn or not; and so are `outputs`."""
    outputs: dict[str, int] | None = None


class DiagramRecord(Record):
    kind: Literal["diagram"] = "diagram"
    title: str
    caption: str
    layers: list[list[str]]
    edges: list[EdgeRecord]
    sizes: list[CircuitSizeRecord]
    chosen_size: int
    """An index into `sizes`."""
    curve: PlotlyRecord | None


class NeuronGraphRecord(Record):
    kind: Literal["neuron_graph"] = "neuron_graph"
    title: str
    caption: str
    tokens: list[str]
    """Of each column."""
    nodes: pd.DataFrame
    edges: pd.DataFrame

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        _require_columns(self.nodes, "node", "kind", "component", "position", "effect")
        _require_columns(self.nodes, "column", "row", "row_label", "label", "note")
        _require_columns(self.edges, "source", "target", "weight", "share")
        return self


ViewRecord = (
    TextRecord
    | TableRecord
    | HeatMapRecord
    | ShadedTextRecord
    | PlotRecord
    | AttentionRecord
    | DiagramRecord
    | NeuronGraphRecord
)


class PresentationRecord(Record):
    """The words and figures, as they were made when the result was saved."""

    finding: str
    effect_label: str
    views: list[Annotated[ViewRecord, Field(discriminator="kind")]]
    first_example_tokens: pd.DataFrame | None
    examples_title: str
    """Of the table of extreme examples, with `{}` for the component."""
    head_effects: pd.DataFrame | None
    """What the page quotes beside a selected head."""
    head_effect_label: str | None
    head_attention: list[PanelRecord]


class ResultRecord(Record):
    title: str
    table: pd.DataFrame
    """Unless it has `low` and `high` of its own, its index names rows of `effects`."""
    effects: EffectsRecord | None
    ranking: list[str] | None
    """The components from most to least important, where that is not by the size of the effect."""
    summary: dict[str, Any]
    warnings: list[str]
    tables: dict[FileName, pd.DataFrame]
    files: dict[FileName, bytes]
    circuit: list[str] | None
    """The names of its nodes and edges."""
    presentation: PresentationRecord

    @model_validator(mode="after")
    def _check_table(self) -> Self:
        _require_columns(self.table, "component", "effect")
        if self.effects is None:
            _require_columns(self.table, "low", "high")
        return self


def _require_shape(name: str, array: np.ndarray | None, *shape: int) -> None:
    if array is not None and array.shape != shape:
        raise ValueError(f"{name} has the shape {array.shape}, not {shape}")


def _require_columns(table: pd.DataFrame, *names: str) -> None:
    for name in names:
        if name not in table:
            raise ValueError(f"a table lacks its column {name}")
