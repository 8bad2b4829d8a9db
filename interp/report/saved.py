"""A result's words and figures, to and from the records of `interp.results.schema`."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import plotly.graph_objects as go

from interp.report.left_out import attempt
from interp.report.presenter import Presenter
from interp.report.views import (
    Attention,
    CellTexts,
    Diagram,
    HeatMap,
    NeuronGraph,
    Panel,
    Plot,
    ShadedText,
    Table,
    Text,
    View,
)
from interp.results import schema
from interp.results.result import Result


@dataclass(frozen=True, eq=False, kw_only=True)
class SavedPresenter(Presenter):
    """Gives back what a technique's presenter made when the result was saved."""

    saved_finding: str
    saved_views: Sequence[View]
    saved_head_effects: pd.DataFrame | None

    def finding(self, scores: Result) -> str:
        return self.saved_finding

    def views(self, scores: Result) -> list[View]:
        return list(self.saved_views)

    def head_effects(self, scores: Result) -> pd.DataFrame | None:
        return self.saved_head_effects


def presentation_record(
    presenter: Presenter, result: Result, finding: str, views: Sequence[View]
) -> schema.PresentationRecord:
    head_effects = attempt("the selected head's effects", lambda: presenter.head_effects(result), lambda _: None)
    return schema.PresentationRecord(
        finding=finding,
        effect_label=presenter.label,
        views=[_record_or_note(view) for view in views],
        first_example_tokens=presenter.tokens,
        examples_title=presenter.extremes_title,
        head_effects=head_effects,
        head_effect_label=presenter.head_label,
        head_attention=[_panel_record(panel) for panel in presenter.panels],
    )


def saved_presenter(record: schema.PresentationRecord) -> SavedPresenter:
    return SavedPresenter(
        saved_finding=record.finding,
        label=record.effect_label,
        saved_views=[_view(view) for view in record.views],
        tokens=record.first_example_tokens,
        extremes_title=record.examples_title,
        saved_head_effects=record.head_effects,
        head_label=record.head_effect_label,
        panels=[_panel(panel) for panel in record.head_attention],
    )


def _record_or_note(view: View) -> schema.ViewRecord:
    return attempt(view.name_in_notes, lambda: _view_record(view), lambda note: schema.TextRecord(text=note))


def _view_record(view: View) -> schema.ViewRecord:
    match view:
        case Text():
            return schema.TextRecord(text=view.text, title=view.title)
        case Table():
            return schema.TableRecord(title=view.title, caption=view.caption, table=view.frame)
        case HeatMap():
            return _heat_map_record(view)
        case ShadedText():
            return _shaded_text_record(view)
        case Plot():
            plotly = _plotly_record(view.figure)
            return schema.PlotRecord(title=view.title, caption=view.caption, on_page=view.on_page, plotly=plotly)
        case Attention():
            panels = [_panel_record(panel) for panel in view.panels]
            return schema.AttentionRecord(title=view.title, caption=view.caption, panels=panels, first_head=view.first)
        case Diagram():
            return _diagram_record(view)
        case NeuronGraph():
            return schema.NeuronGraphRecord(
                title=view.title, caption=view.caption, tokens=list(view.tokens), nodes=view.nodes, edges=view.edges
            )
    raise TypeError(f"the stored format has no record for a {type(view).__name__}")


def _view(record: schema.ViewRecord) -> View:
    match record:
        case schema.TextRecord():
            return Text(record.text, record.title)
        case schema.TableRecord():
            return Table(record.title, record.table, record.caption)
        case schema.HeatMapRecord():
            return _heat_map(record)
        case schema.ShadedTextRecord():
            return _shaded_text(record)
        case schema.PlotRecord():
            return Plot(record.title, _plotly(record.plotly), caption=record.caption, on_page=record.on_page)
        case schema.AttentionRecord():
            panels = [_panel(panel) for panel in record.panels]
            return Attention(record.title, panels, record.caption, record.first_head)
        case schema.DiagramRecord():
            return _diagram(record)
        case schema.NeuronGraphRecord():
            return NeuronGraph(record.title, record.tokens, record.nodes, record.edges, record.caption)


def _heat_map_record(view: HeatMap) -> schema.HeatMapRecord:
    texts = None
    if view.texts:
        texts = schema.CellTextsRecord(main=view.texts.main, minor=view.texts.minor, described=view.texts.described)
    return schema.HeatMapRecord(
        title=view.title,
        caption=view.caption,
        on_page=view.on_page,
        values=view.values,
        row_labels=view.y,
        column_labels=view.x,
        row_title=view.y_title,
        column_title=view.x_title,
        value_title=view.value_title,
        limit=view.limit,
        signed=view.signed,
        cell_names=view.names,
        estimated=view.estimated,
        cell_texts=texts,
    )


def _heat_map(record: schema.HeatMapRecord) -> HeatMap:
    texts = record.cell_texts
    return HeatMap(
        title=record.title,
        caption=record.caption,
        on_page=record.on_page,
        values=record.values,
        y=record.row_labels,
        x=record.column_labels,
        y_title=record.row_title,
        x_title=record.column_title,
        value_title=record.value_title,
        limit=record.limit,
        signed=record.signed,
        names=record.cell_names,
        estimated=record.estimated,
        texts=None if texts is None else CellTexts(texts.main, texts.minor, texts.described),
    )


def _shaded_text_record(view: ShadedText) -> schema.ShadedTextRecord:
    return schema.ShadedTextRecord(
        title=view.title,
        caption=view.caption,
        tokens=view.tokens,
        values=view.values,
        value_title=view.value_title,
        signed=view.signed,
        row_labels=view.labels,
        row_limits=view.limits,
        row_notes=view.notes,
        row_components=view.names,
        row_marked_tokens=view.marks,
    )


def _shaded_text(record: schema.ShadedTextRecord) -> ShadedText:
    return ShadedText(
        title=record.title,
        caption=record.caption,
        tokens=record.tokens,
        values=record.values,
        value_title=record.value_title,
        signed=record.signed,
        labels=record.row_labels,
        limits=record.row_limits,
        notes=record.row_notes,
        names=record.row_components,
        marks=record.row_marked_tokens,
    )


def _plotly_record(figure: go.Figure) -> schema.PlotlyRecord:
    traces = [trace.to_plotly_json() for trace in figure.data]
    return schema.PlotlyRecord(data=traces, layout=figure.layout.to_plotly_json())


def _plotly(record: schema.PlotlyRecord) -> go.Figure:
    return go.Figure(record.data, record.layout)


def _panel_record(panel: Panel) -> schema.PanelRecord:
    return schema.PanelRecord(
        example=panel.example,
        group=panel.group,
        heads=list(panel.heads),
        queries=list(panel.queries),
        keys=list(panel.keys),
        pattern=panel.pattern,
        cross=panel.cross,
        causal=panel.causal,
    )


def _panel(record: schema.PanelRecord) -> Panel:
    return Panel(
        example=record.example,
        group=record.group,
        heads=record.heads,
        queries=record.queries,
        keys=record.keys,
        pattern=record.pattern,
        cross=record.cross,
        causal=record.causal,
    )


def _diagram_record(view: Diagram) -> schema.DiagramRecord:
    edges = [
        schema.EdgeRecord(
            id=edge,
            name=link["name"],
            sender=link["from"],
            receiver=link["to"],
            effect=link["effect"],
            removed=link["removed"],
            stable=link["stable"],
        )
        for edge, link in view.links.items()
    ]
    sizes = [
        schema.CircuitSizeRecord(
            size=step["size"],
            faithfulness=step["faithfulness"],
            connected_edges=step["count"],
            drawn_edge_ids=step["links"],
            kl_faithfulness=step["kl_faithfulness"],
            inputs=step["inputs"],
            outputs=step["outputs"],
        )
        for step in view.steps
    ]
    return schema.DiagramRecord(
        title=view.title,
        caption=view.caption,
        layers=[list(layer) for layer in view.layers],
        edges=edges,
        sizes=sizes,
        chosen_size=view.chosen,
        curve=None if view.curve is None else _plotly_record(view.curve),
    )


def _diagram(record: schema.DiagramRecord) -> Diagram:
    links = {
        edge.id: {
            "from": edge.sender,
            "to": edge.receiver,
            "name": edge.name,
            "effect": edge.effect,
            "removed": edge.removed,
            "stable": edge.stable,
        }
        for edge in record.edges
    }
    steps = [
        {
            "size": size.size,
            "faithfulness": size.faithfulness,
            "count": size.connected_edges,
            "links": size.drawn_edge_ids,
            "kl_faithfulness": size.kl_faithfulness,
            "inputs": size.inputs,
            "outputs": size.outputs,
        }
        for size in record.sizes
    ]
    curve = None if record.curve is None else _plotly(record.curve)
    return Diagram(record.title, record.layers, links, steps, record.chosen_size, curve, record.caption)
